//! One run of the C++ compiler.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{BuildError, Kind, Torch, compiler::run_compiler};

/// As major × 100 + minor.
const OLDEST_TORCH: u32 = 209;
const NEWEST_TORCH: u32 = 216;

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../cpp/", $name)))),*] };
}

pub const SOURCES: &[(&str, &str)] = sources![
    "api.h",
    "beside_stock.h",
    "errors.h",
    "forwarding.h",
    "observers.h",
    "pool_source.h",
    "statistics.h",
    "storages.h",
    "tensors.h",
    "autograd.cpp",
    "cpu.cpp",
    "cuda.cpp"
];

pub fn version_number(torch: &Torch) -> Result<u32, BuildError> {
    let mut parts = torch.version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u16>().ok());
    let number = parts.next().flatten().zip(parts.next().flatten());
    let number = number.map(|(major, minor)| u32::from(major) * 100 + u32::from(minor));
    number.filter(|&number| number >= OLDEST_TORCH).ok_or_else(|| BuildError::UnknownTorch(torch.version.clone()))
}

/// Compiles the sources in `directory` to `output`. On failure the compiler's messages are left in `log`.
pub fn compile(kind: Kind, torch: &Torch, directory: &Path, output: &Path, log: &Path) -> Result<(), BuildError> {
    let version = version_number(torch)?;
    let mut arguments = Command::new("");
    arguments
        .args([
            "-shared",
            "-fPIC",
            "-O2",
            "-fno-plt",
            "-w",
            "-fvisibility=hidden",
            "-fvisibility-inlines-hidden",
            "-DNDEBUG",
        ])
        .arg(if version >= 213 { "-std=c++20" } else { "-std=c++17" })
        .arg(format!("-DELBOWROOM_TORCH={version}"))
        .arg(format!("-D_GLIBCXX_USE_CXX11_ABI={}", u8::from(torch.cxx11_abi)))
        .arg("-I")
        .arg(torch.root.join("include"))
        .arg(directory.join(match kind {
            Kind::Cpu => "cpu.cpp",
            Kind::Cuda => "cuda.cpp",
            Kind::Autograd => "autograd.cpp",
        }))
        .arg("-o")
        .arg(output)
        .arg("-L")
        .arg(torch.root.join("lib"))
        .arg("-lc10");
    if kind == Kind::Autograd {
        arguments.arg("-ltorch_cpu");
    }
    if kind == Kind::Cuda {
        arguments.arg("-lc10_cuda");
        for header in ["cuda_runtime_api.h", "crt/host_config.h"] {
            arguments.arg("-idirafter").arg(cuda_include(torch, header)?);
        }
    }
    let (_, ran) = run_compiler(&Vec::from_iter(arguments.get_args())).map_err(BuildError::NoCompiler)?;
    if ran.status.success() {
        return Ok(());
    }
    let messages = String::from_utf8_lossy(&ran.stderr);
    let _ = fs::write(log, &*messages);
    let first_error = messages.lines().find_map(|line| line.split_once("error: ")).map(|(_, error)| error.to_owned());
    let remedy = if version > NEWEST_TORCH {
        let (major, minor) = (NEWEST_TORCH / 100, NEWEST_TORCH % 100);
        format!("This elbowroom knows torch up to {major}.{minor}: upgrade elbowroom, or install that torch")
    } else {
        "Set CXX to g++ 11 or newer".into()
    };
    let first_error = first_error.unwrap_or_else(|| format!("the compiler ended with {}", ran.status));
    Err(BuildError::Compiler { version: torch.version.clone(), first_error, remedy, log: log.to_owned() })
}

/// The first directory with `header`: those that torch was installed with, then a toolkit's.
fn cuda_include(torch: &Torch, header: &'static str) -> Result<PathBuf, BuildError> {
    let packages = ["nvidia/cu14", "nvidia/cu13", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "triton/backends/nvidia"];
    let sites = || torch.root.parent().into_iter().chain(torch.site_directories.iter().map(PathBuf::as_path));
    let installed = packages.iter().flat_map(|package| sites().map(move |site| site.join(package)));
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let conda = env::var_os("CONDA_PREFIX")
        .map(|prefix| Path::new(&prefix).join(format!("targets/{}-linux", env::consts::ARCH)));
    let roots = installed.chain(named).chain(conda).chain(["/usr/local/cuda".into(), "/usr".into()]);
    roots
        .map(|root| root.join("include"))
        .find(|directory| directory.join(header).is_file())
        .ok_or(BuildError::NoHeader(header))
}
