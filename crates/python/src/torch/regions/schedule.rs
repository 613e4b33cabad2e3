//! Reads from a generated function's bytecode where it uses each variable, and where it calls torch's operators.
//!
//! Such code has no loop, and no statement of more than one line. So a line stands for a statement, and goes by the offset
//! of its first instruction.

use pyo3::{
    prelude::*,
    types::{PyString, PyTuple},
};
use rustc_hash::FxHashMap;

pub type Offset = u32;
pub const NEVER: Offset = Offset::MAX;

/// These read a tensor's shape, and none of its data.
const SHAPE_CHECKS: [&str; 2] = ["assert_size_stride", "assert_alignment"];
/// How the call of an operator starts.
const OPERATORS: [&[&str]; 3] = [&["extern_kernels"], &["aten"], &["torch", "ops"]];
const DEVICE_GUARD: &[&str] = &["torch", "cuda", "_DeviceGuard"];

pub struct Schedule {
    lines: Vec<Offset>,
    /// For each variable's slot, the lines that use it.
    uses: Vec<Vec<Offset>>,
    operators: Vec<Offset>,
    returns: Vec<Offset>,
    /// No instruction before this one can run twice.
    straight_until: Offset,
}

#[derive(Default)]
struct Line {
    start: Offset,
    number: Option<u32>,
    /// The globals and attributes that it reads, in order.
    names: Vec<String>,
    slots: Vec<usize>,
}

impl Line {
    fn starts_with(&self, names: &[&str]) -> bool {
        self.names.get(..names.len()).is_some_and(|first| first == names)
    }
}

impl Schedule {
    /// `None` if the code could reach a tensor's memory in a way that its variables do not show. It runs Python code.
    pub fn read(code: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if code.getattr("co_names")?.extract::<Vec<String>>()?.iter().any(|name| may_outlast_its_line(name)) {
            return Ok(None);
        }
        let variables: Vec<String> = code.getattr("co_varnames")?.extract()?;
        let (lines, straight_until) = read_lines(code, &variables)?;
        let starts = |keep: &dyn Fn(&Line) -> bool| lines.iter().filter(|it| keep(it)).map(|it| it.start).collect();
        let mut uses = vec![Vec::new(); variables.len()];
        for line in lines.iter().filter(|line| !SHAPE_CHECKS.iter().any(|check| line.starts_with(&[check]))) {
            line.slots.iter().for_each(|&slot| uses[slot].push(line.start));
        }
        let last = lines.iter().filter_map(|line| line.number).max();
        Ok(Some(Self {
            lines: starts(&|_| true),
            uses,
            operators: starts(&|line| OPERATORS.iter().any(|names| line.starts_with(names))),
            returns: starts(&|line| line.number == last),
            straight_until,
        }))
    }

    pub fn slots(&self) -> usize {
        self.uses.len()
    }

    pub fn line_at(&self, offset: Offset) -> Offset {
        self.lines[..self.lines.partition_point(|&start| start <= offset)].last().copied().unwrap_or(0)
    }

    /// The first line from `line` on that uses the variable.
    pub fn next_use(&self, slot: usize, line: Offset) -> Offset {
        first_from(&self.uses[slot], line)
    }

    /// Whether the code gets to that line with no loop on the way.
    pub fn is_straight_until(&self, line: Offset) -> bool {
        line <= self.straight_until
    }

    pub fn next_operator(&self, line: Offset) -> Offset {
        first_from(&self.operators, line.saturating_add(1))
    }

    pub fn is_the_return(&self, line: Offset) -> bool {
        self.returns.contains(&line)
    }
}

fn first_from(lines: &[Offset], line: Offset) -> Offset {
    lines.get(lines.partition_point(|&start| start < line)).copied().unwrap_or(NEVER)
}

/// A raw pointer can be kept, and work on another stream can still be running.
fn may_outlast_its_line(name: &str) -> bool {
    name != "get_raw_stream" && ["data_ptr", "stream"].iter().any(|word| name.to_lowercase().contains(word))
}

/// Also returns the lowest target of a jump backwards.
fn read_lines(code: &Bound<'_, PyAny>, variables: &[String]) -> PyResult<(Vec<Line>, Offset)> {
    let slots = FxHashMap::from_iter(variables.iter().enumerate().map(|(slot, name)| (name.as_str(), slot)));
    let mut lines = Vec::<Line>::new();
    for range in code.call_method0("co_lines")?.try_iter()? {
        let (start, _, number): (Offset, Offset, Option<u32>) = range?.extract()?;
        if lines.last().is_none_or(|line| line.number != number) {
            lines.push(Line { start, number, ..Line::default() });
        }
    }
    let dis = code.py().import("dis")?;
    let jumps: Vec<u32> = dis.getattr("hasjrel")?.add(dis.getattr("hasjabs")?)?.extract()?;
    let (mut straight_until, mut is_in_dead_code) = (NEVER, false);
    for instruction in dis.call_method1("get_instructions", (code,))?.try_iter()? {
        let instruction = instruction?;
        let (offset, argument) = (instruction.getattr("offset")?.extract::<Offset>()?, instruction.getattr("argval")?);
        let operation: String = instruction.getattr("opname")?.extract()?;
        let at = lines.partition_point(|line| line.start <= offset).saturating_sub(1);
        // From Python 3.12, the code for a `with` that swallows an exception ends in a jump back. A device guard never does.
        if operation == "WITH_EXCEPT_START" {
            is_in_dead_code =
                lines.iter().any(|line| line.number == lines[at].number && line.starts_with(DEVICE_GUARD));
        } else if operation.starts_with("JUMP")
            && std::mem::take(&mut is_in_dead_code)
            && !instruction.getattr("is_jump_target")?.is_truthy()?
        {
            continue;
        }
        is_in_dead_code &= !["LOAD", "RETURN", "COPY"].iter().any(|start| operation.starts_with(start));
        if operation.contains("LOAD_FAST") {
            // From Python 3.13, one instruction can name two variables.
            let names =
                if argument.is_instance_of::<PyTuple>() { argument.extract()? } else { vec![argument.extract()?] };
            lines[at].slots.extend(names.iter().filter_map(|name: &String| slots.get(name.as_str())));
        } else if ["LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"].contains(&operation.as_str()) {
            lines[at].names.push(argument.cast::<PyString>()?.to_string());
        } else if jumps.contains(&instruction.getattr("opcode")?.extract()?) {
            let target: Offset = argument.extract()?;
            straight_until = if target <= offset { straight_until.min(target) } else { straight_until };
        }
    }
    Ok((lines, straight_until))
}
