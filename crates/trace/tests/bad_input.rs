//! Files that are damaged, too large, of the wrong kind or random.

#[expect(dead_code, reason = "shared with the other tests")]
mod support;

use std::io::Read;

use elbowroom_core::Limits;
use elbowroom_trace::{open, replay_file};
use flate2::read::GzDecoder;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;
use support::{entry, file, gzip, pickle, read, sample, segment};

const CSV: &[u8] = b"event,id,bytes,stream\nalloc,1,512,0\n\"alloc\",2,9000000,7\r\nstep,,,\nfree,1,,\nfree,2,,\n";
/// Those that take no argument or a short one, with bytes that serve as small arguments.
const OPCODES: &[u8] = b"()012KNCU]adehlqstu}\x85\x86\x87\x88\x8c\x8f\x90\x91\x94\x94\x00\x01\x02.";

fn real_pickle() -> Vec<u8> {
    let mut bytes = Vec::new();
    GzDecoder::new(std::fs::File::open(sample()).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

fn small_pickle() -> Vec<u8> {
    let mut alloc = entry("alloc", 2, 700, 2);
    alloc["frames"] = json!([{"filename": "/me/model.py", "name": "forward", "line": 3}]);
    let trace = [entry("segment_map", 0, 4096, 1), alloc, entry("free_completed", 1, 9, 3), entry("oom", 0, 9, 4)];
    let annotation = json!({"name": "Optimizer.step#SGD.step", "stage": "END", "time_us": 3, "device": 0});
    let segments = [segment(0, 8192, &[(2, 700, "active_allocated")])];
    pickle(&json!({"segments": segments, "device_traces": [trace], "external_annotations": [annotation]}))
}

fn opcodes(parts: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x04", &parts.concat()[..], b"."].concat()
}

fn assert_refused<const N: usize>(cases: [(Vec<u8>, &str); N]) {
    for (bytes, words) in cases {
        let message = read(&bytes).err().unwrap_or_default();
        assert!(message.contains(words), "expected {words:?}, got {message:?}");
    }
}

#[test]
fn the_wrong_kind_of_file_is_named() {
    assert_refused([
        (vec![], "it is empty"),
        (b"\xff\xfee\0v\0".into(), "UTF-16"),
        (gzip(b"ELBOWREC\x01\0\0\0"), "gzipped recording"),
        (b"PK\x03\x04archive/data.pkl".into(), "zip archive, such as a model checkpoint"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.".into(), "model checkpoint"),
        (b"\x02\0\0\0\0\0\0\0{}".into(), "safetensors"),
        (gzip(b" {\"traceEvents\": []}"), "it is JSON"),
        (gzip(&gzip(CSV)), "gzipped twice"),
        (b"(dp0\n.".into(), "protocol 0 or 1"),
        (b"\x80\x06}.".into(), "protocol 6"),
        (pickle(&json!({"epoch": 3})), "not a memory snapshot"),
        (pickle(&json!([1, 2])), "not a memory snapshot"),
        (opcodes(&[b"ccollections\nOrderedDict\n)R"]), "import \"collections.OrderedDict\""),
        (opcodes(&[b"\x8c\x05numpy\x8c\x05dtype\x93"]), "import \"numpy.dtype\""),
        (opcodes(&[b"N)R"]), "never executes"),
    ]);
    let directory = tempfile::tempdir().unwrap();
    assert!(open(directory.path()).err().unwrap().to_string().contains("it is a directory"));
    assert_eq!(read(&[b"[run 3]\n", CSV].concat()).unwrap().events.len(), 5);
}

#[test]
fn damage_is_named() {
    let (plain, packed) = (small_pickle(), gzip(&small_pickle()));
    let mut wrong_sum = packed.clone();
    wrong_sum[packed.len() - 6] ^= 1;
    assert_refused([
        (wrong_sum, "gzip data is corrupt"),
        (packed[..packed.len() - 1].into(), "gzip data is incomplete"),
        (plain.repeat(2), "more data follows"),
        (opcodes(&[b"h\x07"]), "corrupt at byte 4"),
        (pickle(&json!({"segments": 1})), "segments is not a list"),
        (pickle(&json!({"device_traces": [[{"action": "alloc", "addr": 1, "size": -1}]]})), "no size"),
    ]);
    assert!((1..plain.len()).all(|end| read(&plain[..end]).unwrap_err().contains("is incomplete")));
}

#[test]
fn limits_are_enforced() {
    let bomb = |head: &[u8], unit: &[u8]| [gzip(head), gzip(&unit.repeat(1 << 20)).repeat(4000)].concat();
    let blocks = [b"\x8c\x06blocks](}\x94(\x8c\x04sizeK\x01\x8c\x05state\x8c\x00u", &b"h\x01".repeat(999)[..]].concat();
    let segment = [b"}\x94(\x8c\x07addressK\x00\x8c\x0atotal_sizeK\x01", &blocks[..], b"eu"].concat();
    assert_refused([
        (bomb(b"event,id,bytes\n", b"\n"), "decompression bomb"),
        (bomb(b"\x80\x04", b"N0"), "decompression bomb"),
        (opcodes(&[&b"](".repeat(101)]), "nested over 100 deep"),
        (opcodes(&[&b"]".repeat(2 << 20)]), "over a million values"),
        (opcodes(&[b"N", &b"\x85".repeat(1 << 20)]), "8 times its size"),
        (opcodes(&[b"\x8d", &u64::MAX.to_le_bytes()]), "over 16 MiB"),
        (opcodes(&[b"Nr\xff\xff\xff\xff"]), "out of order"),
        (opcodes(&[b"](", &segment, &b"h\x00".repeat(999), b"e"]), "repeats its records"),
        (pickle(&json!([support::segment(128, 1, &[])])), "128 devices"),
        (pickle(&json!({"device_traces": [[entry("alloc", 1, u64::MAX, 1)]]})), "1 EiB"),
        (format!("event,id,bytes\nalloc,1,{}", u64::MAX).into(), "1 EiB"),
    ]);
    let sparse = file(b"\x80\x04");
    sparse.as_file().set_len(9 << 30).unwrap();
    assert!(open(sparse.path()).err().unwrap().to_string().contains("over 8 GiB"));
}

/// `read` checks the events of whatever is accepted. There can be only so many, which bounds the memory.
fn survives(bytes: &[u8]) {
    if let Ok(reading) = read(bytes) {
        assert!(reading.events.len() <= bytes.len());
    }
    let limits = Limits { budget: Some(1 << 30), ..Limits::default() };
    let _ = replay_file(file(bytes).path(), limits, &mut |_| ());
}

/// With a few bytes changed, dropped or added, or stretches repeated.
fn mutated(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    vec((any::<prop::sample::Index>(), any::<u8>(), 0..6), 1..4).prop_map(move |edits| {
        let mut bytes = original.clone();
        for (place, byte, kind) in edits {
            let at = place.index(bytes.len());
            match kind {
                0 => drop(bytes.remove(at)),
                1 => bytes.insert(at, byte),
                2 => drop(bytes.splice(at..at, bytes[at.saturating_sub(byte.into())..at].to_vec())),
                3 => bytes[at] ^= 1 << (byte % 8),
                _ => bytes[at] = byte,
            }
        }
        bytes
    })
}

fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn noise(head in select(vec![&b""[..], b"\x80\x04", b"\x1f\x8b\x08", CSV]), rest in vec(any::<u8>(), 0..200)) {
        survives(&[head, &rest].concat());
    }

    #[test]
    fn random_opcodes(program in vec(select(OPCODES), 0..24)) {
        survives(&opcodes(&[b"}\x94(\x8c\x08segments]\x94(}\x94]\x94", &program, b"eu"]));
    }

    #[test]
    fn mutated_snapshots(bytes in prop_oneof![4 => mutated(small_pickle()), 1 => mutated(gzip(&small_pickle()))]) {
        survives(&bytes);
    }

    #[test]
    fn mutated_csv(bytes in prop_oneof![4 => mutated(CSV.into()), 1 => mutated(gzip(CSV))]) {
        survives(&bytes);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_mutated_real_snapshot(bytes in mutated(real_pickle())) {
        survives(&bytes);
    }
}
