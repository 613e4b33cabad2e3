//! Reads CPython's frames in place. The stable ABI offers them only under the GIL, which torch has given up by the time
//! it allocates, and before 3.13 it offers their locals only by leaving a copy that keeps them alive.

use std::{
    ffi::{CStr, c_int},
    sync::LazyLock,
};

use pyo3::{
    ffi::{self, PyObject},
    prelude::*,
};

use crate::interned::intern;

/// Byte offsets, from the headers of each version.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The pointers to follow from the thread's state to its innermost frame.
    innermost: &'static [usize],
    /// From a frame object to its frame. In 3.10 they are one.
    from_object: Option<usize>,
    code: usize,
    previous: usize,
    instruction: usize,
    locals: usize,
    /// In a code object. In 3.10 a frame has an index instead of a pointer into them.
    instructions: Option<usize>,
    file: usize,
    name: usize,
    line_table: usize,
    first_line: usize,
}

const V3_13: Layout = Layout {
    innermost: &[72],
    from_object: Some(24),
    code: 0,
    previous: 8,
    instruction: 56,
    locals: 72,
    instructions: Some(200),
    file: 112,
    name: 120,
    line_table: 136,
    first_line: 68,
};
const V3_10: Layout = Layout {
    innermost: &[24],
    from_object: None,
    code: 32,
    previous: 24,
    instruction: 96,
    locals: 352,
    instructions: None,
    file: 104,
    name: 112,
    line_table: 120,
    first_line: 40,
};

/// `None` for a Python that is newer than this file.
pub fn layout() -> Option<&'static Layout> {
    static LAYOUT: LazyLock<Option<Layout>> = LazyLock::new(|| {
        // SAFETY: it returns a static string, and needs no GIL.
        let version = unsafe { CStr::from_ptr(ffi::Py_GetVersion()) }.to_string_lossy();
        Some(match version.split('.').nth(1).filter(|_| size_of::<usize>() == 8)? {
            "10" => V3_10,
            "11" => {
                Layout { innermost: &[56, 8], code: 32, previous: 48, instructions: Some(184), first_line: 72, ..V3_13 }
            }
            "12" => Layout { innermost: &[56, 0], instructions: Some(192), ..V3_13 },
            "13" => V3_13,
            "14" | "15" => Layout { locals: 80, instructions: Some(208), ..V3_13 },
            _ => return None,
        })
    });
    LAYOUT.as_ref()
}

unsafe extern "C" {
    // Exported by every CPython, though the stable ABI leaves them out.
    fn PyCode_Addr2Line(code: *mut PyObject, offset: c_int) -> c_int;
    static PyCode_Type: u8;
}

/// # Safety
/// `base + offset` must hold a `T`.
unsafe fn read<T: Copy>(base: usize, offset: usize) -> T {
    // SAFETY: passed on to the caller.
    unsafe { *((base + offset) as *const T) }
}

/// From 3.14 the lowest bit of a reference in a frame is a tag.
fn untagged(reference: usize) -> *mut PyObject {
    (reference & !1) as *mut PyObject
}

/// One of the calling thread's running frames. Only that thread could change it, and it keeps its code alive. Strings
/// and code never change, so all of this is safe to read without the GIL.
pub struct Running {
    layout: &'static Layout,
    frame: usize,
    code: usize,
}

/// The calling thread's frames, innermost first. They must not be kept past the call that it is in.
pub fn running_frames(layout: &'static Layout) -> impl Iterator<Item = Running> {
    // SAFETY: the state is this thread's own or null, and each pointer on the way is valid or null.
    let innermost = unsafe {
        let state = if ffi::Py_IsInitialized() == 0 { 0 } else { ffi::PyGILState_GetThisThreadState() as usize };
        layout.innermost.iter().fold(state, |base, &offset| if base == 0 { 0 } else { read(base, offset) })
    };
    let non_null = |frame: usize| Some(frame).filter(|&frame| frame != 0);
    // SAFETY: a running frame's caller is running too.
    let frames =
        std::iter::successors(non_null(innermost), move |&frame| non_null(unsafe { read(frame, layout.previous) }));
    frames.filter_map(move |frame| {
        // SAFETY: the frame is running. One that stands for a native call has None or null for its code.
        let (code, is_code) = unsafe {
            let code = untagged(read(frame, layout.code));
            (code, !code.is_null() && ffi::Py_TYPE(code) as *const u8 == &raw const PyCode_Type)
        };
        is_code.then_some(Running { layout, frame, code: code as usize })
    })
}

impl Running {
    /// Strings and bytes keep their hash. Unlike an address, it means the same after the code has been freed.
    fn hash(&self, field: usize) -> i64 {
        // SAFETY: the field is an exact str or bytes, whose hash touches nothing else.
        unsafe { ffi::PyObject_Hash(read(self.code, field)) as i64 }
    }

    fn text(&self, field: usize) -> String {
        // SAFETY: the field is a str, and neither call allocates or can fail within its length.
        unsafe {
            let text: *mut PyObject = read(self.code, field);
            let character =
                |at| char::from_u32(ffi::PyUnicode_ReadChar(text, at)).unwrap_or(char::REPLACEMENT_CHARACTER);
            (0..ffi::PyUnicode_GetLength(text)).map(character).collect()
        }
    }

    fn offset(&self) -> c_int {
        // SAFETY: the frame is running.
        unsafe {
            match self.layout.instructions {
                Some(start) => {
                    read::<usize>(self.frame, self.layout.instruction).wrapping_sub(self.code + start) as c_int
                }
                None => 2 * read::<c_int>(self.frame, self.layout.instruction),
            }
        }
    }

    pub fn file_key(&self) -> i64 {
        self.hash(self.layout.file)
    }

    pub fn function_key(&self) -> i64 {
        self.hash(self.layout.name)
    }

    /// The same only for the same place in the same source.
    pub fn site_key(&self) -> [i64; 4] {
        // SAFETY: the code is alive.
        let first_line: c_int = unsafe { read(self.code, self.layout.first_line) };
        let position = i64::from(first_line) << 32 | i64::from(self.offset() as u32);
        [self.file_key(), self.function_key(), self.hash(self.layout.line_table), position]
    }

    pub fn file(&self) -> String {
        self.text(self.layout.file)
    }

    pub fn function(&self) -> String {
        self.text(self.layout.name)
    }

    /// The address of the first argument, in a function that never rebinds it and that no closure takes it from.
    pub fn first_argument(&self) -> usize {
        // SAFETY: every frame has room for a variable, if only on its stack.
        untagged(unsafe { read(self.frame, self.layout.locals) }) as usize
    }

    /// That argument's class.
    pub fn first_arguments_class(&self) -> String {
        const NAME_IN_A_TYPE: usize = 24;
        // SAFETY: the frame keeps the argument alive, and that keeps its type and the type's name.
        let name = unsafe {
            CStr::from_ptr(read(ffi::Py_TYPE(self.first_argument() as *mut PyObject) as usize, NAME_IN_A_TYPE))
        };
        name.to_string_lossy().into_owned()
    }

    pub fn line(&self) -> u32 {
        // SAFETY: the offset is within the code, and the call only reads its line table.
        unsafe { PyCode_Addr2Line(self.code as *mut PyObject, self.offset()) }.max(0) as u32
    }
}

/// The names of a frame object's variables, and what each refers to. That is a cell for a captured variable.
pub fn locals(frame: &Bound<'_, PyAny>) -> PyResult<Vec<(String, *mut PyObject)>> {
    let py = frame.py();
    let Some(layout) = layout() else {
        let items = frame.getattr(intern!(py, "f_locals"))?.call_method0(intern!(py, "items"))?;
        let pair = |item: PyResult<Bound<'_, PyAny>>| {
            item?.extract().map(|(name, value): (_, Bound<'_, PyAny>)| (name, value.as_ptr()))
        };
        return items.try_iter()?.map(pair).collect();
    };
    let code = frame.getattr(intern!(py, "f_code"))?;
    let mut names: Vec<String> = code.getattr(intern!(py, "co_varnames"))?.extract()?;
    for cell in code.getattr(intern!(py, "co_cellvars"))?.extract::<Vec<String>>()? {
        // From 3.11 a captured argument keeps its own slot.
        if layout.from_object.is_none() || !names.contains(&cell) {
            names.push(cell);
        }
    }
    names.extend(code.getattr(intern!(py, "co_freevars"))?.extract::<Vec<String>>()?);
    let object = frame.as_ptr() as usize;
    // SAFETY: the frame has a slot for each name, and the GIL keeps them still.
    let slot = |at: usize| unsafe {
        untagged(read(layout.from_object.map_or(object, |offset| read(object, offset)), layout.locals + 8 * at))
    };
    Ok(names.into_iter().enumerate().map(|(at, name)| (name, slot(at))).filter(|local| !local.1.is_null()).collect())
}

/// Whether a frame object's call has returned or raised. `clear` would close a suspended generator.
pub fn is_finished(frame: &Bound<'_, PyAny>) -> bool {
    const STATE_IN_3_10: usize = 108;
    if layout().is_some_and(|layout| layout.from_object.is_none()) {
        // SAFETY: it is a frame of 3.10, whose states above zero are the finished ones.
        return unsafe { read::<i8>(frame.as_ptr() as usize, STATE_IN_3_10) } > 0;
    }
    // SAFETY: the object is alive. The collector is told of a frame when its thread or generator has let it go.
    unsafe { ffi::PyObject_GC_IsTracked(frame.as_ptr()) != 0 }
}
