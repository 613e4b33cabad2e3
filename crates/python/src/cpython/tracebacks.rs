//! Lets go of what finished frames hold, and leaves their tracebacks able to print.

use pyo3::{
    exceptions::PyBaseException,
    ffi::{self, PyObject},
    prelude::*,
    types::{PyFunction, PyTraceback},
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    frame_layout, gc,
    interned::intern,
    kept_locals,
    objects::{self, Object, referents},
};

/// The error, and every one that it is chained to or groups.
#[pyfunction]
pub fn related_errors<'py>(error: Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let py = error.py();
    let base = py.get_type::<PyBaseException>();
    let group = py
        .import("builtins")?
        .getattr_opt("BaseExceptionGroup")?
        .map(|group| group.getattr("exceptions"))
        .transpose()?;
    let links = [base.getattr("__cause__")?, base.getattr("__context__")?];
    let (mut seen, mut errors, mut next) = (FxHashSet::from_iter([error.as_ptr()]), vec![error], 0);
    while let Some(error) = errors.get(next).cloned() {
        // The backport of groups is a Python class.
        let members = group
            .as_ref()
            .and_then(|group| objects::read(group, &error))
            .or_else(|| objects::attribute(&error, "_exceptions"));
        let members: Vec<Object<'py>> = members.and_then(|members| members.extract().ok()).unwrap_or_default();
        let linked = links.iter().filter_map(|link| objects::read(link, &error)).chain(members);
        errors.extend(linked.filter(|other| other.is_instance_of::<PyBaseException>() && seen.insert(other.as_ptr())));
        next += 1;
    }
    Ok(errors)
}

/// The frames of these tracebacks and their callers, except those that are running or suspended.
fn finished_frames<'py>(tracebacks: impl IntoIterator<Item = Object<'py>>) -> Vec<Object<'py>> {
    let follow = |object: &Object<'py>, name| object.getattr(name).ok().filter(|next| !next.is_none());
    let (mut seen, mut frames) = (FxHashSet::default(), Vec::new());
    for mut entry in tracebacks.into_iter().map(Some) {
        while let Some(traceback) = entry.filter(|traceback| seen.insert(traceback.as_ptr())) {
            let mut caller = follow(&traceback, "tb_frame");
            while let Some(frame) =
                caller.filter(|frame| seen.insert(frame.as_ptr()) && frame_layout::is_finished(frame))
            {
                caller = follow(&frame, "f_back");
                frames.push(frame);
            }
            entry = follow(&traceback, "tb_next");
        }
    }
    frames
}

fn frames_of<'py>(error: Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let traceback = error.py().get_type::<PyBaseException>().getattr("__traceback__")?;
    Ok(finished_frames(related_errors(error)?.iter().filter_map(|error| objects::read(&traceback, error))))
}

/// What the variables of an error's finished frames refer to, if it is an instance of one of `classes`.
#[pyfunction]
pub fn locals_of<'py>(error: Object<'py>, classes: Vec<Object<'py>>) -> PyResult<Vec<Object<'py>>> {
    let mut found: Vec<_> = frames_of(error)?.iter().flat_map(values).collect();
    found.retain(|value| classes.iter().any(|class| objects::is_subclass(&value.get_type(), class)));
    found.sort_by_key(Bound::as_ptr);
    found.dedup_by_key(|value| value.as_ptr());
    Ok(found)
}

#[pyfunction]
pub fn release_frames(error: Object<'_>) -> PyResult<()> {
    release(&frames_of(error)?)
}

/// Releases the frames of every traceback in the process, or only of those in which a variable is one of `involving`.
/// Returns whether there were any.
#[pyfunction]
#[pyo3(signature = (involving=None))]
pub fn release_tracebacks(py: Python<'_>, involving: Option<Vec<Object<'_>>>) -> PyResult<bool> {
    let tracebacks = gc::instances(&py.get_type::<PyTraceback>())?;
    let mut has_released = !tracebacks.is_empty() && involving.is_none();
    let Some(involving) = involving else { return release(&finished_frames(tracebacks)).map(|()| has_released) };
    let wanted: FxHashSet<_> = involving.iter().map(Bound::as_ptr).collect();
    let later: FxHashSet<_> =
        tracebacks.iter().flat_map(|entry| entry.getattr("tb_next")).map(|entry| entry.as_ptr()).collect();
    for first in tracebacks.into_iter().filter(|entry| !later.contains(&entry.as_ptr())) {
        let frames = finished_frames([first]);
        if frames.iter().flat_map(values).any(|value| wanted.contains(&value.as_ptr())) {
            release(&frames)?;
            has_released = true;
        }
    }
    Ok(has_released)
}

/// A finished frame's variables, seen through their cells.
fn values<'py>(frame: &Object<'py>) -> Vec<Object<'py>> {
    let cell = frame.py().import("types").and_then(|types| types.getattr("CellType"));
    let open = |value: Object<'py>| {
        if cell.as_ref().is_ok_and(|cell| value.get_type().is(cell)) { referents(&value) } else { vec![value] }
    };
    referents(frame).into_iter().flat_map(open).collect()
}

fn release(frames: &[Object<'_>]) -> PyResult<()> {
    let frames = kept_locals::safe_to_clear(frames)?;
    for frame in &frames {
        frame.call_method0(intern!(frame.py(), "clear"))?;
    }
    while empty_dead_closures(&frames)? {}
    Ok(())
}

/// The objects in the list that nothing but their `owners`, and the list itself, refers to.
fn owned_only_by<'py>(owners: &[Object<'py>], mut wanted: impl FnMut(&Object<'py>) -> bool) -> Vec<Object<'py>> {
    let mut counts = FxHashMap::<*mut PyObject, (Object<'py>, isize)>::default();
    for referent in owners.iter().flat_map(referents).filter(&mut wanted) {
        counts.entry(referent.as_ptr()).or_insert((referent, 1)).1 += 1;
    }
    // SAFETY: the object is alive.
    counts
        .into_values()
        .filter(|(object, count)| unsafe { ffi::Py_REFCNT(object.as_ptr()) } == *count)
        .map(|entry| entry.0)
        .collect()
}

/// From 3.11 a cleared frame keeps its function, and so whatever that captured. Returns whether anything was let go.
fn empty_dead_closures(frames: &[Object<'_>]) -> PyResult<bool> {
    let functions = owned_only_by(frames, |object| object.is_exact_instance_of::<PyFunction>());
    let wanted: FxHashSet<_> =
        functions.iter().flat_map(|function| function.getattr("__closure__")).map(|cells| cells.as_ptr()).collect();
    let closures = owned_only_by(&functions, |object| !object.is_none() && wanted.contains(&object.as_ptr()));
    let mut cells = owned_only_by(&closures, |_| true);
    cells.retain(|cell| !referents(cell).is_empty());
    cells.iter().try_for_each(|cell| cell.delattr("cell_contents"))?;
    Ok(!cells.is_empty())
}
