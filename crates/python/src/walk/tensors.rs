//! The references that torch keeps out of the collector's sight, and the roles that models give their tensors.

use std::ptr::null;

use elbowroom_holders::{Class, Kind, Node, Shape, Tensor};
use pyo3::{
    exceptions::PyRuntimeError,
    ffi,
    prelude::*,
    types::{PyList, PyTuple},
};

use super::{
    Walker,
    raw::{self, Object},
    types::{Special, TypeInfo},
};
use crate::{
    inspector::{self, Inspector, StorageFacts, TensorFacts},
    interned::intern,
    saved::Saved,
};

const SPARSE_PARTS: [&[&str]; 3] =
    [&["_indices", "_values"], &["crow_indices", "col_indices", "values"], &["ccol_indices", "row_indices", "values"]];

/// Torch's native accessors. While this lives, no subclass and no mode can intercept them.
pub struct Torch<'py> {
    inspector: &'static Inspector,
    native: Object<'py>,
    /// The descriptors of `TensorBase`.
    of_tensor: Object<'py>,
    tensor_pointer: Object<'py>,
    storage_pointer: Object<'py>,
    guards: Vec<Object<'py>>,
    /// Whether another thread's backward may be freeing tensors.
    pub tensors_may_vanish: bool,
}

impl Drop for Torch<'_> {
    fn drop(&mut self) {
        for guard in self.guards.iter().rev() {
            let none = || guard.py().None();
            let _ = guard.call_method1("__exit__", (none(), none(), none()));
        }
    }
}

impl<'py> Torch<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let inspector = inspector::get().ok_or_else(|| PyRuntimeError::new_err("no shim is loaded"))?;
        let native = py.import("torch._C")?.into_any();
        let of_tensor = native.getattr("TensorBase")?.getattr("__dict__")?;
        let mut torch = Self {
            inspector,
            tensor_pointer: of_tensor.get_item("_cdata")?,
            storage_pointer: native.getattr("StorageBase")?.getattr("_cdata")?,
            of_tensor,
            native,
            guards: Vec::new(),
            tensors_may_vanish: true,
        };
        for name in ["DisableTorchFunction", "_DisableTorchDispatch"] {
            let guard = torch.native.call_method0(name)?;
            guard.call_method0("__enter__")?;
            torch.guards.push(guard);
        }
        Ok(torch)
    }

    fn get(&self, tensor: &Object<'py>, name: &Bound<'py, pyo3::types::PyString>) -> Option<Object<'py>> {
        raw::read(&self.of_tensor.get_item(name).ok()?, tensor)
    }

    /// The address of its `TensorImpl`, unless that may vanish during the walk.
    pub fn pointer(&self, tensor: &Object<'py>) -> Option<u64> {
        let pointer = raw::read(&self.tensor_pointer, tensor)?.extract().ok();
        // SAFETY: the object is alive, and the GIL is held.
        let may_vanish = |pointer| self.tensors_may_vanish && unsafe { self.inspector.may_vanish(pointer) };
        pointer.filter(|&pointer| pointer != 0 && !may_vanish(pointer))
    }

    fn facts(&self, tensor: &Object<'py>) -> Option<(TensorFacts, Vec<i64>)> {
        let pointer = self.pointer(tensor)?;
        // SAFETY: the Python object keeps its tensor alive.
        Some(unsafe { self.inspector.tensor(pointer) })
    }

    /// Those of a tensor, of each part of a sparse one, or of a storage object.
    pub fn storages(&self, object: &Object<'py>) -> Vec<StorageFacts> {
        match self.facts(object) {
            Some((facts, _)) if facts.is_sparse => {
                let part = |name: &&str| {
                    Some(self.facts(&self.of_tensor.get_item(name).ok()?.call1((object,)).ok()?)?.0.storage)
                };
                SPARSE_PARTS.iter().find_map(|names| names.iter().map(part).collect()).unwrap_or_default()
            }
            Some((facts, _)) => vec![facts.storage],
            None => {
                let pointer = raw::read(&self.storage_pointer, object).and_then(|pointer| pointer.extract().ok());
                // SAFETY: the Python object keeps its storage alive.
                pointer
                    .filter(|&pointer| pointer != 0)
                    .map(|pointer| unsafe { self.inspector.storage(pointer) })
                    .into_iter()
                    .collect()
            }
        }
    }

    /// What a node has saved, as any pack hook left it, and the hook that unpacks it. `_saved_*` would run that.
    fn contents(&self, saved: &Object<'py>) -> Option<(Object<'py>, Option<Object<'py>>)> {
        let py = saved.py();
        saved.get_type().name().ok().filter(|name| name == "SavedTensor")?;
        // SAFETY: it is pybind11's wrapper of a `SavedVariable`, whose address follows the object's header, and the
        // caller holds its owner.
        let Some(facts) = (unsafe { self.inspector.saved(|| *saved.as_ptr().add(1).cast()) }) else {
            let data = saved.getattr(intern!(py, "data")).ok().filter(|data| !data.is_none())?;
            return Some((data, saved.getattr(intern!(py, "unpack_hook")).ok()));
        };
        // SAFETY: each is null or kept alive by the node. A capsule with no destructor only carries its pointer.
        unsafe {
            if facts.tensor == 0 {
                let object = |address: usize| Bound::from_borrowed_ptr_or_opt(py, address as *mut _);
                return Some((object(facts.packed)?, object(facts.unpack_hook)));
            }
            let capsule = Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(facts.tensor as *mut _, null(), None));
            Some((self.native.call_method1(intern!(py, "_wrap_tensor_impl"), (capsule.ok()?,)).ok()?, None))
        }
    }

    /// The names and values of a TorchScript module's parameters, buffers and submodules.
    pub fn script_members(&self, module: &Object<'py>) -> Vec<(String, Object<'py>)> {
        let members = |table| self.native.call_method1(table, (module,))?.call_method0("items")?.extract::<Vec<_>>();
        ["ParameterDict", "BufferDict", "ModuleDict"]
            .into_iter()
            .flat_map(|table| members(table).unwrap_or_default())
            .collect()
    }
}

/// An array's base, and the items of an array of objects.
pub fn array_referents<'py>(array: &Object<'py>) -> Option<(Option<Object<'py>>, Vec<Object<'py>>)> {
    let class = array.py().import("numpy").ok()?.getattr("ndarray").ok()?;
    let get = |name: &str| raw::read(&class.getattr(name).ok()?, array);
    let has_objects = get("dtype")?.getattr("kind").ok()?.eq("O").ok()?;
    let items = if has_objects { get("flat")?.try_iter().ok()?.flatten().collect() } else { Vec::new() };
    Some((get("base"), items))
}

impl<'py> Walker<'py> {
    /// Returns whether the object is of a type that has any.
    pub(super) fn add_native_edges(
        &mut self,
        node: Node,
        object: &Object<'py>,
        info: &TypeInfo<'py>,
        edges: &mut Vec<Node>,
    ) -> bool {
        let referents = match (info.class, info.special) {
            (Class::Tensor, _) => self.tensor_referents(node, object, info, edges),
            (Class::Storage, _) => {
                edges.extend(self.torch.storages(object).into_iter().filter_map(|storage| self.block_under(storage)));
                Vec::new()
            }
            (Class::Operation, _) => self.operation_referents(node, object, info),
            (_, Some(Special::Saved)) => {
                object.cast::<Saved>().iter().map(|saved| saved.get().tensor(self.py)).collect()
            }
            // Elsewhere a `SavedTensor` may outlive the node that it points into. These own what they saved.
            (_, Some(Special::Checkpoint)) if self.may_read_saved => {
                let inputs = raw::attribute(object, "saved_args").and_then(|list| list.cast_into::<PyList>().ok());
                let contents = inputs.iter().flatten().filter_map(|input| self.torch.contents(&input));
                contents.flat_map(|(data, unpack_hook)| [Some(data), unpack_hook]).flatten().collect()
            }
            (_, Some(Special::Array)) => {
                array_referents(object).map_or(Vec::new(), |(base, items)| base.into_iter().chain(items).collect())
            }
            (_, Some(Special::ScriptModule)) => {
                let members: Vec<_> = self.torch.script_members(object).into_iter().map(|member| member.1).collect();
                members.iter().for_each(|member| self.adopt(node, member, Kind::Parameters));
                self.scan.classes[node as usize] = Class::Members;
                members
            }
            _ => return false,
        };
        edges.extend(referents.iter().filter_map(|referent| self.node(referent)));
        true
    }

    fn tensor_referents(
        &mut self,
        node: Node,
        tensor: &Object<'py>,
        info: &TypeInfo<'py>,
        edges: &mut Vec<Node>,
    ) -> Vec<Object<'py>> {
        let Some((facts, shape)) = self.torch.facts(tensor) else { return Vec::new() };
        let (py, torch) = (self.py, &self.torch);
        let base = torch.get(tensor, intern!(py, "_base"));
        // Asking a view for its node after a change in place would make a new one, and so reorder the backward pass.
        let may_be_stale =
            || torch.get(tensor, intern!(py, "_version")).is_none_or(|version| version.ne(0).unwrap_or(true));
        let has_node = facts.requires_grad && !(base.is_some() && may_be_stale());
        let operation = has_node.then(|| torch.get(tensor, intern!(py, "grad_fn"))).flatten();
        let gradient =
            (facts.has_grad && self.may_read_gradients).then(|| torch.get(tensor, intern!(py, "_grad"))).flatten();
        let storages = if facts.is_sparse { torch.storages(tensor) } else { vec![facts.storage] };

        let elements = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
        let bytes = elements.saturating_mul(facts.item_bytes);
        let kind = match (&operation, &base) {
            _ if info.is_parameter => Kind::Parameters,
            (Some(_), _) => Kind::Activations,
            (None, None) if facts.requires_grad && facts.has_grad => Kind::Parameters,
            _ => Kind::Other,
        };
        let kind = self.scan.tensors.get(&node).map_or(kind, |known| known.kind.max(kind));
        self.scan.tensors.insert(node, Tensor { shape: Shape(shape), bytes, kind });
        // Torch 2.9 hides the slots of a tensor that only native code holds.
        let is_wrapper = storages.iter().all(|storage| storage.address == 0);
        let wrapped = if is_wrapper { self.wrapped(node, tensor) } else { Vec::new() };
        edges.extend(storages.into_iter().filter_map(|storage| self.block_under(storage)));
        if let Some(gradient) = &gradient {
            self.adopt(node, gradient, Kind::Gradients);
            self.gradients.extend(self.known(gradient.as_ptr()).map(|gradient| (node, gradient)));
        }
        self.shared.extend(facts.is_shared.then_some(node));
        self.cast_sources.extend(facts.may_be_cast.then_some(node));
        [base, operation, gradient].into_iter().flatten().chain(wrapped).collect()
    }

    fn operation_referents(&mut self, node: Node, operation: &Object<'py>, info: &TypeInfo<'py>) -> Vec<Object<'py>> {
        let mut referents = Vec::new();
        self.scan.additions.extend((info.name == "AddBackward0").then_some(node));
        for (name, field) in &info.fields {
            let is_saved = name.starts_with("_raw_saved_");
            let Some(value) = (self.may_read_saved || !is_saved).then(|| raw::read(field, operation)).flatten() else {
                continue;
            };
            let values = value.cast::<PyTuple>().map_or_else(|_| vec![value.clone()], |tuple| tuple.iter().collect());
            match name.as_str() {
                "next_functions" => referents.extend(values.iter().filter_map(|edge| edge.get_item(0).ok())),
                "variable" => referents.push(value),
                _ => {
                    for saved in values {
                        let Some((data, unpack_hook)) = self.torch.contents(&saved) else { continue };
                        if !name.starts_with("_raw_saved_result") {
                            self.note_saved_input(node, operation, &data);
                        }
                        referents.extend([Some(data), unpack_hook].into_iter().flatten());
                    }
                }
            }
        }
        referents
    }

    fn note_saved_input(&mut self, node: Node, operation: &Object<'py>, data: &Object<'py>) {
        let tensor = data.cast::<Saved>().map_or_else(|_| data.clone(), |saved| saved.get().tensor(self.py));
        if self.torch.facts(&tensor).is_some_and(|facts| !facts.0.requires_grad) {
            let sequence = operation.call_method0(intern!(self.py, "_sequence_nr")).and_then(|number| number.extract());
            let found = sequence.ok().zip(self.node(&tensor));
            self.scan.saved_inputs.extend(found.map(|(sequence, tensor)| (sequence, node, tensor)));
        }
    }

    /// Has `member` be named through `home`. If it is a tensor, it and its block take the role `kind`.
    fn adopt(&mut self, home: Node, member: &Object<'py>, kind: Kind) {
        let Some(node) = self.node(member) else { return };
        let is_new = !self.scan.homes.contains_key(&node);
        self.scan.homes.entry(node).or_insert(home);
        if self.scan.class(node) == Class::Tensor {
            let tensor = self.scan.tensors.entry(node).or_default();
            tensor.kind = tensor.kind.max(kind);
            let storages = self.torch.storages(member);
            if is_new && storages.iter().all(|storage| storage.address == 0) {
                self.wrapped(node, member).iter().for_each(|inner| self.adopt(node, inner, kind));
            }
            for storage in storages {
                let block = self.block_under(storage);
                self.scan.homes.extend(block.map(|block| (block, node)));
            }
        }
    }

    /// A subclass such as DTensor has no memory but that of the tensors in its slots and attributes.
    fn wrapped(&mut self, node: Node, wrapper: &Object<'py>) -> Vec<Object<'py>> {
        let Some(info) = self.info(node) else { return Vec::new() };
        let slots = info.fields.iter().filter_map(|(_, field)| raw::read(field, wrapper));
        let attributes = raw::existing_attributes(wrapper).and_then(|_| raw::attributes(wrapper));
        let values = attributes.iter().flat_map(|dict| raw::entries(dict)).map(|entry| entry.1);
        slots
            .chain(values)
            .filter(|value| self.types.of(value).is_some_and(|info| info.class == Class::Tensor))
            .collect()
    }

    pub(super) fn note_model(&mut self, model: &Object<'py>) {
        for table in ["_parameters", "_buffers", "_modules"].into_iter().filter_map(|name| raw::attribute(model, name))
        {
            let Some(home) = self.node(&table).filter(|&home| self.scan.class(home) == Class::Plain) else { continue };
            self.scan.classes[home as usize] = Class::Members;
            self.members.insert(home);
            raw::entries(&table).iter().for_each(|(_, member)| self.adopt(home, member, Kind::Parameters));
        }
    }

    pub(super) fn note_optimizer(&mut self, node: Node, optimizer: &Object<'py>) {
        let [state, groups, lists] =
            ["state", "param_groups", "param_lists"].map(|name| raw::attribute(optimizer, name));
        for table in [&state, &groups, &lists].into_iter().flatten() {
            self.node(table).into_iter().for_each(|table| self.scan.classes[table as usize] = Class::Table);
        }
        for (_, entry) in state.iter().flat_map(raw::entries) {
            let Some(home) = self.node(&entry) else { continue };
            for (_, value) in raw::entries(&entry) {
                // L-BFGS keeps lists of tensors.
                match value.cast::<PyList>().ok().zip(self.node(&value)) {
                    Some((list, home)) => list.iter().for_each(|item| self.adopt(home, &item, Kind::OptimizerState)),
                    None => self.adopt(home, &value, Kind::OptimizerState),
                }
            }
        }
        let groups = groups.iter().flat_map(|groups| groups.cast::<PyList>()).flatten();
        let lists = groups
            .flat_map(|group| raw::entries(&group))
            .filter(|(key, _)| raw::text(key).as_deref() == Some("params"));
        let listed = lists.flat_map(|(_, list)| list.cast_into::<PyList>()).flatten();
        // fastai has no groups, but every parameter is a key of its state.
        let parameters: Vec<_> = listed.chain(state.iter().flat_map(raw::entries).map(|entry| entry.0)).collect();
        let parameters = parameters.iter().filter_map(|parameter| self.node(parameter)).collect();
        self.scan.optimizers.push((node, parameters));
    }
}
