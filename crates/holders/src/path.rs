//! Paths as a user would type them.

use std::fmt::Write;

use crate::{Cause, Node};

/// A longer path loses its middle.
const MOST_STEPS: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Index(i64),
    /// A string, with its quotes.
    Text(String),
    /// Any other key, as it prints.
    Other(String),
    /// Many entries at once.
    Any,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Plumbing, such as an object's `__dict__`.
    Silent,
    Attribute(String),
    Key(Key),
    /// A reference that Python has no syntax for. It follows an arrow.
    Arrow(String, Cause),
    /// A global variable, which follows its module's name if there is one.
    Global(String),
    /// The steps before it come round again.
    Repeat,
}

pub trait Names {
    /// How `from` refers to each of `to`. `before` is the node from which `from` was reached.
    fn steps(&mut self, before: Node, from: Node, to: &[Node]) -> Vec<Step>;

    /// What to call an object that no variable leads to.
    fn describe(&mut self, node: Node) -> String;

    /// Whether this is a table of hooks, as autograd keeps for a tensor or a node.
    fn is_hook_table(&mut self, node: Node) -> bool;
}

impl Step {
    pub(crate) fn cause(&self) -> Cause {
        match self {
            Self::Arrow(_, cause) => *cause,
            Self::Attribute(name) if name.starts_with('_') && name.contains("_hooks") => Cause::Hook,
            Self::Global(name) if is_output_alias(name) => Cause::Output,
            Self::Key(Key::Any) => Cause::Container,
            _ => Cause::Variable,
        }
    }

    /// With whatever differs between the entries of a growing container starred.
    pub(crate) fn generic(&self) -> Self {
        match self {
            Self::Key(Key::Text(text)) if !text.contains(|c: char| c.is_ascii_digit()) => self.clone(),
            Self::Key(_) => Self::Key(Key::Any),
            _ => self.clone(),
        }
    }

    /// With the number at the end of a name starred, as in `feature_*`.
    pub(crate) fn starred(&self) -> Self {
        let star = |name: &str| format!("{}*", name.trim_end_matches(|c: char| c.is_ascii_digit()));
        match self {
            Self::Attribute(name) if name.ends_with(|c: char| c.is_ascii_digit()) => Self::Attribute(star(name)),
            Self::Global(name) if name.ends_with(|c: char| c.is_ascii_digit()) => Self::Global(star(name)),
            _ => self.clone(),
        }
    }
}

fn is_output_alias(name: &str) -> bool {
    let number = name.strip_prefix('_').filter(|digits| !digits.is_empty());
    matches!(name, "Out" | "_oh") || number.is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

pub(crate) fn render(steps: impl IntoIterator<Item = Step>) -> String {
    let mut steps: Vec<_> = steps.into_iter().filter(|step| *step != Step::Silent).collect();
    if steps.len() > MOST_STEPS {
        steps.splice(MOST_STEPS / 2..steps.len() - MOST_STEPS / 2, [Step::Repeat]);
    }
    let mut text = String::new();
    for step in steps {
        let _ = match step {
            Step::Silent => Ok(()),
            Step::Attribute(name) | Step::Global(name) | Step::Arrow(name, _) if text.is_empty() => {
                write!(text, "{name}")
            }
            Step::Attribute(name) | Step::Global(name) => write!(text, ".{name}"),
            Step::Arrow(name, _) => write!(text, " → {name}"),
            Step::Key(Key::Index(index)) => write!(text, "[{index}]"),
            Step::Key(Key::Text(key) | Key::Other(key)) => write!(text, "[{key}]"),
            Step::Key(Key::Any) => write!(text, "[*]"),
            Step::Repeat => write!(text, "…"),
        };
    }
    text
}
