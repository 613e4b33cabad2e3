//! The C++ sources, which are built into this library so that it can compile them anywhere.

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../cpp/", $name)))),*] };
}

/// Each file's name and text.
pub const SOURCES: &[(&str, &str)] = sources![
    "abi.h",
    "cpu.cpp",
    "cuda.cpp",
    "entry_points.h",
    "errors.h",
    "forwarding.h",
    "mappings.h",
    "observers.h",
    "pool_source.h",
    "seam/live_storages.h",
    "seam/nodes.h",
    "seam/operator_kinds.h",
    "seam/operators.h",
    "seam/outline.h",
    "seam/products.h",
    "seam/recipes.h",
    "seam/recipe_writer.h",
    "seam/replayable.h",
    "seam/seals.h",
    "seam/seam.cpp",
    "statistics.h",
    "stock_allocator.h",
    "tensors.h"
];
