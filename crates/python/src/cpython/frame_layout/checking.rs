//! Checks a layout against frames whose contents are known, before anything trusts it.

use std::{
    ffi::{CStr, c_int},
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::AsRawFd,
};

use pyo3::{
    ffi,
    prelude::*,
    types::{PyDict, PyTuple},
};

use super::{Facts, Layout, NAME_IN_A_TYPE, is_tracked, untagged};

/// `running` has each kind of variable, and passes what its slots should hold.
const PROBE: &CStr = c"
import sys

def suspended():
    yield sys._getframe()

def finished():
    return sys._getframe()

def probe(check):
    free = object()
    def running(first, captured):
        plain, cell = object(), object()
        cells = (lambda: (captured, cell, free)).__closure__
        return check(sys._getframe(), (first, plain), cells, next(generator), finished())
    generator = suspended()
    return running(object(), object())
";

/// Reads this process's memory through the kernel, so that a wrong pointer fails and does not crash.
struct Memory(PipeReader, PipeWriter);

impl Memory {
    fn bytes<const N: usize>(&self, base: usize, offset: usize) -> Option<[u8; N]> {
        // SAFETY: the kernel checks the address.
        let written = unsafe { libc::write(self.1.as_raw_fd(), base.wrapping_add(offset) as *const _, N) };
        let mut bytes = [0; N];
        (&self.0).read_exact(bytes.get_mut(..usize::try_from(written).ok()?)?).ok()?;
        (written as usize == N).then_some(bytes)
    }

    fn word(&self, base: usize, offset: usize) -> Option<usize> {
        self.bytes(base, offset).map(usize::from_ne_bytes)
    }

    fn int(&self, base: usize, offset: usize) -> Option<c_int> {
        self.bytes(base, offset).map(c_int::from_ne_bytes)
    }
}

fn address(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr() as usize
}

/// What holds for the running interpreter, with `layout` only if all of it does.
pub fn check(py: Python<'_>, layout: Option<Layout>) -> PyResult<Facts> {
    let (reader, writer) = io::pipe()?;
    let checker = Bound::new(py, Checker { layout, memory: Memory(reader, writer), facts: Facts::default() })?;
    let globals = PyDict::new(py);
    py.run(PROBE, Some(&globals), None)?;
    let probed = globals.as_any().get_item("probe")?.call1((&checker,));
    // The functions and their globals would otherwise be garbage.
    globals.clear();
    probed.map(|_| checker.borrow().facts)
}

#[pyclass]
struct Checker {
    layout: Option<Layout>,
    memory: Memory,
    facts: Facts,
}

#[pymethods]
impl Checker {
    fn __call__(
        &mut self,
        running: &Bound<'_, PyAny>,
        variables: [Bound<'_, PyAny>; 2],
        cells: [Bound<'_, PyAny>; 3],
        suspended: &Bound<'_, PyAny>,
        finished: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let frames = [running, suspended, finished];
        let holds = |layout: &Layout| {
            self.has_running_frame(layout, running) == Some(true)
                && self.has_code(layout, running) == Some(true)
                && self.has_locals(layout, running, &variables, &cells) == Some(true)
                && self.has_type_name(running.py())
                && layout.state.is_none_or(|state| {
                    let is_finished = |frame| Some(self.memory.bytes::<1>(address(frame), state)?[0] as i8 > 0);
                    frames.map(is_finished) == [false, false, true].map(Some)
                })
        };
        self.facts = Facts {
            layout: self.layout.filter(holds),
            tracks_only_finished_frames: frames.map(is_tracked) == [false, false, true],
            has_locals_proxy: !running.getattr("f_locals")?.is_instance_of::<PyDict>(),
        };
        Ok(())
    }
}

impl Checker {
    fn frame_of(&self, layout: &Layout, object: &Bound<'_, PyAny>) -> Option<usize> {
        layout.from_object.map_or(Some(address(object)), |offset| self.memory.word(address(object), offset))
    }

    /// Whether the thread's state leads to the frame, and that to its caller's.
    fn has_running_frame(&self, layout: &Layout, object: &Bound<'_, PyAny>) -> Option<bool> {
        // SAFETY: it has no preconditions.
        let state = unsafe { ffi::PyGILState_GetThisThreadState() } as usize;
        let innermost = layout.innermost.iter().try_fold(state, |base, &offset| self.memory.word(base, offset))?;
        let caller = self.frame_of(layout, &object.getattr("f_back").ok()?)?;
        // Under a debugger or a compiler, a frame that stands for a native call comes between.
        let outwards = std::iter::successors(Some(innermost), |&frame| self.memory.word(frame, layout.previous));
        Some(innermost == self.frame_of(layout, object)? && outwards.skip(1).take(2).any(|frame| frame == caller))
    }

    /// Whether the frame's code, its place in that code and the code's fields are those that Python gives.
    fn has_code(&self, layout: &Layout, object: &Bound<'_, PyAny>) -> Option<bool> {
        let (memory, frame, code) = (&self.memory, self.frame_of(layout, object)?, object.getattr("f_code").ok()?);
        let number = |owner: &Bound<'_, PyAny>, name| owner.getattr(name).ok()?.extract::<usize>().ok();
        let offset = match layout.instructions {
            Some(start) => memory.word(frame, layout.instruction)?.wrapping_sub(address(&code) + start),
            None => (memory.int(frame, layout.instruction)? as usize).wrapping_mul(2),
        };
        let fields = [(layout.file, "co_filename"), (layout.name, "co_name"), (layout.line_table, "co_linetable")];
        let is_there = |(offset, name)| {
            code.getattr(name).is_ok_and(|field| memory.word(address(&code), offset) == Some(address(&field)))
        };
        Some(
            untagged(memory.word(frame, layout.code)?) == code.as_ptr()
                && offset == number(object, "f_lasti")?
                && memory.int(address(&code), layout.first_line)? as usize == number(&code, "co_firstlineno")?
                && fields.into_iter().all(is_there),
        )
    }

    /// Whether every slot holds what `locals` would take it for.
    fn has_locals(
        &self,
        layout: &Layout,
        object: &Bound<'_, PyAny>,
        [first, plain]: &[Bound<'_, PyAny>; 2],
        [captured, cell, free]: &[Bound<'_, PyAny>; 3],
    ) -> Option<bool> {
        let frame = self.frame_of(layout, object)?;
        let names = layout.slot_names(object).ok()?;
        let slot = |name: &str| {
            let at = names.iter().rposition(|known| known == name)?;
            self.memory.word(frame, layout.locals + 8 * at).map(untagged)
        };
        let expected = [("first", first), ("plain", plain), ("captured", captured), ("cell", cell), ("free", free)];
        Some(expected.into_iter().all(|(name, value)| slot(name) == Some(value.as_ptr())))
    }

    fn has_type_name(&self, py: Python<'_>) -> bool {
        let name = self.memory.word(address(&py.get_type::<PyTuple>()), NAME_IN_A_TYPE);
        name.and_then(|name| self.memory.bytes(name, 0)) == Some(*b"tuple\0")
    }
}
