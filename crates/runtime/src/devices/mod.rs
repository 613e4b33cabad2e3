//! The process's allocators, one for each device that it has used, and the settings that they share.

use std::{
    ops::Range,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use elbowroom_backend::{Cuda, Host};
use elbowroom_cli::Spill;
use elbowroom_core::{Address, Allocator, Backend, Device, Fault, Limits, Shared, Size, Tier};
use elbowroom_system::fair_share;
use pyo3::{exceptions::PyRuntimeError, prelude::*};

/// The CPU, then as many GPUs as torch can number.
const SLOTS: usize = 1 + 128;

pub struct Managed {
    pub device: Device,
    pub allocator: Shared,
    addresses: Range<Address>,
    /// The limit that `--spill auto` stands for.
    auto_spill: u64,
}

pub struct Policy {
    pub budget: Option<Size>,
    pub spill: Spill,
    /// Open `no_spill` blocks.
    pub suspensions: u32,
    /// Tests under way, during which nothing spills and nothing is collected.
    pub tests: u32,
    /// Whether the user asked for the CPU, and for GPUs, to be managed. If not, they are only being watched.
    pub claims: [bool; 2],
    /// The CPU's pages at `fork`. They are shared with the parent, so they come on top of this process's budget.
    inherited: u64,
}

static DEVICES: [OnceLock<Managed>; SLOTS] = [const { OnceLock::new() }; SLOTS];
/// One past the highest slot in use, so that a free searches no further.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);
/// Also held while a device opens. It is taken before any allocator's lock.
static POLICY: Mutex<Policy> =
    Mutex::new(Policy { budget: None, spill: Spill::Auto, suspensions: 0, tests: 0, claims: [false; 2], inherited: 0 });

pub fn policy() -> MutexGuard<'static, Policy> {
    POLICY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Managed {
    /// `off` stops only what is automatic, so for `park` it counts as `auto`.
    pub fn spill_limit(&self, spill: Spill, allocator: &Allocator) -> u64 {
        match spill {
            Spill::Auto | Spill::Off => self.auto_spill,
            Spill::UpTo(size) => size.of(allocator.geometry().capacity),
        }
    }
}

/// The exception that torch would raise.
pub fn python_error(managed: &Managed, fault: &Fault) -> PyErr {
    let message = format!("elbowroom: on {}, {fault}", managed.device);
    let from_the_driver = |code| {
        Python::attach(|py| {
            let error = py.import("torch")?.getattr("AcceleratorError")?.call1((&message,))?;
            error.setattr("error_code", code).map(|()| PyErr::from_value(error))
        })
    };
    fault.driver_code().and_then(|code| from_the_driver(code).ok()).unwrap_or_else(|| PyRuntimeError::new_err(message))
}

impl Policy {
    pub fn is_claimed(&self, device: Device) -> bool {
        self.claims[usize::from(device != Device::Cpu)]
    }

    pub fn may_relieve(&self, device: Device) -> bool {
        self.tests == 0 && self.is_claimed(device)
    }

    fn apply_to(&self, managed: &Managed) -> Result<(), Fault> {
        let mut allocator = managed.allocator.lock();
        let capacity = allocator.geometry().capacity;
        // Without a budget, the kernel decides when the CPU's memory is out.
        let is_unbounded = managed.device == Device::Cpu && self.budget.is_none();
        let is_off =
            self.spill == Spill::Off || self.suspensions > 0 || is_unbounded || !self.may_relieve(managed.device);
        let spill = if is_off { 0 } else { managed.spill_limit(self.spill, &allocator) };
        let inherited = if managed.device == Device::Cpu { self.inherited } else { 0 };
        let budget = self.budget.filter(|_| self.is_claimed(managed.device)).map(|size| size.of(capacity) + inherited);
        let limits = Limits { budget, spill, ..allocator.limits() };
        allocator.set_limits(limits)
    }

    pub fn start_in_child(&mut self) {
        if let Some(managed) = get(Device::Cpu).filter(|managed| !managed.allocator.is_poisoned()) {
            self.inherited = managed.allocator.lock().counters().reserved.current;
            // The limit only rises, so nothing is given back and nothing can fail.
            let _ = self.apply_to(managed);
        }
    }

    /// Brings the open devices into line.
    pub fn apply(&self) -> Result<(), (&'static Managed, Fault)> {
        all().try_for_each(|managed| self.apply_to(managed).map_err(|fault| (managed, fault)))
    }
}

fn slot(device: Device) -> usize {
    match device {
        Device::Cpu => 0,
        Device::Cuda(index) => 1 + index as usize,
    }
}

pub fn all() -> impl Iterator<Item = &'static Managed> {
    DEVICES[..SLOTS_USED.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
}

pub fn get(device: Device) -> Option<&'static Managed> {
    DEVICES.get(slot(device))?.get()
}

#[inline]
pub fn owner_of(address: Address) -> Option<&'static Managed> {
    all().find(|managed| managed.addresses.contains(&address))
}

#[inline]
pub fn open(device: Device) -> Result<&'static Managed, Fault> {
    get(device).map_or_else(|| open_first(device), Ok)
}

#[cold]
fn open_first(device: Device) -> Result<&'static Managed, Fault> {
    let policy = policy();
    if let Some(managed) = get(device) {
        return Ok(managed);
    }
    let (backend, auto_spill): (Box<dyn Backend>, _) = match device {
        Device::Cpu => {
            let mut host = Host::default();
            let share = fair_share(host.available(Tier::Spill)?, 1);
            (Box::new(host), share)
        }
        Device::Cuda(index) => {
            let mut cuda = Cuda::open(index)?;
            if std::env::var_os("ELBOWROOM_TEST_OLD_DRIVER").is_some() {
                cuda.do_without_record_all();
            }
            let share = cuda.auto_spill_limit();
            crate::publishing::start();
            (Box::new(cuda), share)
        }
    };
    let allocator = Allocator::new(backend, Limits::default()).map_err(|fault| match fault {
        Fault::Exhausted => Fault::Failed("no address space is left to reserve. Raise or remove `ulimit -v`".into()),
        other => other,
    })?;
    let managed = Managed { device, addresses: allocator.addresses(), allocator: Shared::new(allocator), auto_spill };
    policy.apply_to(&managed)?;
    SLOTS_USED.fetch_max(slot(device) + 1, Ordering::Release);
    Ok(DEVICES[slot(device)].get_or_init(|| managed))
}

/// The size of the first GPU in use, or else of the machine's memory.
pub fn main_capacity() -> u64 {
    let gpu = all().find(|managed| managed.device != Device::Cpu);
    gpu.map_or_else(elbowroom_system::memory_total, |managed| managed.allocator.lock().geometry().capacity)
}

/// Those that the user asked to have managed.
pub fn claimed() -> impl Iterator<Item = &'static Managed> {
    all().filter(|managed| policy().is_claimed(managed.device))
}

/// The driver's figures as a program under the budget should see them.
pub fn within_budget(free: u64, total: u64, reserved: u64) -> (u64, u64) {
    let policy = policy();
    let budget = policy.budget.filter(|_| policy.is_claimed(Device::Cuda(0))).map_or(u64::MAX, |size| size.of(total));
    (free.min(budget.saturating_sub(reserved)), total.min(budget))
}
