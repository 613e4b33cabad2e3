//! What is dropped and what is offloaded on the simulated device, and that every tensor comes back as it was.
#![cfg(not(feature = "shuttle"))]

#[path = "support/taped_job.rs"]
mod taped_job;

use std::sync::atomic::Ordering::SeqCst;

use elbowroom_core::{GIB, MIB, Stream};
use taped_job::{Id, Job, PRODUCT_KIND, UNREPEATABLE};

const LAYERS: u64 = 32;
/// The time of a product, and of an operator that reads and writes 64 MiB.
const PRODUCT: f64 = 400e-6;
const POINTWISE: f64 = 40e-6;

/// A layer saves 208 MiB at a scale of 1: its input, and three tensors after a product whose output it does not save.
fn train(job: &mut Job, weight: Id, scale: f64, activation: u64) {
    forward(job, weight, scale, activation);
    backward(job, scale);
}

fn forward(job: &mut Job, weight: Id, scale: f64, activation: u64) {
    let (narrow, wide) = ((scale * 16.0) as u64 * MIB, Some((scale * 64.0) as u64 * MIB));
    let mut hidden = job.input(narrow);
    for _ in 0..LAYERS {
        let product = job.operate(1, &[hidden, weight], wide, scale * PRODUCT);
        let first = job.operate(activation, &[product], wide, scale * POINTWISE);
        let second = job.operate(activation, &[product, first], wide, scale * POINTWISE);
        job.free([product]);
        let third = job.operate(activation, &[second], wide, scale * POINTWISE);
        job.operate(3, &[third], None, scale * POINTWISE);
        let next = job.operate(4, &[third, weight], Some(narrow), scale * PRODUCT);
        [hidden, first, second, third].into_iter().for_each(|saved| job.save(saved));
        hidden = next;
    }
    job.free([hidden]);
}

fn backward(job: &mut Job, scale: f64) {
    job.backward(LAYERS as f64 * scale * 2.0 * (2.0 * PRODUCT + 4.0 * POINTWISE));
}

/// With the fifth step's slowdown, and the MiB that it recomputed and copied.
fn settled(share: f64, activation: u64) -> (Job, Id, f64, u64, u64) {
    let mut job = Job::under_budget((share * (LAYERS * 208 + 100) as f64) as u64 * MIB);
    let weight = job.input(8 * MIB);
    (0..4).for_each(|_| train(&mut job, weight, 1.0, activation));
    let before = job.counters();
    let slowdown = job.slowdown(|job| train(job, weight, 1.0, activation));
    let after = job.counters();
    assert_eq!(after.overflow_bytes, before.overflow_bytes);
    let copied = after.spill_moved_bytes - before.spill_moved_bytes;
    (job, weight, slowdown, (after.recomputed_bytes - before.recomputed_bytes) / MIB, copied / MIB)
}

#[test]
fn the_cheapest_tensors_are_dropped_first_and_only_as_many_as_needed() {
    for (share, most) in [(0.8, 1.03), (0.5, 1.07), (0.25, 1.25)] {
        let (_, _, slowdown, recomputed, copied) = settled(share, 2);
        let missing = ((1.0 - share) * (LAYERS * 208) as f64) as u64;
        assert!(slowdown <= most, "{share}: {slowdown}");
        assert!(share < 0.5 || (missing..missing + 400).contains(&(recomputed + copied / 2)), "{recomputed} {copied}");
        assert_eq!(copied > 0, share < 0.8, "the bus is for what is not cheap to recompute");
    }
}

#[test]
fn a_kind_that_replays_with_other_bits_is_offloaded_instead() {
    let (job, _, _, recomputed, copied) = settled(0.66, UNREPEATABLE);
    assert_eq!(job.device.manager.lock().activations().inexact_kinds(), 1);
    assert!(recomputed <= LAYERS * 16 && copied > 3000, "{recomputed} {copied}");
}

/// The simulated device panics if the caller blocks behind the receive.
#[test]
fn no_replay_is_checked_behind_a_pending_receive() {
    let (mut job, weight, ..) = settled(0.66, 2);
    let (message, backend) = (job.input(MIB), job.device.backend.clone());
    let start = job.tensor(message).address;
    job.device.manager.lock().drain().unwrap();
    let receive = backend.device().launch(Stream::new(99), start..start + 1);
    backend.device().stalled = Some(receive);
    let kinds = job.device.manager.lock().activations().inexact_kinds();
    let (input, bytes) = (job.input(16 * MIB), Some(16 * MIB));
    job.operate(UNREPEATABLE, &[input, weight], bytes, POINTWISE);
    assert_eq!(job.device.manager.lock().activations().inexact_kinds(), kinds);
    backend.device().stalled = None;
    job.operate(UNREPEATABLE, &[input, weight], bytes, POINTWISE);
    assert_eq!(job.device.manager.lock().activations().inexact_kinds(), kinds + 1);
}

#[test]
fn one_plan_serves_passes_of_other_sizes() {
    let (mut job, weight, ..) = settled(0.6, 2);
    for (scale, least, most) in [(0.5, 0, 0), (0.75, 900, 1400), (1.125, 2400, 3900), (0.25, 0, 0)] {
        let before = job.counters();
        let slowdown = job.slowdown(|job| train(job, weight, scale, 2));
        let recomputed = (job.counters().recomputed_bytes - before.recomputed_bytes) / MIB;
        assert!(slowdown < 1.1 && (least..=most).contains(&recomputed), "{scale}: {slowdown} {recomputed}");
    }
}

#[test]
fn only_the_operations_that_a_pass_may_replay_are_taped() {
    let (mut job, weight, ..) = settled(0.8, 2);
    let mut taped = |scale| {
        let (before, overflow) = (job.taped, job.counters().overflow_bytes);
        let slowdown = job.slowdown(|job| train(job, weight, scale, 2));
        assert!(slowdown < 1.1 && job.counters().overflow_bytes == overflow, "{scale}: {slowdown}");
        job.taped - before
    };
    let (all, [fitting, usual, larger]) = (6 * LAYERS, [0.5, 1.0, 1.5].map(&mut taped));
    assert!(fitting < all / 8 && fitting < usual && usual < all / 2 && usual < larger, "{fitting} {usual} {larger}");
    // The larger pass calls for a new plan, which needs a whole tape.
    assert!([1.5; 3].map(&mut taped).contains(&all));
}

#[test]
fn beside_a_plan_only_large_tensors_are_copied() {
    let mut job = Job::under_budget(LAYERS * 110 * MIB);
    let weight = job.input(8 * MIB);
    let [.., (small, large)] = [(); 4].map(|()| {
        let (mut small, mut large) = (Vec::new(), Vec::new());
        for _ in 0..LAYERS {
            let kept = [2, 2, 2, 64].map(|mib| job.input(mib * MIB));
            let cheap = job.operate(2, &[weight], Some(128 * MIB), PRODUCT);
            let product = job.operate(1, &[kept[3], weight], Some(MIB), PRODUCT);
            job.free([product]);
            kept.into_iter().chain([cheap]).for_each(|saved| job.save(saved));
            small.extend(&kept[..3]);
            large.push(kept[3]);
        }
        let has_left = |&&id: &&Id| job.device.manager.lock().placement(Some(&[job.tensor(id).address]))[1] > 0;
        let counts = (small.iter().filter(has_left).count(), large.iter().filter(has_left).count());
        backward(&mut job, 1.0);
        counts
    });
    assert!(large >= 4 && small == 0, "{small} {large}");
}

#[test]
fn a_loss_that_outlives_its_step_causes_no_new_views() {
    let (mut job, weight, ..) = settled(0.5, 2);
    let mut loss = job.input(4);
    let calls = [(); 8].map(|()| {
        let before = job.counters().mapping_calls;
        forward(&mut job, weight, 1.0, 2);
        let logits = [801 * MIB + 12_800, 397 * MIB].map(|bytes| job.input(bytes));
        let earlier = std::mem::replace(&mut loss, job.input(4));
        job.free(logits.into_iter().chain([earlier]));
        backward(&mut job, 1.0);
        (job.counters().mapping_calls - before, job.tensor(loss).address)
    });
    assert!(calls[0].0 > 0 && calls[4..].iter().all(|step| step.0 == 0), "{calls:?}");
    assert!(calls.iter().all(|step| step.1.abs_diff(calls[0].1) < MIB), "{calls:?}");
}

#[test]
fn host_pages_are_made_for_the_bus_only_once_they_would_have_paid_off() {
    // Passes that grow slowly never overflow, and so leave few host pages.
    let mut job = Job::under_budget(LAYERS * 52 * MIB);
    let weight = job.input(8 * MIB);
    for scale in [0.25, 0.3125, 0.5, 0.75, 1.0] {
        (0..3).for_each(|_| train(&mut job, weight, scale, 2));
    }
    let mut step = || {
        let slowdown = job.slowdown(|job| train(job, weight, 1.0, 2));
        (job.counters().spill_reserved.current / MIB, slowdown)
    };
    let steps = Vec::from_iter((0..128).map(|_| step()));
    let (early, late) = (steps[3], steps[127]);
    assert!(steps[0].0 == early.0 && early.0 < late.0 && late.1 < early.1, "{steps:?}");
}

#[test]
fn the_first_passes_drop_with_no_plan_and_so_need_few_host_pages() {
    let mut job = Job::under_budget(LAYERS * 104 * MIB);
    let weight = job.input(8 * MIB);
    for pass in 0..2 {
        let before = job.counters();
        train(&mut job, weight, 1.0, 2);
        let after = job.counters();
        let overflow = (after.overflow_bytes - before.overflow_bytes) / MIB;
        let recomputed = (after.recomputed_bytes - before.recomputed_bytes) / MIB;
        assert!(overflow <= [64, 0][pass] && recomputed > LAYERS * 60, "{pass}: {overflow} {recomputed}");
    }
    assert!(job.counters().spilled.peak < LAYERS * 52 * MIB, "{}", job.counters().spilled.peak / MIB);
}

#[test]
fn one_large_batch_is_foreseen_and_never_overflows() {
    // The pages of a large heap are left as they are, so its next pass is not even watched.
    for (scale, later_passes) in [(1.0, 1), (2.0, 0)] {
        let mut job = Job::under_budget((scale * (LAYERS * 220 * MIB) as f64) as u64);
        let weight = job.input(8 * MIB);
        (0..4).for_each(|_| train(&mut job, weight, scale, 2));
        assert_eq!(job.counters().recomputed_bytes, 0);
        train(&mut job, weight, 1.5 * scale, 2);
        let after = job.counters();
        assert!(after.overflow_bytes == 0 && after.spilled.peak < 512 * MIB && after.recomputed_bytes > 0, "{after:?}");
        (0..later_passes).for_each(|_| train(&mut job, weight, scale, 2));
        assert!(!job.device.manager.lock().is_offloading());
    }
}

#[test]
fn an_idle_tensor_makes_way_for_a_product_that_would_overflow() {
    let mut job = Job::under_budget(1000 * MIB);
    let weight = job.input(8 * MIB);
    let mut pass = || {
        let input = job.input(4 * MIB);
        let idle = job.operate(2, &[input], Some(500 * MIB), POINTWISE);
        let cast = job.operate(2, &[idle], Some(250 * MIB), POINTWISE);
        let output = job.operate(PRODUCT_KIND, &[cast, weight], Some(400 * MIB), PRODUCT);
        let off_device =
            [idle, cast, output].map(|id| job.device.manager.lock().placement(Some(&[job.tensor(id).address]))[1]);
        job.free([input, idle, output]);
        job.save(cast);
        job.backward(1e-3);
        off_device.map(|bytes| bytes / MIB)
    };
    assert!(matches!([pass(), pass()], [[0, 0, 150..400], [0, 0, 150..400]]));
    for _ in 0..3 {
        let off_device = pass();
        assert!(matches!(off_device, [160..220, 0, 0]), "{off_device:?}");
    }
}

#[test]
fn a_tensor_whose_replay_fails_is_marked_and_never_read() {
    let (mut job, weight, ..) = settled(0.5, 2);
    job.device.fails_replays.store(true, SeqCst);
    train(&mut job, weight, 1.0, 2);
    assert!(job.device.tensors.lock().unwrap().iter().any(|tensor| tensor.is_invalid));
    assert_eq!((job.counters().all().live.current, job.counters().dropped.current), (8 * MIB, 0));
}

#[test]
fn random_programs_get_every_tensor_back_whatever_they_write_and_free() {
    let mut recomputed = 0;
    for seed in 0..60 {
        let mut job = Job::under_budget(if seed % 2 == 0 { GIB } else { 48 * MIB });
        job.device.manager.lock().activations().force_recomputation(seed % 4 < 3);
        for pass in 0..6 {
            // Most passes repeat the program, so that the plan fits them.
            let mut random = fastrand::Rng::with_seed(if pass < 5 { seed } else { !seed });
            let (mut held, mut saved) = (vec![job.input(MIB)], Vec::new());
            for _ in 0..150 {
                let [one, other] = [(); 2].map(|()| held[random.usize(..held.len())]);
                match random.u32(..16) {
                    0..6 => held.push(job.operate(random.u64(..4), &[one, other], Some(random.u64(1..8) << 19), 9e-6)),
                    6 => _ = job.operate(5, &[one, other], None, 9e-6),
                    7 => held.push(job.operate(UNREPEATABLE, &[one], Some(MIB), 9e-6)),
                    8 => job.write(one, 0.0),
                    9 => random.choice(&saved).into_iter().for_each(|&id| job.read(id)),
                    10 => {
                        random.choice(&saved).filter(|_| random.bool()).into_iter().for_each(|&id| job.write(id, 0.0))
                    }
                    _ if held.len() == 1 => {}
                    choice => {
                        held.retain(|&id| id != one);
                        if choice < 13 { job.free([one]) } else { (job.save(one), saved.push(one)).0 }
                    }
                }
                job.device.manager.lock().validate();
            }
            job.backward(1e-3);
            job.free(held);
        }
        job.device.manager.lock().empty_cache().unwrap();
        assert_eq!((job.counters().all().live.current, job.counters().reserved.current), (0, 0), "seed {seed}");
        recomputed += job.counters().recomputed_bytes;
    }
    assert!(recomputed > GIB, "too tame: {recomputed}");
}
