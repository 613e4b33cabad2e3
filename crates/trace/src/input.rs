//! Opens any kind of input, which is known by its content and not by its name.

use std::path::{Path, PathBuf};

use elbowroom_core::Device;
use rustc_hash::FxHashSet;

use crate::{Action, Change, CsvTrace, Details, Event, Row, Site, Source, TraceError};

pub fn open(path: &Path) -> Result<Box<dyn Source>, TraceError> {
    if crate::recording::is_recording(path) {
        return Ok(Box::new(crate::recording::Recording::open(path)?));
    }
    CsvTrace::open(path)?;
    Ok(Box::new(Csv(path.to_owned())))
}

struct Csv(PathBuf);

impl Source for Csv {
    fn read(&mut self, each: &mut dyn FnMut(&Event), _: &mut dyn FnMut(f64)) -> Result<Details, TraceError> {
        let mut live = FxHashSet::default();
        for row in CsvTrace::open(&self.0)? {
            let Row { line, action } = row?;
            let bad_row = |problem| Err(TraceError::BadRow { line, problem });
            let change = match action {
                Action::Alloc { id, .. } if !live.insert(id) => {
                    return bad_row(format!("id {id} is allocated again while live; give each block its own id"));
                }
                Action::Free { id } if !live.remove(&id) => {
                    return bad_row(format!("id {id} is freed but is not live; the trace must include its alloc"));
                }
                Action::Alloc { id, bytes, stream } => Change::Alloc { id, bytes, address: 0, stream, site: 0 },
                Action::Free { id } => Change::Free { id },
                Action::Step => Change::Step,
            };
            each(&Event { nanos: 0, device: Device::Cuda(0), change });
        }
        Ok(Details { sites: vec![Site::default()], ..Details::default() })
    }
}
