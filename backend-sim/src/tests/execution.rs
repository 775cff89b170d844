//! Correct kernels give what a GPU would.

use half::f16;

use super::{LANES, Probe};
use crate::Lanes;
use crate::memory::POISON;

#[test]
fn collectives_span_a_team_or_a_wave() {
    for lanes in LANES {
        let out = Probe::new("collectives", lanes).blocks(3).run(3 * 128 * 6).unwrap();
        for (global, found) in (0u32..).zip(out.chunks(6)) {
            let t = global % 128;
            let group = |size: u32| t / size * size..t / size * size + size;
            let votes =
                |size, every| group(size).rfold(0, |v, t| v << 1 | u64::from(t % every == 0));
            let wave = votes(lanes as u32, 5);
            let max = group(32).map(|t| t * 37 % 101).max().unwrap();
            let expected = [
                global / 32 * 32 + (t * 7 + 3) % 32,
                t ^ 5,
                votes(32, 3) as u32,
                wave as u32,
                (wave >> 32) as u32,
                if lanes == Lanes::ThirtyTwo { max } else { 3 },
            ];
            assert_eq!(found, expected, "thread {global} at {lanes:?}");
        }
    }
}

#[test]
fn the_teams_of_a_wave_may_part() {
    for lanes in LANES {
        let expected: Vec<u32> = (0..128).map(|t| 2 << (t / 32)).collect();
        assert_eq!(Probe::new("teams_part", lanes).run(128).unwrap(), expected);
    }
}

#[test]
fn barriers_order_memory() {
    for lanes in LANES {
        for (name, n) in [("after_sync_block", 127), ("after_sync_wave", lanes as u32 - 1)] {
            let out = Probe::new(name, lanes).blocks(5).n(n.into()).run(640).unwrap();
            assert_eq!(out, (0..640).map(|t| t ^ n).collect::<Vec<_>>(), "{name} at {lanes:?}");
        }
    }
}

#[test]
fn the_largest_block_runs() {
    for lanes in LANES {
        let mut probe = Probe::new("after_sync_block", lanes).n(1023);
        (probe.grid.threads, probe.grid.shared_bytes) = (1024, 4096);
        assert_eq!(probe.run(1024).unwrap(), (0..1024).rev().collect::<Vec<_>>());
    }
}

#[test]
fn atomics_combine() {
    for lanes in LANES {
        let out = Probe::new("atomics", lanes).blocks(7).run(3).unwrap();
        assert_eq!(out, [0x7f, 127 * 64, 127]);
    }
}

#[test]
fn every_thread_runs_once_in_an_order_that_follows_the_seed() {
    for lanes in LANES {
        let tickets = |blocks: u32, seed| {
            let probe = Probe::new("ticket", lanes).blocks(blocks).seed(seed);
            probe.run(1 + blocks as usize * 128).unwrap().split_off(1)
        };
        for blocks in (1..20).chain([64, 65]) {
            let mut sorted = tickets(blocks, blocks.into());
            sorted.sort_unstable();
            assert!(sorted.into_iter().eq(0..blocks * 128), "{blocks} blocks");
        }
        assert_eq!(tickets(5, 1), tickets(5, 1));
        let runs: Vec<_> = (0..16).map(|seed| tickets(2, seed)).collect();
        for (other, what) in [(1, "lanes"), (32, "teams"), (64, "waves"), (128, "blocks")] {
            let ahead = runs.iter().filter(|tickets| tickets[0] < tickets[other]).count();
            assert!(0 < ahead && ahead < runs.len(), "{what} run in one order at {lanes:?}");
        }
    }
}

#[test]
fn each_block_finds_shared_memory_poisoned() {
    let out = Probe::new("read_then_dirty_shared", Lanes::ThirtyTwo).blocks(3).run(384).unwrap();
    assert_eq!(out, [u32::from(POISON) * 0x1_0001; 384]);
    assert!(f32::from_bits(out[0]).is_nan());
    assert!(f16::from_bits(POISON).is_nan() && half::bf16::from_bits(POISON).is_nan());
}

#[test]
fn arithmetic_is_exact() {
    let mut rng = fastrand::Rng::with_seed(1);
    // Every f16, every tie between two, their neighbours, and anything else.
    let mut addends: Vec<u32> = (0..0x7c00)
        .flat_map(|bits| {
            let [low, high] = [bits, bits + 1].map(|h| f16::from_bits(h).to_f32().min(65536.0));
            [low, low.midpoint(high)].map(f32::to_bits)
        })
        .flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1, bits | 1 << 31])
        .collect();
    addends.extend([f32::INFINITY, f32::NEG_INFINITY, f32::MAX].map(f32::to_bits));
    addends.extend((0..10_000).map(|_| rng.u32(..)));
    let mut factor = || (rng.f32() * 4.0 - 2.0).to_bits();
    let input: Vec<[u32; 3]> = addends.iter().map(|&c| [factor(), factor(), c]).collect();

    let mut output = input.clone();
    let probe = Probe::new("arithmetic", Lanes::SixtyFour).n(input.len() as u64);
    probe.run_on(output.as_flattened_mut()).unwrap();

    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    for (i, (input, [fused, widened, narrowed])) in input.iter().zip(output).enumerate() {
        let [a, b, c] = input.map(f32::from_bits);
        assert!(same(f32::from_bits(fused), a.mul_add(b, c)), "{a} * {b} + {c}");
        assert!(same(f32::from_bits(widened), f16::from_bits(i as u16).to_f32()), "f16 {i:#x}");
        assert!(same(f16::from_bits(narrowed as u16).to_f32(), f16::from_f32(c).to_f32()), "{c:e}");
    }
}
