//! Models that do not fit, on the simulated device. It panics if a copy is read too soon or overwritten too soon.
#![cfg(not(feature = "shuttle"))]

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, Exposure, GIB, Limits, MIB, Manager, NoHandler, Operand, OperatorKind, Request, SharedManager, Stopped,
    Stream,
};

const MAIN: Stream = Stream::new(0);
/// The weights of one layer of a language model, in MiB.
const LAYER: [u64; 7] = [18, 6, 6, 18, 48, 48, 48];

#[derive(Clone, Copy)]
struct Tensor {
    address: Address,
    bytes: u64,
    value: u64,
}

impl Tensor {
    fn operand(self, is_written: bool) -> Operand {
        Operand { storage: self.address, offset: 0, bytes: self.bytes, is_written }
    }
}

/// In MiB.
#[derive(Debug, Default, PartialEq)]
struct Traffic {
    /// Read by a product from spill pages.
    read_in_place: u64,
    /// Fetched only when a product needed it, and in all.
    waited_for: u64,
    fetched: u64,
    moved: u64,
    overflowed: u64,
}

struct Job {
    backend: Simulated,
    manager: SharedManager,
    stream: Stream,
    sees_writes: bool,
    traffic: Traffic,
    made: u64,
}

impl Job {
    /// On a card of that size, with no budget.
    fn new(capacity: u64) -> Self {
        let backend = Simulated::new(capacity);
        let manager = Manager::new(Box::new(backend.clone()), Limits { spill: 64 * GIB, ..Limits::default() }).unwrap();
        let traffic = Traffic::default();
        Self { backend, manager: SharedManager::new(manager), stream: MAIN, sees_writes: true, traffic, made: 0 }
    }

    fn tensor(&mut self, bytes: u64) -> Tensor {
        self.made += 1;
        let address = self.manager.allocate(Request::new(bytes, self.stream), &NoHandler).unwrap();
        self.backend.device().write(self.stream, address..address + bytes, self.made);
        Tensor { address, bytes, value: self.made }
    }

    fn model(&mut self, layers: usize) -> Vec<Tensor> {
        LAYER.repeat(layers).into_iter().map(|mib| self.tensor(mib * MIB)).collect()
    }

    fn free(&self, tensor: Tensor) {
        self.manager.lock().free(tensor.address).unwrap();
    }

    fn write(&mut self, tensor: &mut Tensor) {
        self.made += 1;
        tensor.value = self.made;
        self.manager.lock().weights().note_operand(OperatorKind::ReadsOnce, tensor.operand(true));
        self.backend.device().write(self.stream, tensor.address..tensor.address + tensor.bytes, tensor.value);
    }

    fn multiply(&mut self, input: Tensor, weight: Tensor) -> Tensor {
        let mut manager = self.manager.lock();
        manager.weights().note_outermost(OperatorKind::Product, false);
        [input, weight]
            .iter()
            .for_each(|each| manager.weights().note_operand(OperatorKind::Product, each.operand(false)));
        if manager.weights().wants_placement() {
            manager.weights().place(Some(Stopped::Framework)).unwrap();
        }
        let before = manager.counters().staged_bytes;
        let copies = [input, weight]
            .map(|each| manager.weights().stage(each.operand(false), self.stream, self.sees_writes).unwrap());
        self.traffic.waited_for += (manager.counters().staged_bytes - before) / MIB;
        for (each, copy) in [input, weight].into_iter().zip(copies) {
            let address = copy.unwrap_or(each.address);
            assert!(
                self.backend.device().holds(self.stream, address..address + each.bytes, each.value),
                "a stale copy"
            );
            self.traffic.read_in_place += if copy.is_none() { manager.placement(Some(&[address]))[1] / MIB } else { 0 };
        }
        drop(manager);
        let output = self.tensor(input.bytes);
        copies
            .into_iter()
            .flatten()
            .for_each(|copy| self.manager.lock().weights().unstage(copy, self.sees_writes).unwrap());
        output
    }

    /// Each activation has 64 MiB, and the last `kept` of them stay alive.
    fn pass(&mut self, model: &[Tensor], kept: usize) -> Traffic {
        let before = *self.manager.lock().counters();
        let mut activations = vec![self.tensor(64 * MIB)];
        for &weight in model {
            activations.push(self.multiply(activations[activations.len() - 1], weight));
            activations.drain(..activations.len().saturating_sub(kept)).for_each(|tensor| self.free(tensor));
        }
        activations.into_iter().for_each(|tensor| self.free(tensor));
        let mut manager = self.manager.lock();
        manager.end_step().unwrap();
        manager.validate();
        let after = manager.counters();
        Traffic {
            fetched: (after.staged_bytes - before.staged_bytes) / MIB,
            moved: (after.spill_moved_bytes - before.spill_moved_bytes) / MIB,
            overflowed: (after.overflow_bytes - before.overflow_bytes) / MIB,
            ..std::mem::take(&mut self.traffic)
        }
    }

    fn settled_pass(&mut self, model: &[Tensor], kept: usize) -> Traffic {
        (0..12).map(|_| self.pass(model, kept)).inspect(|traffic| println!("{traffic:?}")).last().unwrap()
    }

    fn spilled(&self, tensors: &[Tensor]) -> u64 {
        self.manager.lock().placement(Some(&Vec::from_iter(tensors.iter().map(|tensor| tensor.address))))[1] / MIB
    }
}

#[test]
fn a_model_three_times_the_card_is_fetched_ahead_once_a_pass() {
    let mut job = Job::new(8 * GIB);
    let model = job.model(128);
    assert_eq!(job.pass(&model, 4).read_in_place, 0);
    let Traffic { fetched, .. } = job.settled_pass(&model, 4);
    assert_eq!(job.pass(&model, 4), Traffic { fetched, ..Traffic::default() });
    assert!(fetched == job.spilled(&model) && fetched < (17 << 10) + 256, "{fetched} MiB");
}

#[test]
fn the_spilled_weights_are_spread_evenly_and_activations_come_first() {
    let mut job = Job::new(4 * GIB);
    let model = job.model(28);
    let Traffic { fetched, .. } = job.settled_pass(&model, 12);
    assert_eq!(job.pass(&model, 12), Traffic { fetched, ..Traffic::default() });
    let in_each_quarter = Vec::from_iter(model.chunks(7 * 7).map(|quarter| job.spilled(quarter)));
    assert!(in_each_quarter.iter().all(|&mib| mib.abs_diff(fetched / 4) <= 256), "{in_each_quarter:?}");
}

#[test]
fn an_idle_model_makes_way_and_streaming_ends_when_it_is_deleted() {
    let mut job = Job::new(4 * GIB);
    let (idle, busy) = (job.model(14), job.model(14));
    assert_eq!((job.settled_pass(&busy, 4).fetched, job.spilled(&busy)), (0, 0));
    (0..4).for_each(|_| _ = job.settled_pass(&idle, 4));
    assert_eq!((job.pass(&idle, 4).fetched, job.spilled(&idle)), (0, 0));
    busy.into_iter().for_each(|weight| job.free(weight));
    job.pass(&idle, 4);
    assert!(!job.manager.lock().weights().is_streaming());
}

#[test]
fn no_copy_outlives_a_write_or_is_made_ahead_of_one_that_cannot_be_seen() {
    let (mut job, mut random) = (Job::new(GIB), fastrand::Rng::with_seed(1));
    let mut model = job.model(8);
    job.settled_pass(&model, 2);
    let (input, exported) = (job.tensor(MIB), model.len() - 1);
    job.manager.lock().expose(model[exported].address, Exposure::Exported);
    for turn in 0..3000 {
        // Just the weights that are next, and so have been fetched ahead.
        let (at, soon) = (turn % model.len(), (turn + random.usize(..4)) % model.len());
        job.sees_writes = turn < 2000;
        match random.u8(..16) {
            0 | 1 if job.sees_writes && soon != exported => job.write(&mut model[soon]),
            0 | 1 => {
                model[soon].value += 1 << 32;
                let Tensor { address, bytes, value } = model[soon];
                // The copies that were made while writes were still seen have ended by now.
                job.manager.lock().drain().unwrap();
                job.backend.device().write(job.stream, address..address + bytes, value);
            }
            2 => {
                let earlier = std::mem::replace(&mut job.stream, Stream::new(random.u64(..2)));
                job.backend.device().order_after(job.stream, earlier);
            }
            3 => job.manager.lock().empty_cache().unwrap(),
            _ => {}
        }
        let output = job.multiply(input, model[at]);
        job.free(output);
    }
    model.into_iter().chain([input]).for_each(|tensor| job.free(tensor));
    job.manager.lock().empty_cache().unwrap();
    assert_eq!(job.backend.device().resources(), [0, 0, 0]);
}
