//! Reads CPython's frames in place. The stable ABI offers them only under the GIL, which torch has given up by the time
//! it allocates, and before 3.13 it offers their locals only by leaving a copy that keeps them alive.

mod checking;

use std::{
    ffi::{CStr, c_int},
    sync::OnceLock,
};

use pyo3::{
    exceptions::{PyException, PyRuntimeError},
    ffi::{self, PyObject},
    prelude::*,
};

use super::interned::intern;

pub const UNKNOWN_FRAMES: &str =
    "elbowroom does not know this Python's frames. Use a standard build of CPython 3.10 to 3.15, or upgrade elbowroom";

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
    /// Only in 3.10, where the states above zero are the finished ones.
    state: Option<usize>,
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
    state: None,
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
    state: Some(108),
    instructions: None,
    file: 104,
    name: 112,
    line_table: 120,
    first_line: 40,
};

const NAME_IN_A_TYPE: usize = 24;

/// What was seen to hold for the running interpreter.
#[derive(Clone, Copy, Default)]
struct Facts {
    layout: Option<Layout>,
    /// The collector is told of a frame only when its thread or generator has let it go.
    tracks_only_finished_frames: bool,
    /// A function's `f_locals` is a view, and no copy.
    has_locals_proxy: bool,
}

static FACTS: OnceLock<Facts> = OnceLock::new();

/// At import. Until then, and if the check cannot be run, nothing is read in place.
pub fn prepare(py: Python<'_>) -> PyResult<()> {
    let checked = py.import("sys")?.getattr("hexversion")?.extract::<u32>().and_then(|version| {
        checking::check(py, Layout::of_version(version >> 16 & 0xff).filter(|_| size_of::<usize>() == 8))
    });
    match checked {
        Ok(facts) => _ = FACTS.set(facts),
        Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
        Err(_) => {}
    }
    Ok(())
}

/// `None` for a Python that is newer than this file, or whose frames are not as its version says.
pub fn layout() -> Option<&'static Layout> {
    FACTS.get()?.layout.as_ref()
}

impl Layout {
    fn of_version(minor: u32) -> Option<Self> {
        Some(match minor {
            10 => V3_10,
            11 => {
                Self { innermost: &[56, 8], code: 32, previous: 48, instructions: Some(184), first_line: 72, ..V3_13 }
            }
            12 => Self { innermost: &[56, 0], instructions: Some(192), ..V3_13 },
            13 => V3_13,
            14 | 15 => Self { locals: 80, instructions: Some(208), ..V3_13 },
            _ => return None,
        })
    }

    /// The variable in each of a frame object's slots.
    fn slot_names(&self, frame: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
        let py = frame.py();
        let code = frame.getattr(intern!(py, "f_code"))?;
        let mut names: Vec<String> = code.getattr(intern!(py, "co_varnames"))?.extract()?;
        for cell in code.getattr(intern!(py, "co_cellvars"))?.extract::<Vec<String>>()? {
            // From 3.11 a captured argument keeps its own slot.
            if self.from_object.is_none() || !names.contains(&cell) {
                names.push(cell);
            }
        }
        names.extend(code.getattr(intern!(py, "co_freevars"))?.extract::<Vec<String>>()?);
        Ok(names)
    }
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

/// The addresses of a frame and of its code. A later call of the same function can have the same.
pub type FrameId = (usize, usize);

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

    /// That of its instruction, in bytes.
    pub fn offset(&self) -> c_int {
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

    pub fn id(&self) -> FrameId {
        (self.frame, self.code)
    }

    pub fn code_address(&self) -> usize {
        self.code
    }

    pub fn code<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        // SAFETY: the frame keeps it alive.
        unsafe { Bound::from_borrowed_ptr(py, self.code as *mut PyObject) }
    }

    /// Null if the variable is not bound.
    ///
    /// # Safety
    /// The code must have that slot.
    pub unsafe fn variable(&self, slot: usize) -> *mut PyObject {
        // SAFETY: passed on to the caller.
        untagged(unsafe { read(self.frame, self.layout.locals + 8 * slot) })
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
        unsafe { self.variable(0) as usize }
    }

    /// That argument's class.
    pub fn first_arguments_class(&self) -> String {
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

pub fn can_read_locals() -> bool {
    FACTS.get().is_some_and(|facts| facts.layout.is_some() || facts.has_locals_proxy)
}

/// The names of a frame object's variables, and what each refers to. That may be a cell for a captured variable.
pub fn locals(frame: &Bound<'_, PyAny>) -> PyResult<Vec<(String, *mut PyObject)>> {
    let Some(layout) = layout() else { return locals_by_proxy(frame) };
    let names = layout.slot_names(frame)?;
    let object = frame.as_ptr() as usize;
    // SAFETY: the frame has a slot for each name, and the GIL keeps them still.
    let slot = |at: usize| unsafe {
        untagged(read(layout.from_object.map_or(object, |offset| read(object, offset)), layout.locals + 8 * at))
    };
    Ok(names.into_iter().enumerate().map(|(at, name)| (name, slot(at))).filter(|local| !local.1.is_null()).collect())
}

fn locals_by_proxy(frame: &Bound<'_, PyAny>) -> PyResult<Vec<(String, *mut PyObject)>> {
    const CO_OPTIMIZED: u32 = 1;
    let py = frame.py();
    if !can_read_locals() {
        return Err(PyRuntimeError::new_err(format!("running functions' variables cannot be read: {UNKNOWN_FRAMES}")));
    }
    // A module's or a class's are in a mapping of its own, which may run Python code.
    if frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_flags"))?.extract::<u32>()? & CO_OPTIMIZED == 0 {
        return Ok(Vec::new());
    }
    let items = frame.getattr(intern!(py, "f_locals"))?.call_method0(intern!(py, "items"))?;
    let pair = |item: PyResult<Bound<'_, PyAny>>| {
        item?.extract().map(|(name, value): (_, Bound<'_, PyAny>)| (name, value.as_ptr()))
    };
    items.try_iter()?.map(pair).collect()
}

/// Whether a frame object's call is known to have returned or raised. `clear` would close a suspended generator.
pub fn is_finished(frame: &Bound<'_, PyAny>) -> bool {
    match layout().and_then(|layout| layout.state) {
        // SAFETY: it is a frame object, and the layout has been checked.
        Some(state) => unsafe { read::<i8>(frame.as_ptr() as usize, state) > 0 },
        None => FACTS.get().is_some_and(|facts| facts.tracks_only_finished_frames) && is_tracked(frame),
    }
}

fn is_tracked(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 }
}
