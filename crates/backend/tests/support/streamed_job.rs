//! A program on the simulated device that reports its operators as the seam does. The device panics if a copy is read
//! too soon or overwritten too soon, and it keeps time.

use std::time::Duration;

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, Caller, Counters, GIB, Limits, MIB, Manager, Models, NoHandler, Operand, OperatorCall, OperatorKind, Read,
    Request, SharedManager, Staged, Stopped, Stream,
};

pub const MAIN: Stream = Stream::new(0);
/// For each second: the bytes of the bus and of the device's memory, and the multiplications of two-byte numbers.
pub const BUS: f64 = 52e9;
const MEMORY: f64 = 3e12;
const ARITHMETIC: f64 = 3e14;

#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub address: Address,
    pub bytes: u64,
    pub value: u64,
}

impl Tensor {
    pub fn operand(self, is_written: bool) -> Operand {
        Operand { storage: self.address, offset: 0, bytes: self.bytes, is_written }
    }
}

/// In MiB.
#[derive(Debug, Default, PartialEq)]
pub struct Traffic {
    /// Read by a product from spill pages.
    pub unstaged: u64,
    pub fetched: u64,
    pub moved: u64,
    pub overflowed: u64,
}

pub struct Job {
    pub backend: Simulated,
    pub manager: SharedManager,
    pub caller: Caller,
    pub sees_writes: bool,
    pub has_graph: bool,
    pub is_in_backward: bool,
    pub models: Models,
    /// What the kernels would have taken with room.
    computing: Duration,
    made: u64,
}

pub struct Step {
    pub traffic: Traffic,
    pub seconds: f64,
    pub seconds_with_room: f64,
}

impl Step {
    pub fn slowdown(&self) -> f64 {
        self.seconds / self.seconds_with_room
    }
}

impl Job {
    /// On a card of that size, with no budget.
    pub fn on_card(capacity: u64) -> Self {
        Self::new(Simulated::new(capacity), None)
    }

    /// The same with no host pages. The job lends no storage, so no weight can move.
    pub fn on_card_with_slabs(capacity: u64) -> Self {
        Self::new(Simulated::new(capacity).with_slabs(), None)
    }

    pub fn under_budget(budget: u64) -> Self {
        Self::new(Simulated::new(64 * GIB), Some(budget))
    }

    fn new(backend: Simulated, budget: Option<u64>) -> Self {
        let backend = backend.with_host_memory(128 * GIB);
        backend.device().bus_bytes_per_second = Some(BUS);
        let limits = Limits { spill: 64 * GIB, budget, ..Limits::default() };
        let manager = SharedManager::new(Manager::new(Box::new(backend.clone()), limits).unwrap());
        let (has_graph, is_in_backward, models, computing, made) = Default::default();
        let caller = Caller { thread: 0, stream: MAIN };
        Self { backend, manager, caller, sees_writes: true, has_graph, is_in_backward, models, computing, made }
    }

    pub fn tensor(&mut self, bytes: u64) -> Tensor {
        self.made += 1;
        let address = self.manager.allocate(Request::new(bytes, self.caller.stream), &NoHandler).unwrap();
        let mut device = self.backend.device();
        device.next_kernel_time = device.bus_time(address..address + bytes);
        device.write(self.caller.stream, address..address + bytes, self.made);
        Tensor { address, bytes, value: self.made }
    }

    /// Weights that the framework knows of.
    pub fn model(&mut self, sizes: impl IntoIterator<Item = u64>) -> Vec<Tensor> {
        let model = Vec::from_iter(sizes.into_iter().map(|bytes| self.tensor(bytes)));
        self.models.blocks.extend(model.iter().map(|weight| weight.address));
        model
    }

    pub fn free(&self, tensors: impl IntoIterator<Item = Tensor>) {
        tensors.into_iter().for_each(|tensor| _ = self.manager.lock().free(tensor.address).unwrap());
    }

    /// An operator that reads and writes each of the tensors once.
    pub fn update(&mut self, tensors: &mut [&mut Tensor]) {
        self.announce(OperatorKind::ReadsOnce, &Vec::from_iter(tensors.iter().map(|it| it.operand(true))), 0);
        for tensor in tensors {
            self.read(**tensor, tensor.address, 2.0 * tensor.bytes as f64 / MEMORY);
            self.made += 1;
            tensor.value = self.made;
            self.backend.device().write(self.caller.stream, tensor.address..tensor.address + tensor.bytes, self.made);
            self.manager.lock().weights().note_write(tensor.address, || self.caller.stream);
        }
    }

    /// An operator that reads its input once.
    pub fn map(&mut self, input: Tensor, output_bytes: u64) -> Tensor {
        self.announce(OperatorKind::ReadsOnce, &[input.operand(false)], 0);
        self.read(input, input.address, (input.bytes + output_bytes) as f64 / MEMORY);
        self.tensor(output_bytes)
    }

    pub fn multiply(&mut self, input: Tensor, weight: Tensor, output_bytes: u64) -> Tensor {
        self.announce(OperatorKind::Product, &[input.operand(false), weight.operand(false)], output_bytes);
        let (caller, sees_writes) = (self.caller, self.sees_writes);
        let copies = [input, weight].map(|each| {
            let read = Read { operand: each.operand(false), caller, is_once: false, sees_writes };
            match self.manager.lock().weights().stage(read).unwrap() {
                Staged::At(copy) => Some(copy),
                _ => None,
            }
        });
        let output = self.tensor(output_bytes);
        let multiplications = (input.bytes as f64 * weight.bytes as f64 * output_bytes as f64 / 8.0).sqrt();
        let seconds = (multiplications / ARITHMETIC).max(weight.bytes as f64 / MEMORY).max(20e-6);
        self.read(input, copies[0].unwrap_or(input.address), 0.0);
        self.read(weight, copies[1].unwrap_or(weight.address), seconds);
        for copy in copies.into_iter().flatten() {
            self.manager.lock().weights().unstage(copy, sees_writes).unwrap();
        }
        output
    }

    /// Runs `work`, and ends the step as the review does.
    pub fn step(&mut self, work: impl FnOnce(&mut Self)) -> Step {
        let (before, start) = (*self.manager.lock().counters(), self.backend.device().elapsed(MAIN));
        self.computing = Duration::ZERO;
        work(self);
        self.review();
        self.backend.device().drain(MAIN);
        let after = *self.manager.lock().counters();
        let grown = |of: fn(&Counters) -> u64| (of(&after) - of(&before)) / MIB;
        let traffic = Traffic {
            unstaged: grown(|it| it.unstaged_bytes),
            fetched: grown(|it| it.staged_bytes),
            moved: grown(|it| it.spill_moved_bytes),
            overflowed: grown(|it| it.overflow_bytes),
        };
        let seconds = (self.backend.device().elapsed(MAIN) - start).as_secs_f64();
        let step = Step { traffic, seconds, seconds_with_room: self.computing.as_secs_f64() };
        println!("{:.3} of {:.0} ms, {:?}", step.slowdown(), 1e3 * step.seconds_with_room, step.traffic);
        step
    }

    pub fn end_backward(&mut self) {
        (self.has_graph, self.is_in_backward) = (false, false);
        self.manager.lock().end_pass().unwrap();
        self.review();
    }

    pub fn spilled(&self, tensors: &[Tensor]) -> u64 {
        self.manager.lock().placement(Some(&Vec::from_iter(tensors.iter().map(|tensor| tensor.address))))[1] / MIB
    }

    fn review(&mut self) {
        let mut manager = self.manager.lock();
        manager.end_step().unwrap();
        if manager.weights().wants_placement(0) {
            manager.weights().place(Some(Stopped::Framework)).unwrap();
        }
        manager.validate();
    }

    fn announce(&mut self, kind: OperatorKind, operands: &[Operand], output_bytes: u64) {
        let may_multiply = kind == OperatorKind::Product;
        let call = OperatorCall {
            kind,
            operands,
            output_bytes,
            may_multiply,
            has_graph: self.has_graph,
            may_have_graph: false,
        };
        let mut manager = self.manager.lock();
        let (mut weights, is_part_of_a_pass) = (manager.weights(), kind == OperatorKind::Product || self.has_graph);
        if !self.is_in_backward {
            weights.consider_starting(&call, &self.models);
        }
        weights.note_outermost(&call);
        operands.iter().for_each(|&operand| weights.note_operand(kind, operand));
        if is_part_of_a_pass && !self.is_in_backward && weights.wants_placement(output_bytes) {
            weights.place(Some(Stopped::Framework)).unwrap();
        }
    }

    fn read(&mut self, tensor: Tensor, at: Address, seconds: f64) {
        let (mut device, time) = (self.backend.device(), Duration::from_secs_f64(seconds));
        self.computing += time;
        device.next_kernel_time = time.max(device.bus_time(at..at + tensor.bytes));
        assert!(device.holds(self.caller.stream, at..at + tensor.bytes, tensor.value), "a stale copy");
    }
}
