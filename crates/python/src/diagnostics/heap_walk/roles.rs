//! The roles that models and optimizers give their tensors.

use elbowroom_holders::{Class, Kind, Node};
use pyo3::{prelude::*, types::PyList};

use super::Walker;
use crate::cpython::objects::{self, Object};

impl<'py> Walker<'py> {
    /// Has `member` be named through `home`. If it is a tensor, it and its block take the role `kind`.
    pub(super) fn adopt(&mut self, home: Node, member: &Object<'py>, kind: Kind) {
        let Some(node) = self.node(member) else { return };
        let is_new = !self.scan.owners.contains_key(&node);
        self.scan.owners.entry(node).or_insert(home);
        if self.scan.class(node) == Class::Tensor {
            let tensor = self.scan.tensors.entry(node).or_default();
            tensor.kind = tensor.kind.max(kind);
            let storages = self.torch.storages(member);
            if is_new && storages.iter().all(|storage| storage.address == 0) {
                self.wrapped(node, member).iter().for_each(|inner| self.adopt(node, inner, kind));
            }
            for storage in storages {
                let block = self.block_under(storage);
                self.scan.owners.extend(block.map(|block| (block, node)));
            }
        }
    }

    /// A subclass such as DTensor has no memory but that of the tensors in its slots and attributes.
    pub(super) fn wrapped(&mut self, node: Node, wrapper: &Object<'py>) -> Vec<Object<'py>> {
        let Some(info) = self.info(node) else { return Vec::new() };
        let slots = info.fields.iter().filter_map(|(_, field)| objects::read(field, wrapper));
        let attributes = objects::existing_attributes(wrapper).and_then(|_| objects::attributes(wrapper));
        let values = attributes.iter().flat_map(|dict| objects::entries(dict)).map(|entry| entry.1);
        slots
            .chain(values)
            .filter(|value| self.types.of(value).is_some_and(|info| info.class == Class::Tensor))
            .collect()
    }

    pub(super) fn note_model(&mut self, model: &Object<'py>) {
        for table in
            ["_parameters", "_buffers", "_modules"].into_iter().filter_map(|name| objects::attribute(model, name))
        {
            let Some(home) = self.node(&table).filter(|&home| self.scan.class(home) == Class::Plain) else { continue };
            self.scan.classes[home as usize] = Class::Members;
            self.members.insert(home);
            objects::entries(&table).iter().for_each(|(_, member)| self.adopt(home, member, Kind::Parameters));
        }
    }

    pub(super) fn note_optimizer(&mut self, node: Node, optimizer: &Object<'py>) {
        let [state, groups, lists] =
            ["state", "param_groups", "param_lists"].map(|name| objects::attribute(optimizer, name));
        for table in [&state, &groups, &lists].into_iter().flatten() {
            self.node(table).into_iter().for_each(|table| self.scan.classes[table as usize] = Class::Table);
        }
        for (_, entry) in state.iter().flat_map(objects::entries) {
            let Some(home) = self.node(&entry) else { continue };
            for (_, value) in objects::entries(&entry) {
                // L-BFGS keeps lists of tensors.
                match value.cast::<PyList>().ok().zip(self.node(&value)) {
                    Some((list, home)) => list.iter().for_each(|item| self.adopt(home, &item, Kind::OptimizerState)),
                    None => self.adopt(home, &value, Kind::OptimizerState),
                }
            }
        }
        let groups = groups.iter().flat_map(|groups| groups.cast::<PyList>()).flatten();
        let lists = groups
            .flat_map(|group| objects::entries(&group))
            .filter(|(key, _)| objects::text(key).as_deref() == Some("params"));
        let listed = lists.flat_map(|(_, list)| list.cast_into::<PyList>()).flatten();
        // fastai has no groups, but every parameter is a key of its state.
        let parameters: Vec<_> = listed.chain(state.iter().flat_map(objects::entries).map(|entry| entry.0)).collect();
        let parameters = parameters.iter().filter_map(|parameter| self.node(parameter)).collect();
        self.scan.optimizers.push((node, parameters));
    }
}
