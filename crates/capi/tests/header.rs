//! Generates `crates/shim/cpp/abi.h`, and checks that a shim built for another interface is refused.
//!
//! After a change to the interface, `UPDATE_HEADER=1 cargo test -p elbowroom-capi` writes the header again.

use std::{env, fs, path::Path, process::Command};

use cbindgen::{Builder, Config, DocumentationStyle};
use elbowroom_capi::{abi::ABI_VERSION, load_inspector};

/// Within `crates`. The others have the core's types that `abi.rs` uses.
const SOURCES: [&str; 6] = [
    "capi/src/abi.rs",
    "core/src/allocator/inspect.rs",
    "core/src/backend.rs",
    "core/src/counters.rs",
    "core/src/ladder/stock.rs",
    "core/src/policy/weights/operator.rs",
];

fn crates() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn the_header_is_what_the_rust_types_generate() {
    let mut config = Config::default();
    (config.usize_is_size_t, config.documentation_style, config.line_length) = (true, DocumentationStyle::C99, 120);
    let builder = Builder::new()
        .with_config(config)
        .with_header("// Generated from crates/capi/src/abi.rs by crates/capi/tests/header.rs. Do not edit.")
        .with_pragma_once(true)
        .with_no_includes()
        .with_sys_include("cstddef")
        .with_sys_include("cstdint")
        .with_after_include("\nnamespace elbowroom {\nusing Address = void*;\nusing Pointer = void*;\n}")
        .with_namespace("elbowroom")
        .exclude_item("Address")
        .exclude_item("Pointer")
        .include_item("AllTypes");
    let mut generated = Vec::new();
    let builder = SOURCES.iter().fold(builder, |builder, source| builder.with_src(crates().join(source)));
    builder.generate().unwrap().write(&mut generated);

    let header = crates().join("shim/cpp/abi.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(fs::read(&header).unwrap() == generated, "abi.h is out of date. Run this test with UPDATE_HEADER=1");
}

#[test]
fn a_shim_is_loaded_only_if_its_version_and_size_match() {
    let directory = tempfile::tempdir().unwrap();
    let load = |name: &str, change: (&str, &str)| {
        let header = fs::read_to_string(crates().join("shim/cpp/abi.h")).unwrap();
        assert!(header.contains(change.0));
        fs::write(directory.path().join("abi.h"), header.replacen(change.0, change.1, 1)).unwrap();
        fs::copy(crates().join("shim/cpp/entry_points.h"), directory.path().join("shim.cpp")).unwrap();
        let arguments = ["-shared", "-fPIC", "-w", "shim.cpp", "-o", name];
        assert!(Command::new("c++").args(arguments).current_dir(&directory).status().unwrap().success());
        // SAFETY: the library has nothing but its stamp.
        unsafe { load_inspector(&directory.path().join(name)) }.unwrap_err().to_string()
    };
    let version = format!("ABI_VERSION = {ABI_VERSION}");
    assert!(load("same.so", (&version, &version)).contains("undefined symbol: elbowroom_inspector"));
    assert!(load("older.so", (&version, "ABI_VERSION = 1")).contains("it has version 1 of the interface"));
    assert!(load("larger.so", ("char text[128]", "char text[256]")).contains("bytes, and this elbowroom has version"));
}
