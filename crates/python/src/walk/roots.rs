//! Where a walk starts: every module's globals and every thread's frames. Also what those frames are working on.

use elbowroom_core::Device;
use elbowroom_holders::{Cause, Class, Node, ROOT, Step};
use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyModule},
};

use super::{
    Walker,
    raw::{self, Object},
};
use crate::{
    devices, frames, interpreter,
    sources::{Source, source_of},
};

/// The lower its toll, the more a root is preferred as the start of a path.
const MAIN: u32 = 0;
const USER_MODULE: u32 = 2;
const USER_FRAME: u32 = 4;
const PRIVATE_NAME: u32 = 8;
const SYS: u32 = 30;
const LIBRARY_FRAME: u32 = 40;
const LIBRARY_MODULE: u32 = 50;

/// The thread on whose behalf the walk runs.
#[derive(Clone, Copy)]
pub struct Asker {
    thread: u64,
    /// It is one of autograd's own threads, which run a backward pass for another.
    is_engine: bool,
}

impl Asker {
    pub fn this_thread() -> Self {
        let mut name = [0u8; 16];
        // SAFETY: a thread's name takes at most 16 bytes.
        let thread = unsafe {
            libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len());
            libc::pthread_self()
        };
        Self { thread, is_engine: name.starts_with(b"pt_autograd") }
    }
}

struct Frame {
    node: Node,
    function: String,
    is_users: bool,
}

#[derive(Default)]
pub struct Stacks {
    /// The asker's first, and each from the outermost frame in.
    threads: Vec<Vec<Frame>>,
    /// Where a glance starts, and where it goes on if it has time.
    pub first: Vec<Node>,
    pub later: Vec<Node>,
}

impl<'py> Walker<'py> {
    pub(super) fn add_roots(&mut self, modules: &Bound<'py, PyDict>, asker: Asker) -> PyResult<Stacks> {
        let (py, mut stacks) = (self.py, Stacks::default());
        for (_, module) in raw::entries(modules) {
            module.cast::<PyModule>().into_iter().for_each(|module| self.add_namespace(&module.dict(), &mut stacks));
        }
        let mut threads: Vec<(u64, Object<'py>)> = frames::current_frames(py)?.items().extract()?;
        threads.sort_by_key(|thread| thread.0 != asker.thread);
        let names = thread_names(modules);
        let mut other_backwards = 0;
        for (thread, innermost) in threads {
            let outwards =
                |frame: &Object<'py>| frame.getattr(intern!(py, "f_back")).ok().filter(|frame| !frame.is_none());
            let objects: Vec<_> = std::iter::successors(Some(innermost), outwards).collect();
            let name = names
                .iter()
                .find(|name| name.0 == thread)
                .map(|name| name.1.as_str())
                .filter(|&name| name != "MainThread");
            let mut stack = Vec::new();
            for frame in objects.iter().rev() {
                let depth = stack.iter().filter(|frame: &&Frame| frame.is_users).take(20).count() as u32;
                stack.extend(self.add_frame(frame, name, depth, &mut stacks)?);
            }
            let is_in_backward = stack.iter().any(|frame| frame.function == "_engine_run_backward");
            other_backwards += u32::from(is_in_backward && thread != asker.thread);
            stacks.threads.push(stack);
        }
        // A backward pass frees saved tensors without the GIL. Only one that waits for the asker holds still.
        let has_one_engine = devices::all().filter(|managed| managed.device != Device::Cpu).count() <= 1;
        self.may_read_saved = other_backwards <= u32::from(asker.is_engine && has_one_engine);
        let roots: Vec<_> = self.scan.graph.nodes().filter(|node| self.entrances.contains_key(node)).collect();
        self.scan.graph.set_edges(ROOT, &roots);
        Ok(stacks)
    }

    fn add_namespace(&mut self, globals: &Bound<'py, PyDict>, stacks: &mut Stacks) {
        let Some(node) = self.node(globals).filter(|&node| self.namespaces.insert(node)) else { return };
        let get = |key| globals.get_item(key).ok().flatten().as_ref().and_then(raw::text);
        let (name, file) = (get(intern!(self.py, "__name__")).unwrap_or_default(), get(intern!(self.py, "__file__")));
        let toll = match name.as_str() {
            "__main__" | "" => MAIN,
            "sys" | "builtins" => SYS,
            _ if file.is_some_and(|file| source_of(&file) == Source::User) => USER_MODULE,
            _ => LIBRARY_MODULE,
        };
        self.scan.classes[node as usize] = Class::Namespace;
        self.scan.tolls.insert((ROOT, node), toll);
        self.entrances.insert(node, if toll == MAIN { Step::Silent } else { Step::Global(name) });
        if toll > SYS {
            return;
        }
        stacks.first.push(node);
        let (private, public): (Vec<_>, Vec<_>) = raw::entries(globals)
            .into_iter()
            .partition(|(key, _)| raw::text(key).is_none_or(|key| key.starts_with('_')));
        for (entries, toll) in [(private, PRIVATE_NAME), (public, 0)] {
            for (_, value) in entries {
                let edge = self.node(&value).map(|value| ((node, value), toll));
                self.scan.tolls.extend(edge);
            }
        }
    }

    fn add_frame(
        &mut self,
        frame: &Object<'py>,
        thread: Option<&str>,
        depth: u32,
        stacks: &mut Stacks,
    ) -> PyResult<Option<Frame>> {
        let code = frame.getattr(intern!(self.py, "f_code"))?;
        let get = |name| code.getattr(name).map(|text| raw::text(&text).unwrap_or_default());
        let (source, function) = (source_of(&get(intern!(self.py, "co_filename"))?), get(intern!(self.py, "co_name"))?);
        self.add_namespace(&frame.getattr(intern!(self.py, "f_globals"))?.cast_into()?, stacks);
        let Some(node) = self.node(frame) else { return Ok(None) };
        if source == Source::Elbowroom {
            self.own_frames.insert(node);
            return Ok(None);
        }
        let is_users = source == Source::User;
        let step = match thread {
            Some(thread) => Step::Arrow(format!("thread '{thread}' → {function}()"), Cause::Thread),
            None => Step::Arrow(format!("{function}()"), Cause::Variable),
        };
        self.entrances.insert(node, step);
        self.scan.tolls.insert((ROOT, node), if is_users { USER_FRAME + depth } else { LIBRARY_FRAME });
        if is_users { &mut stacks.first } else { &mut stacks.later }.push(node);
        Ok(Some(Frame { node, function, is_users }))
    }

    /// Tells the scan which models are running, and on what.
    pub(super) fn note_work(&mut self, stacks: &Stacks) {
        for stack in &stacks.threads {
            let is_in_backward = stack.iter().any(|frame| frame.function == "_engine_run_backward");
            let innermost_users = stack.iter().rposition(|frame| frame.is_users).map_or(0, |at| at + 1);
            let mut is_inside = false;
            for (at, frame) in stack.iter().enumerate() {
                let locals = self.locals(frame.node);
                let owner = locals.iter().find(|local| local.0 == "self").map(|local| local.1);
                let owner = owner.filter(|&owner| matches!(self.scan.class(owner), Class::Model | Class::Optimizer));
                let is_call = owner.is_some() && matches!(frame.function.as_str(), "_wrapped_call_impl" | "forward");
                if is_call && !is_in_backward && self.scan.arguments.is_empty() {
                    let passed = locals.iter().filter(|local| local.0 != "self").map(|local| local.1);
                    self.scan.arguments = self.tensors_near(passed.collect());
                }
                is_inside |= is_call || owner.is_some_and(|owner| self.scan.class(owner) == Class::Optimizer);
                self.scan.at_work.extend(owner);
                self.scan.inner_frames.extend(is_inside.then_some(frame.node));
                if is_inside || (at >= innermost_users && innermost_users > 0) {
                    let tensors = self
                        .tensors_near(locals.iter().filter(|local| local.0 != "self").map(|local| local.1).collect());
                    self.scan.at_work.extend(tensors);
                }
            }
        }
    }

    /// A frame's variables, seen through their cells.
    fn locals(&mut self, frame: Node) -> Vec<(String, Node)> {
        let locals = interpreter::locals(&self.objects[frame as usize]).unwrap_or_default();
        let resolve = |(name, pointer)| {
            let node = self.known(pointer)?;
            let is_cell = self.info(node).is_some_and(|info| info.name == "cell");
            Some((name, if is_cell { *self.scan.graph.edges(node).first()? } else { node }))
        };
        locals.into_iter().filter_map(resolve).collect()
    }

    /// The tensors among `nodes`, or in the few small containers that a batch comes in.
    fn tensors_near(&self, mut nodes: Vec<Node>) -> Vec<Node> {
        let mut tensors = Vec::new();
        for _ in 0..5 {
            tensors.extend(nodes.iter().filter(|node| self.scan.tensors.contains_key(node)));
            nodes.retain(|&node| matches!(self.scan.class(node), Class::Plain | Class::Instance));
            nodes = nodes.iter().flat_map(|&node| self.scan.graph.edges(node)).copied().take(64).collect();
        }
        tensors
    }
}

/// Numbered threads of one kind share a name, so that they are reported together.
fn thread_names(modules: &Bound<'_, PyDict>) -> Vec<(u64, String)> {
    let active =
        modules.get_item("threading").ok().flatten().and_then(|threading| raw::attribute(&threading, "_active"));
    let name = |(id, thread): (Object<'_>, Object<'_>)| {
        Some((id.extract().ok()?, raw::text(&raw::attribute(&thread, "_name")?)?))
    };
    let names: Vec<(u64, String)> = active.iter().flat_map(raw::entries).filter_map(name).collect();
    let starred = |name: &str| {
        let mut characters: Vec<_> = name.chars().map(|c| if c.is_ascii_digit() { '*' } else { c }).collect();
        characters.dedup_by(|a, b| *a == '*' && *b == '*');
        String::from_iter(characters)
    };
    let mut counts = rustc_hash::FxHashMap::<String, usize>::default();
    names.iter().for_each(|name| *counts.entry(starred(&name.1)).or_default() += 1);
    names.into_iter().map(|(id, name)| (id, if counts[&starred(&name)] > 1 { starred(&name) } else { name })).collect()
}
