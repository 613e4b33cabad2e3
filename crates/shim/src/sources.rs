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
    "nodes.h",
    "observers.h",
    "operator_kinds.h",
    "operators.h",
    "products.h",
    "pool_source.h",
    "seals.h",
    "seam.cpp",
    "statistics.h",
    "stock_allocator.h",
    "tensors.h"
];
