//! Whether the machine has an NVIDIA GPU, found without calling the driver.

use std::{env, fs, path::Path};

/// Whether an NVIDIA GPU is visible. Asking CUDA would fix `CUDA_VISIBLE_DEVICES` before the script has set it, and
/// would make CUDA unusable after `fork`.
pub fn has_gpu() -> bool {
    let hidden =
        env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.trim().is_empty() || list.trim().starts_with('-'));
    let is_card = |name: &str| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok());
    let mut nodes = fs::read_dir("/dev").into_iter().flatten().flatten();
    // Jetson and WSL2 have no numbered nodes.
    let others = ["/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1"];
    !hidden
        && (nodes.any(|node| node.file_name().to_str().is_some_and(is_card))
            || others.iter().any(|path| Path::new(path).exists()))
}

/// Whether the PCI bus has an NVIDIA display controller. It shows even with no driver installed.
pub fn has_nvidia_card() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let starts =
            |name, start| fs::read_to_string(device.path().join(name)).is_ok_and(|text| text.starts_with(start));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}
