//! Which GPU is `cuda:N`.

use elbowroom_system::Gpu;

pub fn uuid_number(gpu: &Gpu) -> Option<u128> {
    u128::from_str_radix(&gpu.uuid.get("GPU-".len()..)?.replace('-', ""), 16).ok()
}

fn is_instance(gpu: &Gpu) -> bool {
    gpu.uuid.starts_with("MIG-")
}

fn names_uuids(list: &str) -> bool {
    ["GPU-", "MIG-"].iter().any(|prefix| list.trim_start().starts_with(prefix))
}

/// Whether only CUDA can say. By default it puts the fastest first, by a rule that is not published.
pub fn needs_cuda(gpus: &[Gpu], list: Option<&str>, device_order: Option<&str>) -> bool {
    let is_mixed = gpus.iter().any(|gpu| gpu.name != gpus[0].name) && device_order != Some("PCI_BUS_ID");
    let counts = list.is_none_or(|list| leading_number(list.trim()).is_some());
    counts && (is_mixed || gpus.iter().any(is_instance))
}

/// The GPUs with these UUIDs, in their order. One that NVML does not know keeps its place.
pub fn in_order<'a>(gpus: &'a [Gpu], uuids: &[u128]) -> Vec<Option<&'a Gpu>> {
    uuids.iter().map(|&uuid| gpus.iter().find(|gpu| uuid_number(gpu) == Some(uuid))).collect()
}

/// As `strtoul` reads it: `1gpu` is 1.
fn leading_number(entry: &str) -> Option<usize> {
    entry.strip_prefix('+').unwrap_or(entry).split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// By ordinal, under a `CUDA_VISIBLE_DEVICES` of `list`. Indices count along `order`.
///
/// The first entry decides between indices and UUIDs. The list ends at an entry that names no one GPU, and a GPU
/// named twice voids it.
pub fn select<'a>(gpus: &'a [Gpu], order: Vec<Option<&'a Gpu>>, list: Option<&str>) -> Vec<Option<&'a Gpu>> {
    let Some(list) = list else { return order };
    let by_uuid = |entry: &str| {
        let mut matches = gpus.iter().filter(|gpu| gpu.uuid.to_lowercase().starts_with(&entry.to_lowercase()));
        matches.next().filter(|_| names_uuids(entry) && matches.next().is_none())
    };
    let mut chosen: Vec<&Gpu> = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let found =
            if names_uuids(list) { by_uuid(entry) } else { leading_number(entry).and_then(|at| *order.get(at)?) };
        let Some(gpu) = found else { break };
        if chosen.iter().any(|earlier| earlier.uuid == gpu.uuid) {
            return Vec::new();
        }
        chosen.push(gpu);
        // Only the first instance is sure to be enumerated.
        if is_instance(gpu) {
            break;
        }
    }
    chosen.into_iter().map(Some).collect()
}

/// How many GPUs a `CUDA_VISIBLE_DEVICES` of `list` leaves.
pub fn visible_gpus(gpus: &[Gpu], list: Option<&str>) -> usize {
    select(gpus, gpus.iter().map(Some).collect(), list).len()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(names: [&str; 3]) -> Vec<Gpu> {
        let gpu = |(index, (uuid, name)): (u32, (&str, &str))| Gpu {
            index,
            uuid: uuid.into(),
            name: name.into(),
            ..Gpu::default()
        };
        (0..).zip(["GPU-aa-01", "GPU-ab-02", "GPU-cc-03"].into_iter().zip(names)).map(gpu).collect()
    }

    fn indices(chosen: Vec<Option<&Gpu>>) -> Vec<u32> {
        chosen.iter().map(|gpu| gpu.unwrap().index).collect()
    }

    #[test]
    fn the_list_is_read_as_cuda_reads_it() {
        let gpus = machine(["A"; 3]);
        let cases: [(&str, &[u32]); 17] = [
            ("2,0", &[2, 0]),
            (" 1 , +2,", &[1, 2]),
            ("", &[]),
            ("-1", &[]),
            ("NoDevFiles", &[]),
            ("0,2,-1,1", &[0, 2]),
            ("1,3,0", &[1]),
            ("1,,0", &[1]),
            ("1gpu2,2x", &[1, 2]),
            ("0,1,0", &[]),
            ("99999999999999999999999", &[]),
            ("GPU-cc-03,GPU-AB", &[2, 1]),
            ("GPU-c,GPU-a,GPU-aa", &[2]),
            ("GPU-c,GPU-cc", &[]),
            ("GPU-c,0", &[2]),
            ("0,GPU-c", &[0]),
            ("MIG-aa", &[]),
        ];
        for (list, expected) in cases {
            assert_eq!(indices(select(&gpus, gpus.iter().map(Some).collect(), Some(list))), expected, "{list:?}");
        }
        assert_eq!(visible_gpus(&gpus, None), 3);
    }

    #[test]
    fn indices_of_unlike_cards_follow_cudas_order() {
        let gpus = machine(["A", "B", "A"]);
        assert!(needs_cuda(&gpus, None, None) && needs_cuda(&gpus, Some("1"), Some("FASTEST_FIRST")));
        assert!(!needs_cuda(&gpus, None, Some("PCI_BUS_ID")) && !needs_cuda(&machine(["A"; 3]), None, None));
        assert!(!needs_cuda(&gpus, Some("GPU-c"), None) && !needs_cuda(&gpus, Some(""), None));
        assert_eq!(indices(select(&gpus, in_order(&gpus, &[0xab02, 0xaa01, 0xcc03]), Some("2,0"))), [2, 1]);
    }

    #[test]
    fn noise_never_gives_a_gpu_twice() {
        let pieces = ["0", "1", "2", "99999999999999999999", ",", ",", " ", "+", "-", "GPU-", "MIG-", "a", "cc", "İ"];
        let (gpus, mut random) = (machine(["A", "B", "A"]), fastrand::Rng::with_seed(1));
        for _ in 0..20_000 {
            let list: String = (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let chosen = indices(select(&gpus, gpus.iter().map(Some).collect(), Some(&list)));
            assert!((1..chosen.len()).all(|at| !chosen[..at].contains(&chosen[at])), "{list:?}");
            assert!(chosen.is_empty() || names_uuids(&list) || needs_cuda(&gpus, Some(&list), None), "{list:?}");
        }
    }
}
