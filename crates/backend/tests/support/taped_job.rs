//! A training program on the simulated device that reports its operations and saved tensors as the seam does. Every
//! kernel asserts that its inputs hold what they held at first, and the device panics at a race or an unmapped address.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};
use std::time::Duration;

use elbowroom_backend::Simulated;
use elbowroom_core::{
    Address, Backend, Counters, Dropped, Fault, GIB, Limits, Manager, NoHandler, OperationStart, Recipe, Request, Seal,
    SharedManager, Storages, Stream,
};

pub const MAIN: Stream = Stream::new(0);
pub const BUS: f64 = 52e9;
/// A kernel of this kind gives other bits each time.
pub const UNREPEATABLE: u64 = 999;
/// A kernel of this kind is reported as a product.
pub const PRODUCT_KIND: u64 = 1;

/// An index into `Device::tensors`.
pub type Id = usize;

#[derive(Clone, Copy)]
pub struct Tensor {
    pub address: Address,
    pub bytes: u64,
    value: u64,
    pub is_invalid: bool,
}

pub struct Device {
    pub backend: Simulated,
    pub manager: SharedManager,
    pub tensors: Mutex<Vec<Tensor>>,
    pub fails_replays: AtomicBool,
}

impl Storages for Device {
    unsafe fn repoint(&self, id: u64, to: Address) -> bool {
        self.tensors.lock().unwrap()[id as Id].address = to;
        true
    }

    unsafe fn invalidate(&self, id: u64) {
        self.tensors.lock().unwrap()[id as Id].is_invalid = true;
    }
}

impl Device {
    fn holds(&self, address: Address, tensor: Tensor) -> bool {
        self.backend.device().holds(MAIN, address..address + tensor.bytes, tensor.value)
    }

    fn write(&self, address: Address, tensor: Tensor, seconds: f64) {
        let (mut device, range) = (self.backend.device(), address..address + tensor.bytes);
        device.next_kernel_time = Duration::from_secs_f64(seconds) + device.bus_time(range.clone());
        device.write(MAIN, range, tensor.value);
    }
}

struct Kernel {
    device: &'static Device,
    kind: u64,
    seconds: f64,
    inputs: Vec<Tensor>,
    output: Tensor,
    is_in_place: bool,
}

impl Recipe for Kernel {
    unsafe fn run(&self, inputs: &[Address]) -> Option<Vec<Address>> {
        if self.device.fails_replays.load(SeqCst) {
            return None;
        }
        assert!(inputs.iter().zip(&self.inputs).all(|(&address, &input)| self.device.holds(address, input)));
        let allocate =
            || self.device.manager.lock().allocate_for_replay(Request::new(self.output.bytes, MAIN)).unwrap();
        let address = if self.is_in_place { inputs[0] } else { allocate() };
        let value = self.output.value + (u64::from(self.kind == UNREPEATABLE) << 40);
        self.device.write(address, Tensor { value, ..self.output }, self.seconds);
        // The simulated clock counts no waits, and a check is timed by it.
        self.device.backend.device().other_time += Duration::from_secs_f64(self.seconds);
        Some(vec![address])
    }

    unsafe fn are_equal(&self, one: Address, other: Address, _: u64) -> bool {
        // Loading a kernel waits for the whole device.
        self.device.backend.clone().synchronize().unwrap();
        self.device.holds(one, self.output) && self.device.holds(other, self.output)
    }
}

pub struct Job {
    pub device: &'static Device,
    /// How many operations it has been asked to tape.
    pub taped: u64,
    /// In the order of saving, with their serial numbers.
    saved: Vec<(Id, Option<u64>)>,
    is_offloading: bool,
    values: u64,
    /// What the kernels would have taken with room.
    computing: f64,
}

impl Job {
    pub fn under_budget(budget: u64) -> Self {
        let backend = Simulated::new(64 * GIB).with_host_memory(128 * GIB);
        backend.device().bus_bytes_per_second = Some(BUS);
        let limits = Limits { spill: 64 * GIB, budget: Some(budget), cap: None };
        let manager = SharedManager::new(Manager::new(Box::new(backend.clone()), limits).unwrap());
        let (tensors, fails_replays) = Default::default();
        let device = Box::leak(Box::new(Device { backend, manager, tensors, fails_replays }));
        Self { device, taped: 0, saved: Vec::new(), is_offloading: false, values: 0, computing: 0.0 }
    }

    pub fn tensor(&self, id: Id) -> Tensor {
        self.device.tensors.lock().unwrap()[id]
    }

    pub fn counters(&self) -> Counters {
        *self.device.manager.lock().counters()
    }

    /// From an operator that is not taped.
    pub fn input(&mut self, bytes: u64) -> Id {
        let id = self.allocate(bytes);
        self.write(id, 0.0);
        id
    }

    /// With `None` for `bytes`, it works in place on its first input.
    pub fn operate(&mut self, kind: u64, inputs: &[Id], bytes: Option<u64>, seconds: f64) -> Id {
        self.join_pass_if_needed();
        inputs.iter().for_each(|&input| self.read(input));
        let before = Vec::from_iter(inputs.iter().map(|&input| self.tensor(input)));
        let addresses = Vec::from_iter(before.iter().map(|input| input.address));
        self.device.manager.lock().activations().note_operator(addresses.iter().copied(), kind == PRODUCT_KIND);
        let target = bytes.is_none().then(|| addresses[0]);
        let key = self.device.manager.lock().activations().key_to_tape(kind);
        self.taped += u64::from(key.is_some());
        let start =
            |key| OperationStart { key, kind, inputs: &addresses, target, stream: MAIN, has_cached_plan: false };
        // SAFETY: the caller has the tensors.
        let begun = key.and_then(|key| unsafe { self.device.manager.lock().begin_operation(start(key)) });
        let id = bytes.map_or(inputs[0], |bytes| self.allocate(bytes));
        self.write(id, seconds);
        if let Some(begun) = begun {
            let (device, output) = (self.device, self.tensor(id));
            let kernel = Kernel { device, kind, seconds, inputs: before, output, is_in_place: bytes.is_none() };
            let blocks = device.manager.lock().outputs_to_check(&begun, &[output.address]);
            blocks.into_iter().for_each(|blocks| device.manager.check(&begun, &kernel, &blocks, 0));
            device.manager.lock().end_operation(begun, Box::new(kernel), &[output.address], 0);
        }
        id
    }

    pub fn read(&self, id: Id) {
        self.until_restored(id, |manager, address| manager.activations().touch(address, || MAIN));
        let tensor = self.tensor(id);
        assert!(tensor.is_invalid || self.device.holds(tensor.address, tensor), "tensor {id} has changed");
    }

    pub fn write(&mut self, id: Id, seconds: f64) {
        self.until_restored(id, |manager, address| manager.activations().touch(address, || MAIN));
        self.until_restored(id, |manager, address| manager.activations().before_write(address, Some(MAIN)));
        if self.saved.iter().any(|saved| saved.0 == id) {
            // A cancelled copy may still be reading it. That does no harm, but the device would report it.
            self.device.manager.lock().drain().unwrap();
        }
        (self.values, self.computing) = (self.values + 1, self.computing + seconds);
        self.device.tensors.lock().unwrap()[id].value = self.values;
        self.device.write(self.tensor(id).address, self.tensor(id), seconds);
    }

    /// Only autograd has it from now on.
    pub fn save(&mut self, id: Id) {
        let (address, mut manager) = (self.tensor(id).address, self.device.manager.lock());
        let serial = self.is_offloading.then(|| manager.activations().note_saved(address, MAIN)).flatten();
        // SAFETY: the storages are only numbers in a table.
        let seal = unsafe { Seal::new(self.device, id as u64) };
        serial.into_iter().for_each(|serial| _ = manager.activations().seal_saved(serial, seal));
        self.saved.push((id, serial));
    }

    pub fn free(&self, ids: impl IntoIterator<Item = Id>) {
        for address in ids.into_iter().map(|id| self.tensor(id).address) {
            self.device.manager.lock().free(address).unwrap();
        }
    }

    /// Reads each saved tensor from the last to the first, which takes `seconds` in all.
    pub fn backward(&mut self, seconds: f64) {
        let (manager, each) = (&self.device.manager, seconds / self.saved.len() as f64);
        manager.lock().activations().end_forward();
        while let Some((id, serial)) = self.saved.pop() {
            manager.lock().activations().recall_saved(serial, true, MAIN).unwrap();
            let dropped = serial.and_then(|serial| manager.lock().activations().dropped(serial));
            dropped.into_iter().for_each(|dropped| manager.restore(dropped, true));
            if !self.tensor(id).is_invalid {
                self.read(id);
            }
            let gradient = self.allocate(self.tensor(id).bytes);
            self.write(gradient, each);
            self.free([id, gradient]);
        }
        let mut manager = manager.lock();
        self.is_offloading = manager.end_pass().unwrap();
        if self.is_offloading {
            manager.activations().start_taping();
        }
        manager.end_step().unwrap();
        manager.validate();
    }

    /// The time of `work` as a multiple of its time with room.
    pub fn slowdown(&mut self, work: impl FnOnce(&mut Self)) -> f64 {
        let elapsed = |job: &Self| job.device.backend.device().elapsed(MAIN).as_secs_f64();
        let start = elapsed(self);
        self.computing = 0.0;
        work(self);
        (elapsed(self) - start) / self.computing
    }

    fn join_pass_if_needed(&mut self) {
        let mut manager = self.device.manager.lock();
        if manager.should_join_pass() {
            manager.join_pass();
            manager.activations().start_taping();
            drop(manager);
            self.is_offloading = true;
            std::mem::take(&mut self.saved).into_iter().for_each(|(id, _)| self.save(id));
        }
    }

    fn allocate(&mut self, bytes: u64) -> Id {
        let address = self.device.manager.allocate(Request::new(bytes, MAIN), &NoHandler).unwrap();
        let mut tensors = self.device.tensors.lock().unwrap();
        tensors.push(Tensor { address, bytes, value: 0, is_invalid: false });
        tensors.len() - 1
    }

    fn until_restored(&self, id: Id, attempt: impl Fn(&mut Manager, Address) -> Result<Option<Dropped>, Fault>) {
        loop {
            let address = self.tensor(id).address;
            let Some(dropped) = attempt(&mut self.device.manager.lock(), address).unwrap() else { return };
            self.device.manager.restore(dropped, false);
        }
    }
}
