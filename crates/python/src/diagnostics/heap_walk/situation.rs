//! What the running frames, the step's model and its optimizer say about why memory is short.

use elbowroom_capi::runtime;
use elbowroom_holders::{
    Activity, BestPaths, Class, Framework, Intent, ModelFacts, Node, OptimizerFacts, Situation, find_logits, has_graph,
};
use pyo3::{prelude::*, types::PyList};
use rustc_hash::FxHashSet;

use super::{
    Walker,
    roots::{Frame, Requester},
    types::Special,
};
use crate::cpython::objects::{self, Object};

/// The names by which code asks for gradients.
const GRADIENT_CALLS: [&str; 4] = ["backward", "grad", "manual_backward", "zero_grad"];
const CHECKPOINTING_METHODS: [&str; 3] =
    ["activation_checkpointing_enable", "gradient_checkpointing_enable", "set_grad_checkpointing"];
const FUSED_OPTIMIZERS: [&str; 4] = ["Adam", "AdamW", "SGD", "Adagrad"];
/// A smaller tensor says nothing about the precision of the work.
const LEAST_TELLING: u64 = 16 << 10;

/// The requester's frames, outermost first, each with its `self`.
pub(super) type Running = Vec<(Frame, Option<Node>)>;

impl<'py> Walker<'py> {
    /// The outermost model whose method the requester is running.
    pub fn running_model(&mut self) -> Option<Node> {
        let is_its_work = |frame: &Frame| {
            ["_wrapped_call_impl", "forward", "__init__", "_apply", "generate"].contains(&&*frame.function)
        };
        let owners = Vec::from_iter(self.running.iter().filter(|(frame, _)| is_its_work(frame)).filter_map(|it| it.1));
        // A loss is a module too.
        owners.into_iter().find(|&node| self.is_a(node, Class::Model) && self.has_layers(node))
    }

    /// `model` is the one that the step is about.
    pub fn situation(&mut self, best: &BestPaths, model: Option<Node>, requester: Requester) -> Situation {
        let running = std::mem::take(&mut self.running);
        let frames = || running.iter().map(|it| &it.0);
        let is_running = |module: &str, functions: &[&str]| {
            frames().any(|frame| frame.module.starts_with(module) && functions.contains(&frame.function.as_str()))
        };
        let framework = frames().find_map(|frame| match frame.module.split('.').collect::<Vec<_>>()[..] {
            ["transformers", "trainer"] => Some(Framework::Transformers),
            ["lightning" | "pytorch_lightning", .., "trainer"] => Some(Framework::Lightning),
            ["fastai", "learner"] => Some(Framework::Fastai),
            _ => None,
        });
        let evaluation =
            ["evaluation_loop", "prediction_loop", "_evaluation_step", "_predict_step", "_do_epoch_validate"];
        let is_evaluating = framework.is_some() && is_running("", &evaluation);
        let modules = Vec::from_iter(running.iter().filter_map(|it| it.1).filter(|&it| self.is_a(it, Class::Model)));
        let layers = model.map_or(Vec::new(), |model| self.layers(model));
        let parameters = self.parameters(&layers);
        let model = model.map(|model| self.model_facts(model, &layers, &parameters, &modules));
        let mut optimizer = self.optimizer_facts(&parameters, model.as_ref());
        optimizer
            .iter_mut()
            .for_each(|it| it.is_foreach = frames().any(|frame| frame.function.starts_with("_multi_tensor")));

        let is_in_model = |at: usize| running[..=at].iter().any(|it| it.1.is_some_and(|it| modules.contains(&it)));
        let caller =
            (0..running.len()).rfind(|&at| running[at].0.is_users && !is_in_model(at)).map(|at| &running[at].0);
        let has_run_backward = runtime().has_run_backward();
        let is_in_eval_mode = model.as_ref().is_some_and(|model| model.is_in_eval_mode);
        let asks = |frame: &Frame| frame.names.iter().any(|name| GRADIENT_CALLS.contains(&name.as_str()));
        // Before any backward pass, a model that is only just loaded may be in eval mode for training too.
        let is_set_to_train = !has_run_backward && (optimizer.is_some() || frames().any(asks));
        let intent = match () {
            _ if is_evaluating => Intent::Inference,
            _ if framework.is_some() || caller.is_some_and(asks) || is_set_to_train => Intent::Training,
            _ if is_in_eval_mode => Intent::Inference,
            _ if optimizer.is_some() => Intent::Training,
            _ => Intent::Unknown,
        };
        let tensors = || best.tensors().filter(|tensor| tensor.bytes >= LEAST_TELLING);
        let vocabulary = model.as_ref().and_then(|model| model.vocabulary).map(|size| size as i64);
        let head = matrices(&parameters).rfind(|&[outputs, _]| Some(outputs) == vocabulary);
        let activity = self.activity(&running);
        // The first layer has saved nothing yet.
        let will_record = requester.is_grad_enabled && model.as_ref().is_some_and(|model| model.trainable_bytes > 0);
        Situation {
            activity,
            is_generating: is_running("transformers.generation", &["generate"]),
            gathers_on_the_device: is_evaluating && self.gathers_on_the_device(&running),
            logits: head.and_then(|head| find_logits(best, head, LEAST_TELLING)),
            function: caller.map(|frame| frame.function.clone()).filter(|name| !name.starts_with('<')),
            is_on_another_thread: is_running("threading", &["_bootstrap_inner"]),
            is_checkpointing: frames().any(|frame| frame.module == "torch.utils.checkpoint")
                || self.is_checkpointing(&layers),
            has_half_precision: tensors().any(|tensor| tensor.bytes == 2 * tensor.shape.elements()),
            has_graph: has_graph(best) || (will_record && activity == Activity::Forward),
            framework,
            is_evaluating,
            intent,
            has_run_backward,
            model,
            optimizer,
        }
    }

    /// The innermost frame that tells decides, since an optimizer may run a closure, and a constructor may load weights.
    fn activity(&mut self, running: &Running) -> Activity {
        let mut tell = |(frame, owner): &(Frame, Option<Node>)| {
            let mut is_of = |class| owner.is_some_and(|owner| self.is_a(owner, class));
            match (frame.module.as_str(), frame.function.as_str()) {
                (_, "_engine_run_backward") => Some(Activity::Backward),
                ("torch.serialization", "load") | ("safetensors.torch", "load_file" | "load") => {
                    Some(Activity::Loading)
                }
                (_, "from_pretrained") | ("copy", "deepcopy") => Some(Activity::Building),
                (_, "__init__" | "_apply") if is_of(Class::Model) => Some(Activity::Building),
                (_, "_wrapped_call_impl" | "forward") if is_of(Class::Model) => Some(Activity::Forward),
                (_, "step") if is_of(Class::Optimizer) => Some(Activity::Optimizing),
                _ if frame.is_users && frame.names.iter().any(|name| name == "backward") => Some(Activity::Other),
                _ => None,
            }
        };
        let told = Vec::from_iter(running.iter().filter_map(&mut tell));
        // Checkpointing runs forward passes inside the backward one.
        if told.contains(&Activity::Backward) { Activity::Backward } else { told.last().copied().unwrap_or_default() }
    }

    fn gathers_on_the_device(&self, running: &Running) -> bool {
        let mut trainers = running.iter().filter(|it| it.0.module == "transformers.trainer").filter_map(|it| it.1);
        let arguments = trainers.find_map(|trainer| objects::attribute(&self.objects[trainer as usize], "args"));
        arguments.and_then(|it| objects::attribute(&it, "eval_accumulation_steps")).is_none_or(|steps| steps.is_none())
    }

    fn is_a(&mut self, node: Node, class: Class) -> bool {
        self.info(node).is_some_and(|info| info.class == class)
    }

    fn has_layers(&self, model: Node) -> bool {
        let model = &self.objects[model as usize];
        ["_modules", "_parameters"].into_iter().any(|table| !members(model, table).is_empty())
    }

    /// The model and every module in it, in the order of their definition.
    fn layers(&self, model: Node) -> Vec<Object<'py>> {
        let (mut found, mut seen, mut stack) =
            (Vec::new(), FxHashSet::default(), vec![self.objects[model as usize].clone()]);
        while let Some(module) = stack.pop() {
            if seen.insert(module.as_ptr()) {
                stack.extend(members(&module, "_modules").into_iter().rev());
                found.push(module);
            }
        }
        found
    }

    /// With their shapes, in the same order. A tied one comes each time.
    fn parameters(&self, layers: &[Object<'py>]) -> Vec<(Object<'py>, Vec<i64>)> {
        let all = layers.iter().flat_map(|layer| members(layer, "_parameters"));
        all.filter_map(|parameter| Some((self.torch.facts(&parameter)?.1, parameter)))
            .map(|(shape, it)| (it, shape))
            .collect()
    }

    /// `running` are the modules whose methods are running, outermost first.
    fn model_facts(
        &mut self,
        model: Node,
        layers: &[Object<'py>],
        parameters: &[(Object<'py>, Vec<i64>)],
        running: &[Node],
    ) -> ModelFacts {
        let (object, mut seen) = (self.objects[model as usize].clone(), FxHashSet::default());
        let (mut facts, mut full_precision) = (ModelFacts::default(), 0);
        for (parameter, shape) in parameters.iter().filter(|it| seen.insert(it.0.as_ptr())) {
            let Some((tensor, _)) = self.torch.facts(parameter) else { continue };
            let bytes = shape.iter().product::<i64>() as u64 * tensor.item_bytes;
            facts.weight_bytes += bytes;
            facts.trainable_bytes += bytes * u64::from(tensor.requires_grad);
            facts.bytes_without_gradient += bytes * u64::from(tensor.requires_grad && !tensor.has_grad);
            full_precision += bytes * u64::from(tensor.item_bytes >= 4);
        }
        let matrices = || matrices(parameters);
        let head = matrices().max_by_key(|&[outputs, _]| outputs).filter(|&[outputs, inputs]| outputs >= 2 * inputs);
        let is_last =
            |head: &[i64; 2]| matrices().all(|it| it[1] != head[0]) && matrices().rev().take(8).any(|it| it == *head);
        let leaves = Vec::from_iter(layers.iter().filter(|layer| members(layer, "_modules").is_empty()));
        let place_of = |&module: &Node| {
            let inner = self.layers(module);
            let own = Vec::from_iter((0..leaves.len()).filter(|&at| inner.iter().any(|it| it.is(leaves[at]))).take(1));
            let size = inner.iter().filter(|layer| members(layer, "_modules").is_empty()).count();
            // Which of its layers a module has called is not known. The model itself is most often at its loss.
            Some(if module == model { 1.0 } else { (*own.first()? as f64 + size as f64 / 2.0) / leaves.len() as f64 })
        };
        let lineage = self.types.lineage(&object.get_type());
        let has_method = |name: &&str| lineage.iter().any(|class| self.types.has_member(class, name));
        ModelFacts {
            class: self.types.name(&object.get_type()),
            is_in_eval_mode: objects::attribute(&object, "training")
                .is_some_and(|mode| mode.is(pyo3::types::PyBool::new(self.py, false))),
            has_full_precision_weights: 2 * full_precision > facts.weight_bytes,
            progress: running.iter().rev().find_map(place_of),
            vocabulary: head.filter(is_last).map(|head| head[0] as u64),
            checkpointing_method: CHECKPOINTING_METHODS.into_iter().find(has_method),
            ..facts
        }
    }

    fn is_checkpointing(&mut self, layers: &[Object<'py>]) -> bool {
        let is_set = |layer: &Object<'py>| {
            let flags = ["gradient_checkpointing", "grad_checkpointing"].map(|name| objects::attribute(layer, name));
            flags.iter().flatten().any(|flag| flag.is(pyo3::types::PyBool::new(layer.py(), true)))
        };
        let is_a_checkpoint = |info: &super::TypeInfo| {
            info.special == Some(Special::Checkpoint) || info.name == "CheckpointFunctionBackward"
        };
        layers.iter().any(is_set) || self.types.any(is_a_checkpoint)
    }

    /// Those of the optimizer that trains these parameters.
    fn optimizer_facts(
        &mut self,
        parameters: &[(Object<'py>, Vec<i64>)],
        model: Option<&ModelFacts>,
    ) -> Option<OptimizerFacts> {
        let own = FxHashSet::from_iter(parameters.iter().filter_map(|it| self.known(it.0.as_ptr())));
        let mut trainers = self.optimizers.iter().filter(|(_, trained)| trained.iter().any(|it| own.contains(it)));
        let optimizer = self.objects[trainers.next()?.0 as usize].clone();
        let entries = objects::attribute(&optimizer, "state").into_iter().flat_map(|state| objects::entries(&state));
        let values = entries.flat_map(|(_, entry)| objects::entries(&entry)).map(|(_, value)| value);
        let values = values
            .flat_map(|value| value.cast::<PyList>().map_or_else(|_| vec![value.clone()], |it| it.iter().collect()));
        let state_bytes =
            values.filter_map(|value| self.torch.facts(&value)).map(|(facts, _)| facts.storage.bytes).sum();
        let class = self.types.name(&optimizer.get_type());
        let defaults = objects::attribute(&optimizer, "defaults").into_iter().flat_map(|it| objects::entries(&it));
        let mut momenta = defaults.filter(|(key, _)| objects::text(key).as_deref() == Some("momentum"));
        let has_momentum = momenta.any(|(_, value)| {
            value.is_exact_instance_of::<pyo3::types::PyFloat>() && value.extract::<f64>().is_ok_and(|it| it > 0.0)
        });
        // In quarters of the trained weights.
        let quarters = match class.as_str() {
            "SGD" => 4 * u64::from(has_momentum),
            "Adafactor" => 0,
            name if name.contains("8bit") => 2,
            name if name.contains("Adam") || ["Lamb", "Adadelta", "Rprop", "Optimizer"].contains(&name) => 8,
            _ => 4,
        };
        let full_state_bytes = (model.map_or(0, |model| model.trainable_bytes) * quarters / 4).max(state_bytes);
        Some(OptimizerFacts {
            can_fuse: FUSED_OPTIMIZERS.contains(&class.as_str()),
            class,
            state_bytes,
            full_state_bytes,
            is_foreach: false,
        })
    }
}

/// The shapes of those that have two dimensions.
fn matrices(parameters: &[(Object<'_>, Vec<i64>)]) -> impl DoubleEndedIterator<Item = [i64; 2]> {
    parameters.iter().filter_map(|it| it.1[..].try_into().ok())
}

/// The values in one of a module's tables.
fn members<'py>(module: &Object<'py>, table: &str) -> Vec<Object<'py>> {
    let entries = objects::attribute(module, table).into_iter().flat_map(|table| objects::entries(&table));
    entries.map(|entry| entry.1).filter(|member| !member.is_none()).collect()
}
