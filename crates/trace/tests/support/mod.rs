//! Writes inputs, and reads them while checking what every source promises.

use std::{
    collections::HashMap,
    io::Write,
    path::{Path, PathBuf},
};

use elbowroom_core::Device;
use elbowroom_trace::{Change, Details, Event, open};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

pub fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/snapshots/unet3d.pickle.gz")
}

pub fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Protocol 2, in batches of three so that small containers grow as large ones do.
pub fn pickle(value: &Value) -> Vec<u8> {
    fn text(text: &str) -> Vec<u8> {
        [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
    }
    fn container(start: u8, items: Vec<Vec<u8>>, end: u8) -> Vec<u8> {
        let batches = items.chunks(3).flat_map(|batch| [b"(", &batch.concat()[..], &[end]].concat());
        [start].into_iter().chain(batches).collect()
    }
    fn encode(value: &Value) -> Vec<u8> {
        match value {
            Value::Null | Value::Bool(_) => b"N".to_vec(),
            Value::Number(number) => [b"\x8a\x10", &number.as_i128().unwrap().to_le_bytes()[..]].concat(),
            Value::String(string) => text(string),
            Value::Array(items) => container(b']', items.iter().map(encode).collect(), b'e'),
            Value::Object(items) => {
                container(b'}', items.iter().map(|(key, item)| [text(key), encode(item)].concat()).collect(), b'u')
            }
        }
    }
    [b"\x80\x02", &encode(value)[..], b"."].concat()
}

pub fn entry(action: &str, address: u64, size: u64, micros: u64) -> Value {
    json!({"action": action, "addr": address, "size": size, "stream": 0, "time_us": micros, "frames": []})
}

/// Blocks are an address, a requested size and a state.
pub fn segment(device: u64, total: u64, blocks: &[(u64, u64, &str)]) -> Value {
    let block = |&(address, bytes, state): &(u64, u64, &str)| {
        let size = bytes.next_multiple_of(512);
        json!({"address": address, "size": size, "requested_size": bytes, "state": state})
    };
    let blocks: Vec<_> = blocks.iter().map(block).collect();
    json!({"device": device, "address": 0, "total_size": total, "stream": 0, "blocks": blocks})
}

#[derive(Debug, Default)]
pub struct Reading {
    pub events: Vec<Event>,
    pub details: Details,
    /// Live and reserved.
    pub peaks: HashMap<Device, (u64, u64)>,
}

pub fn read(bytes: &[u8]) -> Result<Reading, String> {
    let file = file(bytes);
    let mut source = open(file.path()).map_err(|error| error.to_string())?;
    let (mut events, mut again, mut shares) = (Vec::new(), Vec::new(), Vec::new());
    let details = source.read(&mut |event| events.push(event.clone()), &mut |share| shares.push(share));
    let details = details.map_err(|error| error.to_string())?;
    source.read(&mut |event| again.push(event.clone()), &mut |_| ()).unwrap();
    assert!(events == again && events.is_sorted_by_key(|event| event.nanos));
    assert!(shares.is_sorted() && shares.last() == Some(&1.0), "{shares:?}");

    let (mut sizes, mut live, mut peaks) = (HashMap::new(), HashMap::new(), HashMap::new());
    for Event { device, change, .. } in &events {
        let (live, peak): (&mut u64, &mut (u64, u64)) =
            (live.entry(*device).or_default(), peaks.entry(*device).or_default());
        match *change {
            Change::Alloc { id, bytes, site, .. } => {
                assert!(sizes.insert((*device, id), bytes).is_none() && (site as usize) < details.sites.len());
                *live += bytes;
                peak.0 = peak.0.max(*live);
            }
            Change::Free { id } => *live -= sizes.remove(&(*device, id)).unwrap(),
            Change::Reserved(bytes) => peak.1 = peak.1.max(bytes),
            _ => {}
        }
    }
    Ok(Reading { events, details, peaks })
}
