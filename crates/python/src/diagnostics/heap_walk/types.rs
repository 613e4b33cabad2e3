//! What the walk needs to know about each type.

use std::rc::Rc;

use elbowroom_holders::Class;
use pyo3::{
    ffi,
    prelude::*,
    types::{PyDict, PyType},
};
use rustc_hash::FxHashMap;

use crate::cpython::objects::{self, Object, Traversal};

/// Native properties that only return a reference. Any other might compute something.
const PLAIN_PROPERTIES: [&str; 10] = [
    "__traceback__",
    "__context__",
    "__cause__",
    "args",
    "__defaults__",
    "__kwdefaults__",
    "__self__",
    "__bases__",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
];

/// An object whose references the collector does not see.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Array,
    /// What gradient checkpointing keeps to run a region again.
    Checkpoint,
    /// A tensor under elbowroom's own saved-tensor hooks.
    ScriptModule,
}

pub struct TypeInfo<'py> {
    _alive: Bound<'py, PyType>,
    pub name: String,
    pub class: Class,
    pub traversal: Option<Traversal>,
    pub special: Option<Special>,
    pub is_parameter: bool,
    /// The descriptors of its slots and native fields; for an operation, of what it saves.
    pub fields: Vec<(String, Object<'py>)>,
}

pub struct Types<'py> {
    known: FxHashMap<*mut ffi::PyTypeObject, usize>,
    infos: Vec<Option<Rc<TypeInfo<'py>>>>,
    bases: Vec<(Object<'py>, Class)>,
    specials: Vec<(Object<'py>, Special)>,
    parameter: Object<'py>,
    member: Object<'py>,
    property: Object<'py>,
    /// The descriptors of `type` itself.
    of_type: Object<'py>,
    pub deque: Object<'py>,
}

impl<'py> Types<'py> {
    pub fn new(py: Python<'py>, modules: &Bound<'py, PyDict>) -> PyResult<Self> {
        let find = |module: &str, name: &str| objects::attribute(&modules.get_item(module).ok()??, name);
        let bases = [
            ("torch._C", "TensorBase", Class::Tensor),
            ("torch._C", "StorageBase", Class::Storage),
            ("torch.nn", "Module", Class::Model),
            ("torch.optim", "Optimizer", Class::Optimizer),
            ("fastai.optimizer", "_BaseOptimizer", Class::Optimizer),
            ("builtins", "type", Class::Type),
            ("builtins", "BaseException", Class::Error),
            ("types", "TracebackType", Class::Error),
            ("types", "FrameType", Class::Frame),
            ("types", "FunctionType", Class::Function),
            ("types", "ModuleType", Class::Function),
            ("types", "GeneratorType", Class::Generator),
            ("types", "CoroutineType", Class::Generator),
            ("types", "AsyncGeneratorType", Class::Generator),
            ("functools", "_lru_cache_wrapper", Class::Cache),
        ];
        let specials = [
            (find("numpy", "ndarray"), Special::Array),
            (find("torch.utils.checkpoint", "_CheckpointFrame"), Special::Checkpoint),
            (find("torch._C", "ScriptModule"), Special::ScriptModule),
        ];
        Ok(Self {
            known: FxHashMap::default(),
            infos: Vec::new(),
            bases: bases.into_iter().filter_map(|(module, name, class)| Some((find(module, name)?, class))).collect(),
            specials: specials.into_iter().filter_map(|(class, special)| Some((class?, special))).collect(),
            parameter: py.import("torch.nn")?.getattr("Parameter")?,
            member: py.import("types")?.getattr("MemberDescriptorType")?,
            property: py.import("types")?.getattr("GetSetDescriptorType")?,
            deque: py.import("collections")?.getattr("deque")?,
            of_type: py.get_type::<PyType>().getattr("__dict__")?,
        })
    }

    /// `None` for a type whose objects refer to nothing.
    #[inline]
    pub fn of(&mut self, object: &Object<'py>) -> Option<&Rc<TypeInfo<'py>>> {
        let at = self.known.get(&object.get_type_ptr()).copied().unwrap_or_else(|| {
            self.infos.push(self.learn(object.get_type()).map(Rc::new));
            self.known.insert(object.get_type_ptr(), self.infos.len() - 1);
            self.infos.len() - 1
        });
        self.infos[at].as_ref()
    }

    pub fn name(&self, class: &Object<'py>) -> String {
        self.read("__name__", class).as_ref().and_then(objects::text).unwrap_or_default()
    }

    /// A class's own attributes.
    pub fn members(&self, class: &Object<'py>) -> Vec<(String, Object<'py>)> {
        let items =
            self.read("__dict__", class).and_then(|members| members.call_method0("items").ok()?.try_iter().ok());
        items.into_iter().flatten().filter_map(|item| item.ok()?.extract().ok()).collect()
    }

    fn read(&self, name: &str, class: &Object<'py>) -> Option<Object<'py>> {
        objects::read(&self.of_type.get_item(name).ok()?, class)
    }

    #[cold]
    fn learn(&self, class: Bound<'py, PyType>) -> Option<TypeInfo<'py>> {
        let special =
            self.specials.iter().find(|(base, _)| objects::is_subclass(&class, base)).map(|special| special.1);
        let traversal = Traversal::of(&class);
        if traversal.is_none() && special.is_none() {
            return None;
        }
        let lineage: Vec<Object<'py>> =
            self.read("__mro__", &class).and_then(|mro| mro.extract().ok()).unwrap_or_default();
        let is_property = |descriptor: &Object<'py>| descriptor.get_type().is(&self.property);
        let mut fields: Vec<_> = lineage.iter().flat_map(|class| self.members(class)).collect();
        let is_operation = fields.iter().any(|(name, field)| name == "next_functions" && is_property(field));
        fields.retain(|(name, field)| match is_operation {
            true => {
                is_property(field)
                    && (name.starts_with("_raw_saved_") || name == "next_functions" || name == "variable")
            }
            false => {
                field.get_type().is(&self.member) || (is_property(field) && PLAIN_PROPERTIES.contains(&name.as_str()))
            }
        });
        // SAFETY: the type is alive.
        let is_native = unsafe { ffi::PyType_GetFlags(class.as_type_ptr()) } & ffi::Py_TPFLAGS_HEAPTYPE == 0
            || self
                .read("__module__", &class)
                .as_ref()
                .and_then(objects::text)
                .is_some_and(|name| name.ends_with("collections"));
        let other = if is_native { Class::Plain } else { Class::Instance };
        let base = self.bases.iter().find(|(base, _)| objects::is_subclass(&class, base)).map_or(other, |base| base.1);
        Some(TypeInfo {
            name: self.name(&class),
            class: if is_operation { Class::Operation } else { base },
            traversal,
            special,
            is_parameter: objects::is_subclass(&class, &self.parameter),
            fields,
            _alive: class,
        })
    }
}
