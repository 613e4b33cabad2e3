//! Why memory is full, in the words that the out-of-memory error and the spill warning share.

use elbowroom_core::Bytes;
use elbowroom_holders::{Cause, Diagnosis, Holder, Kind, Row, Verdict};

use crate::{document::printable, fixes::fix, holders::path_text};

const MOST_ROWS: usize = 6;
/// A row under this share of the live bytes is left out.
const SMALLEST_ROW: u64 = 50;

/// The GPU memory that other processes use.
#[derive(Clone, Debug, Default)]
pub struct OtherProcesses {
    /// Each one's pid and size, as far as the driver tells.
    pub processes: Vec<(u32, u64)>,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Explanation {
    /// Indented rows, then the verdict. Each line ends in a line break.
    pub(crate) text: String,
    pub(crate) remedies: Vec<String>,
}

impl Explanation {
    /// `is_absurd` says that the request could not have fitted even in an empty device.
    pub fn new(diagnosis: Option<&Diagnosis>, others: Option<&OtherProcesses>, is_absurd: bool) -> Self {
        let (mut rows, mut verdicts, mut remedies) = (Vec::new(), Vec::<String>::new(), Vec::new());
        if is_absurd {
            verdicts.push("This one request is larger than the whole limit, so freeing memory cannot help.".into());
            remedies
                .push("checking the shapes at the failing line, for a wrong size or an unintended broadcast".into());
        }
        if let Some(others) = others.filter(|_| !is_absurd) {
            let named = others.processes.iter().take(3);
            rows.extend(named.clone().map(|(pid, bytes)| (*bytes, format!("another process, pid {pid}"))));
            let pids: Vec<_> = named.map(|process| process.0.to_string()).collect();
            verdicts.push(match pids.len() {
                0 => format!(
                    "Another process, or a library outside torch, uses {} of the GPU's memory.",
                    Bytes(others.bytes)
                ),
                1 => format!("Another process uses {} of the GPU's memory.", Bytes(others.bytes)),
                _ => format!("Other processes use {} of the GPU's memory.", Bytes(others.bytes)),
            });
            let which = if pids.is_empty() { "the other process".into() } else { format!("pid {}", pids.join(", ")) };
            remedies.push(format!("stopping {which}, or using another GPU"));
        }
        if let Some(diagnosis) = diagnosis {
            let is_shown = |row: &&Row| row.bytes * SMALLEST_ROW >= diagnosis.live;
            let shown: Vec<_> = diagnosis.rows.iter().filter(is_shown).take(MOST_ROWS).collect();
            let shapes: Vec<_> = diagnosis.input.iter().map(ToString::to_string).collect();
            let mut input = Some(shapes.join(", ")).filter(|input| !input.is_empty());
            for row in &shown {
                let note = input.take_if(|_| row.holder.is_none()).map(|input| format!(" (input {input})"));
                rows.push((row.bytes, row_text(row) + &note.unwrap_or_default()));
            }
            let culprits = if is_absurd { Vec::new() } else { diagnosis.culprits() };
            for &culprit in &culprits {
                let bytes = Bytes(diagnosis.bytes(culprit));
                verdicts.push(match culprit {
                    Verdict::Growing => format!("{bytes} is held by something that keeps growing."),
                    Verdict::Old => format!("{bytes} is held by old objects that this step does not use."),
                    _ => format!("{bytes} is held outside this step."),
                });
                let holders = diagnosis.rows.iter().filter(|row| row.verdict == culprit).flat_map(|row| &row.holder);
                let remedy = |holder: &Holder| match (culprit, holder.cause) {
                    (Verdict::Growing, Cause::Variable) => {
                        format!("keeping the tensors that {} collects on the CPU", holder.drop_path)
                    }
                    _ => fix(holder),
                };
                let mut fixes = holders.filter(|holder| holder.kind != Kind::Gradients).map(remedy);
                remedies.extend(fixes.next().into_iter().chain(fixes.next().filter(|_| culprit == Verdict::Old)));
            }
            if verdicts.is_empty() {
                let is_the_model = diagnosis.bytes(Verdict::Model) > 2 * diagnosis.bytes(Verdict::Step);
                verdicts.push("This step is too big: no large leak or unused object was found.".into());
                remedies.push(match is_the_model {
                    true => "a smaller model, lower precision or an optimizer with less state".into(),
                    false => "a smaller batch or smaller inputs; gradient checkpointing".into(),
                });
            }
            verdicts.extend(input.map(|input| format!("The step's input is {input}.")));
        }
        remedies.dedup();
        let width = rows.iter().map(|row| Bytes(row.0).to_string().len()).max().unwrap_or(0);
        let mut text: String =
            rows.iter().map(|(bytes, text)| format!("  {:>width$}  {text}\n", Bytes(*bytes))).collect();
        if !verdicts.is_empty() {
            text += &(verdicts.join(" ") + "\n");
        }
        Self { text: printable(&text), remedies }
    }
}

fn row_text(row: &Row) -> String {
    let from = row.origin.map_or(String::new(), |origin| format!(", from {origin}"));
    let Some(holder) = &row.holder else { return format!("activations of this step{from}") };
    let kind = if holder.kind.is_of_a_model() { format!(", {}", holder.kind.name()) } else { String::new() };
    let note = match (row.verdict, holder.cause) {
        (Verdict::Old, Cause::Traceback) => ", in the traceback of an earlier error",
        (Verdict::Old, Cause::Cycle) => ", garbage not yet collected",
        (Verdict::Old, _) => ", not used by this step",
        (Verdict::Growing, _) => ", growing",
        _ => "",
    };
    format!("{}{kind}{from}{note}", path_text(holder))
}
