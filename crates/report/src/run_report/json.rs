//! The report for programs.

use serde_json::{Value, json};

use super::{
    inputs::{Input, InputDevice, Report},
    phrases,
};

/// Rises when a key is removed or changes its meaning.
const VERSION: u32 = 1;

impl Report {
    pub fn json(&self) -> String {
        let report = json!({
            "version": VERSION,
            "peak_live_bytes": self.run.peak_live_bytes(),
            "peak_reserved_bytes": self.run.peak_reserved_bytes(),
            "peak_spilled_bytes": self.run.peak_spilled_bytes(),
            "findings": self.findings(),
            "inputs": self.run.0.iter().map(input).collect::<Vec<_>>(),
            "comparison": self.comparison(),
        });
        format!("{report:#}\n")
    }
}

fn input(input: &Input) -> Value {
    let device = |device| {
        let mut value = json!(device);
        value["findings"] = json!(InputDevice { input, device }.findings());
        value["peak"] = json!(device.peak());
        value
    };
    let mut value = json!(input.analysis);
    value["file"] = json!(input.name);
    value["notes"] = json!(phrases::notes(&input.analysis));
    value["devices"] = input.analysis.devices.iter().map(device).collect();
    value
}
