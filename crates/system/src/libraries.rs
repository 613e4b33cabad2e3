//! The shared libraries that this process has loaded, and what each links to.

use std::{
    ffi::{CStr, c_int, c_void},
    ops::Range,
    slice,
};

const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;

pub struct LoadedLibrary<'a> {
    /// Empty for the program itself.
    pub path: &'a [u8],
    /// Where its instructions are mapped.
    pub code: Range<u64>,
    /// The entries of its dynamic section, each a tag and a value.
    dynamic: &'a [[u64; 2]],
    /// The names that those entries and its symbols refer to, each ended by a zero.
    names: &'a [u8],
}

impl LoadedLibrary<'_> {
    /// Whether it links directly to a library whose name starts like this.
    pub fn links_to(&self, start: &str) -> bool {
        let needed = self.dynamic.iter().filter(|entry| entry[0] == DT_NEEDED);
        needed.filter_map(|entry| self.names.get(entry[1] as usize..)).any(|name| name.starts_with(start.as_bytes()))
    }

    /// Whether it imports or exports a symbol whose name starts like one of these.
    pub fn has_symbol(&self, starts: &[&str]) -> bool {
        self.names.split(|&byte| byte == 0).any(|name| starts.iter().any(|start| name.starts_with(start.as_bytes())))
    }
}

/// How many libraries have ever been loaded.
pub fn libraries_loaded() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader's description is valid, and the other pointer is the count below.
        unsafe { *count.cast::<u64>() = (*info).dlpi_adds };
        1
    }
    let mut count = 0;
    // SAFETY: the count outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// No library can be unloaded during a visit, and `visit` must load none.
pub fn for_each_library(mut visit: impl FnMut(&LoadedLibrary)) {
    type Visit<'a> = &'a mut dyn FnMut(&LoadedLibrary);
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library that stays mapped, and the other pointer is the closure below.
        unsafe { describe(&*info).iter().for_each(&mut **visit.cast::<Visit>()) };
        0
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

/// # Safety
/// `info` must describe a library that is loaded.
unsafe fn describe(info: &libc::dl_phdr_info) -> Option<LoadedLibrary<'_>> {
    // SAFETY: passed on to the caller.
    let segments = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let range = |segment: &libc::Elf64_Phdr| {
        let start = info.dlpi_addr.wrapping_add(segment.p_vaddr);
        start..start + segment.p_memsz
    };
    let mapped = || segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
    let code = mapped().filter(|segment| segment.p_flags & libc::PF_X != 0).map(range);
    let code = code.reduce(|lower, upper| lower.start..upper.end)?;
    let section = segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC).map(range)?;
    // SAFETY: the dynamic section is mapped with its library.
    let dynamic: &[[u64; 2]] =
        unsafe { slice::from_raw_parts(section.start as *const _, (section.end - section.start) as usize / 16) };
    let dynamic = dynamic.split(|entry| entry[0] == 0).next()?;
    let value = |tag| dynamic.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
    let (table, length) = (value(DT_STRTAB)?, value(DT_STRSZ)?);
    // The loader has added the library's base to the entry, unless the section is read-only.
    let is_mapped = |at: &u64| mapped().map(range).any(|range| range.contains(at) && at + length <= range.end);
    let table = [table, table.wrapping_add(info.dlpi_addr)].into_iter().find(is_mapped)?;
    // SAFETY: the table lies in a mapped segment, and the loader's name is a C string.
    let (names, path) = unsafe {
        (slice::from_raw_parts(table as *const u8, length as usize), CStr::from_ptr(info.dlpi_name).to_bytes())
    };
    Some(LoadedLibrary { path, code, dynamic, names })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_program_is_found_by_its_code_with_what_it_links_to() {
        let mut found = Vec::new();
        for_each_library(|library| {
            if library.code.contains(&(describe as *const () as u64)) {
                let links = ["libc.", "libtorch"].map(|start| library.links_to(start));
                found.push((links, ["dl_iterate", "no_such_symbol"].map(|start| library.has_symbol(&[start]))));
            }
        });
        assert_eq!(found, [([true, false], [true, false])]);
    }
}
