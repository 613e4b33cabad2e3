//! The settings of a run. They reach every process of the job as environment variables.

use std::{
    env,
    ffi::OsString,
    fmt,
    path::{self, Path, PathBuf},
    str::FromStr,
};

use clap::{Args, ValueHint};
use elbowroom_core::{Budget, Bytes, Size};
use elbowroom_trace::SMALLEST_LIMIT;

use crate::words;

const SWITCH: &str = "ELBOWROOM";
const BUDGET: &str = "ELBOWROOM_BUDGET";
const DEVICE: &str = "ELBOWROOM_DEVICE";
const SPILL: &str = "ELBOWROOM_SPILL";
const SUMMARY: &str = "ELBOWROOM_SUMMARY";
const ORIGINS: &str = "ELBOWROOM_ORIGINS";
const RECORD: &str = "ELBOWROOM_RECORD";
const RECORD_LIMIT: &str = "ELBOWROOM_RECORD_LIMIT";
const QUIET: &str = "ELBOWROOM_QUIET";
/// Set by a process under elbowroom, so that its workers know not to report.
pub const PARENT_VARIABLE: &str = "_ELBOWROOM_PARENT";

/// Whose tensors to manage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Devices {
    Auto,
    Cuda,
    Cpu,
    All,
}

impl Devices {
    const ALL: [Self; 4] = [Self::Auto, Self::Cuda, Self::Cpu, Self::All];
    const NAMES: [&str; 4] = ["auto", "cuda", "cpu", "all"];

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl FromStr for Devices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|devices| text.trim().eq_ignore_ascii_case(devices.name()));
        known.ok_or_else(|| {
            format!(
                "{text:?} is not a choice of devices. Use auto, cuda, cpu or all; CUDA_VISIBLE_DEVICES picks among GPUs"
            )
        })
    }
}

/// How much may be kept off the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spill {
    Auto,
    Off,
    UpTo(Size),
}

impl FromStr for Spill {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "auto" | "true" => Ok(Self::Auto),
            "off" | "false" => Ok(Self::Off),
            _ => match text.parse::<Size>() {
                Err(error) if error.is_zero() => Ok(Self::Off),
                parsed => parsed.map(Self::UpTo).map_err(|error| format!("{error}, or use auto or off")),
            },
        }
    }
}

impl fmt::Display for Spill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Off => f.write_str("off"),
            Self::UpTo(size) => size.fmt(f),
        }
    }
}

/// A recording's limit.
#[derive(Clone, Copy, Debug)]
pub struct FileSize(Size);

impl FileSize {
    /// A percentage is of what is free now on the disk that the absolute `path` is to be on.
    pub fn bytes(self, path: &Path) -> u64 {
        let disk = path.ancestors().find_map(|place| rustix::fs::statvfs(place).ok());
        self.0.of(disk.map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))).max(SMALLEST_LIMIT)
    }
}

impl FromStr for FileSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Size>().map_err(|error| error.to_string())? {
            Size::Bytes(..SMALLEST_LIMIT) => {
                Err(format!("{text:?} is too small for a recording. Write a size of at least 64KiB, such as 1GiB"))
            }
            size => Ok(Self(size)),
        }
    }
}

/// What is not given keeps its earlier value.
#[derive(Args, Clone, Debug, Default)]
pub struct Settings {
    /// The most memory to reserve, per process and device: 8GiB, 7.5G, 6000MB, 80%
    #[arg(long, value_name = "SIZE", value_hint = ValueHint::Other, allow_hyphen_values = true)]
    pub budget: Option<Budget>,

    /// How much of what does not fit may go to host memory (for CPU tensors, to disk) [default: auto]
    #[arg(long, value_name = "auto|off|SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = words::offering::<Spill>(&["auto", "off"]), hide_possible_values = true)]
    pub spill: Option<Spill>,

    /// Whose tensors to manage [default: auto, which is cuda if there is a GPU and otherwise cpu]
    #[arg(long, value_name = "auto|cuda|cpu|all")]
    #[arg(value_parser = words::offering::<Devices>(&Devices::NAMES), hide_possible_values = true)]
    pub device: Option<Devices>,

    /// Keep the run's figures in this JSON file; ranks write NAME.rankN.EXT
    #[arg(long, value_name = "FILE", value_parser = words::path(), value_hint = ValueHint::FilePath)]
    pub summary: Option<PathBuf>,

    /// Record every allocation in this file, for `elbowroom report`; ranks write NAME.rankN.EXT
    #[arg(long, value_name = "FILE", value_parser = words::path(), value_hint = ValueHint::FilePath)]
    pub record: Option<PathBuf>,

    /// Past this size, or share of the free disk, only the start, the peak and the tail stay in detail [default: 1GiB]
    #[arg(long = "record-limit", value_name = "SIZE", value_hint = ValueHint::Other)]
    #[arg(requires = "record", allow_hyphen_values = true)]
    pub record_size: Option<FileSize>,

    /// What that size comes to on the disk of the process that records.
    #[arg(skip)]
    pub record_limit: Option<Bytes>,

    /// Note the source line that makes each tensor, for holders() and the out-of-memory message
    #[arg(long)]
    pub origins: bool,

    /// Print no figures at exit
    #[arg(long, short)]
    pub quiet: bool,
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn parsed<T: FromStr<Err: ToString>>(name: &str) -> Result<Option<T>, String> {
    let parse = |value: OsString| value.to_string_lossy().parse();
    variable(name).map(parse).transpose().map_err(|error: T::Err| format!("{name}: {}", error.to_string()))
}

fn switch(name: &str) -> Result<bool, String> {
    match variable(name).unwrap_or_default().to_string_lossy().trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        other => Err(format!("{name} is {other:?}. Set it to 1 or 0")),
    }
}

impl Settings {
    /// The environment's settings, if it switches elbowroom on.
    pub fn from_environment() -> Result<Option<Self>, String> {
        if !switch(SWITCH)? {
            return Ok(None);
        }
        // The script may change directory.
        let file = |name| path::absolute(words::at_home(variable(name)?.into())).ok();
        let (record, record_size) = (file(RECORD), parsed::<FileSize>(RECORD_LIMIT)?);
        Ok(Some(Self {
            budget: parsed(BUDGET)?,
            spill: parsed(SPILL)?,
            device: parsed(DEVICE)?,
            summary: file(SUMMARY),
            record_limit: record.as_ref().zip(record_size).map(|(path, size)| Bytes(size.bytes(path))),
            record,
            record_size,
            origins: switch(ORIGINS)?,
            quiet: switch(QUIET)?,
        }))
    }

    pub(crate) fn environment(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let values = [
            (SWITCH, Some("1".into())),
            (BUDGET, self.budget.map(|budget| budget.0.to_string().into())),
            (SPILL, self.spill.map(|spill| spill.to_string().into())),
            (DEVICE, self.device.map(|devices| devices.name().into())),
            (SUMMARY, self.summary.clone().map(Into::into)),
            (RECORD, self.record.clone().map(Into::into)),
            (RECORD_LIMIT, self.record_size.map(|size| size.0.to_string().into())),
            (ORIGINS, self.origins.then(|| "1".into())),
            (QUIET, self.quiet.then(|| "1".into())),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}
