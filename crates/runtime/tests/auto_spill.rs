//! What `--spill auto` lets run and what it stops, on a simulated GPU of 8 GiB.

mod support;

use elbowroom_backend::Simulated;
use elbowroom_core::{Address, GIB, MIB, Operand, OperatorCall, OperatorKind, Size};
use elbowroom_runtime::{AllocError, OpenedBackend, Runtime, settings::Spill};
use support::{GPU, Language, Process};

const CARD: u64 = 8 * GIB;
const RAM: u64 = 256 * GIB;
const LEAK: &str = "because memory kept growing from step to step; if that is intended, allow it with --spill SIZE.";

type Outcome<T> = Result<T, AllocError>;

struct Job(Process);

impl Job {
    fn new(spill: Spill) -> Self {
        let language: &Language = Box::leak(Box::default());
        let open = |_| {
            let backend = Box::new(Simulated::new(CARD).with_host_memory(RAM));
            Ok(OpenedBackend { backend, auto_spill: RAM / 2, uuid: None })
        };
        let runtime: &Runtime = Box::leak(Box::new(Runtime::new(language, language, open)));
        runtime.devices().configure(|config| (config.manages_gpus, config.spill) = (true, spill)).unwrap();
        Self(Process { runtime, language })
    }

    fn tensors(&self, count: usize, mib: u64) -> Vec<Address> {
        (0..count).map(|_| self.0.allocate(mib)).collect()
    }

    fn free(&self, blocks: impl IntoIterator<Item = Address>) {
        blocks.into_iter().for_each(|block| _ = self.0.runtime.free(block).unwrap());
    }

    /// Returns a result of that size.
    fn product(&self, blocks: [Address; 2], has_graph: bool, mib: u64) -> Outcome<Address> {
        let operands = blocks.map(|storage| Operand { storage, offset: 0, bytes: MIB, is_written: false });
        let call = OperatorCall {
            kind: OperatorKind::Product,
            operands: &operands,
            output_bytes: 0,
            may_multiply: true,
            has_graph,
            may_have_graph: false,
        };
        self.0.runtime.note_operator(&call, true);
        self.0.try_allocate(GPU, mib)
    }

    /// Returns the input and each layer's output, all of that size.
    fn forward(&self, model: &[Address], has_graph: bool, mib: u64) -> Outcome<Vec<Address>> {
        let mut outputs = vec![self.0.try_allocate(GPU, mib)?];
        for (layer, &weight) in model.iter().enumerate() {
            let output = self.product([outputs[layer], weight], has_graph, mib);
            outputs.push(output.inspect_err(|_| self.free(outputs.clone()))?);
        }
        Ok(outputs)
    }

    fn infer(&self, model: &[Address]) -> Outcome<()> {
        self.forward(model, false, 2).map(|outputs| self.free(outputs))
    }

    fn train(&self, model: &[Address], mib: u64) -> Outcome<()> {
        self.free(self.forward(model, true, mib)?);
        self.0.runtime.end_pass().and_then(|_| self.0.runtime.end_step()).unwrap();
        Ok(())
    }

    /// Keeps that much from each step, until the error. Returns what was kept, and the message.
    fn leak(&self, mib: u64, step: impl Fn() -> Outcome<()>) -> (Vec<Address>, String) {
        let mut kept = Vec::new();
        loop {
            match step().and_then(|()| self.0.try_allocate(GPU, mib)) {
                Ok(block) => kept.push(block),
                Err(AllocError::OutOfMemory(message)) => return (kept, message),
                Err(other) => panic!("{other:?}"),
            }
        }
    }

    fn assert_stops_a_leak(&self, mib: u64, step: impl Fn() -> Outcome<()>) {
        let before = self.0.spilled();
        let (kept, message) = self.leak(mib, &step);
        assert!(message.starts_with("CUDA out of memory.") && message.contains(LEAK), "{message}");
        let spilled = self.0.spilled() - before;
        assert!((CARD / 4 * 3..CARD / 4 * 5).contains(&spilled), "stopped at {} MiB", spilled / MIB);
        self.free(kept);
        let larger_than_the_card = self.tensors(12, 1024);
        step().unwrap();
        self.free(larger_than_the_card);
    }
}

#[test]
fn large_models_load_one_after_the_other_with_much_computing_in_between() {
    let job = Job::new(Spill::Auto);
    for _ in 0..4 {
        let model = job.tensors(48, 512);
        (0..40).for_each(|_| job.infer(&model).unwrap());
    }
    assert!(job.0.spilled() >= 96 * GIB - CARD);
}

#[test]
fn gradients_optimizer_state_and_a_larger_batch_may_each_be_several_times_the_card() {
    let job = Job::new(Spill::Auto);
    let model = job.tensors(64, 256);
    let outputs = job.forward(&model, true, 2).unwrap();
    let gradients: Vec<_> = outputs.iter().map(|&saved| job.product([saved, saved], false, 256).unwrap()).collect();
    job.free(outputs);
    job.0.runtime.end_pass().unwrap();
    // Like Muon, the optimizer multiplies temporaries while it makes its state.
    for gradient in gradients {
        let [_state, update] = [512, 2].map(|mib| job.0.allocate(mib));
        job.free((0..15).map(|_| job.product([update, update], false, 2).unwrap()));
        job.free([update, gradient]);
    }
    for mib in [[2; 20], [400, 2, 2, 2].repeat(5).try_into().unwrap()].concat() {
        job.train(&model, mib).unwrap();
        // The loss is kept, which is a leak too small to matter.
        job.0.allocate(1);
    }
    assert!(job.0.runtime.open(GPU).unwrap().lock().counters().spilled.peak > 7 * CARD);
}

#[test]
fn a_pass_through_layers_that_share_their_weights_is_no_leak() {
    let job = Job::new(Spill::Auto);
    let model = job.tensors(6, 64).repeat(24);
    (0..4).for_each(|_| job.train(&model, 200).unwrap());
    assert!(job.0.runtime.open(GPU).unwrap().lock().counters().spilled.peak > 2 * CARD);
}

#[test]
fn a_key_value_cache_may_grow_and_be_freed_again() {
    let job = Job::new(Spill::Auto);
    let model = job.tensors(16, 1024);
    for _ in 0..2 {
        // As `torch.cat` does, each token replaces each layer's cache with a larger one, up to twice the card.
        let mut cache = job.tensors(16, 2);
        for token in 1..=32 {
            for (&weight, cached) in model.iter().zip(&mut cache) {
                let larger = job.product([*cached, weight], false, 32 * token).unwrap();
                job.free([std::mem::replace(cached, larger)]);
            }
        }
        assert!(job.0.spilled() >= 3 * CARD);
        job.free(cache);
    }
    for _ in 0..4 {
        // A cache that adds a block for each token looks like a leak, so it must stay smaller than the card.
        let blocks: Vec<_> = (0..96).map(|_| job.infer(&model).map(|()| job.0.allocate(64)).unwrap()).collect();
        job.free(blocks);
    }
}

#[test]
fn a_training_loop_that_leaks_is_stopped_until_the_memory_is_freed() {
    // The smallest takes so many steps that the older ones are joined.
    for mib in [4, 100, 900] {
        let job = Job::new(Spill::Auto);
        let model = job.tensors(4, 64);
        job.assert_stops_a_leak(mib, || job.train(&model, 2));
    }
}

#[test]
fn an_inference_loop_that_leaks_is_stopped_whatever_ran_before() {
    for (layers, has_graph) in [(4, false), (48, false), (48, true)] {
        let job = Job::new(Spill::Auto);
        let earlier = job.tensors(16, 1024);
        (0..20).for_each(|_| job.train(&earlier, 2).unwrap());
        let model = job.tensors(layers, 512);
        job.assert_stops_a_leak(64, || job.forward(&model, has_graph, 2).map(|outputs| job.free(outputs)));
    }
}

#[test]
fn loading_ends_at_the_limit_on_ram_and_a_leak_ends_at_a_size_that_was_given() {
    for (spill, limit, trains) in [(Spill::Auto, RAM / 2, false), (Spill::UpTo(Size::Bytes(4 * CARD)), 4 * CARD, true)]
    {
        let job = Job::new(spill);
        let model = job.tensors(4, 64);
        let (_, message) = job.leak(512, || if trains { job.train(&model, 2) } else { Ok(()) });
        assert!(message.contains("the spill limit is") && !message.contains(LEAK), "{message}");
        assert!(job.0.spilled() > limit - GIB);
    }
}
