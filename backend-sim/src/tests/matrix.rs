//! The names of the kernels' `arch/matrix.h`, on each kind of matrix core.

use half::{bf16, f16};

use super::Probe;
use crate::matrix::MatrixCores::{self, Gfx11, Nvidia};
use crate::{POISON, Simulator};

const POISONED: u32 = POISON as u32 * 0x1_0001;

type Narrow = fn(f32) -> u16;

#[test]
fn a_product_of_small_integers_is_exact() {
    let mut rng = fastrand::Rng::with_seed(1);
    let values: Vec<f32> = (0..32 * 32 + 4 * 256).map(|_| rng.i8(-50..50).into()).collect();
    let (operands, before) = values.split_at(32 * 32);
    let rows = operands.as_chunks::<32>().0;
    let narrowers: [(_, Narrow); 2] = [
        ("product_bf16", |x| bf16::from_f32(x).to_bits()),
        ("product_f16", |x| f16::from_f32(x).to_bits()),
    ];
    for &cores in MatrixCores::ALL {
        for (name, narrow) in narrowers {
            let pack =
                |&[low, high]: &[f32; 2]| u32::from(narrow(high)) << 16 | u32::from(narrow(low));
            let pairs = operands.as_chunks().0.iter().map(pack);
            let data: Vec<_> = pairs.chain(before.iter().map(|x| x.to_bits())).collect();
            let data = Probe::on(name, cores).run_aligned(&data).unwrap();
            for place in 0..128 / cores.lanes() as usize * 256 {
                let terms = rows[place % 16].iter().zip(rows[16 + place / 16 % 16]);
                let expected = before[place] + terms.map(|(a, b)| a * b).sum::<f32>();
                assert_eq!(f32::from_bits(data[512 + place]), expected, "{name} on {cores:?}");
            }
        }
    }
}

#[test]
fn both_halves_of_a_gfx11_wave_must_agree() {
    for &cores in MatrixCores::ALL {
        let sums = Probe::on("uneven_product", cores).n(16).run(128).unwrap();
        assert_eq!(f32::from_bits(sums[0]).is_nan(), cores == Gfx11, "{cores:?}");
    }
}

#[test]
fn a_product_that_one_lane_skips() {
    for &cores in MatrixCores::ALL {
        let message = Probe::on("partial_product", cores).n(95).run(0).unwrap_err().to_string();
        assert!(message.contains("threads 64-94 in multiply_add at matrix_probes.h:"), "{message}");
        assert!(message.contains("threads 95 exited"), "{message}");
    }
}

#[test]
fn a_copy_lands_at_the_wait_that_covers_it() {
    for (pending, expected) in [
        (0, [7, 0, 7, POISONED]),
        (2, [7, 0, POISONED, POISONED]),
        (3, [7, POISONED, POISONED, POISONED]),
        (9, [POISONED; 4]),
    ] {
        let seen = Probe::on("copies", Nvidia).n(pending).run_aligned(&[7; 16]).unwrap();
        assert_eq!(seen, expected.map(|word| [word; 4]).as_flattened(), "{pending} pending");
    }
}

#[test]
fn a_wait_covers_only_the_threads_own_copies() {
    let poisoned = |n| {
        let seen = Probe::on("neighbours_copy", Nvidia).n(n).run_aligned(&[7; 640]).unwrap();
        seen.iter().filter(|&&word| word == POISONED).count()
    };
    assert_eq!(poisoned(0), 0);
    #[cfg(not(sanitizer = "thread"))]
    assert_eq!(poisoned(1), 64);
}

#[test]
fn what_a_card_would_not_do_is_refused() {
    for probe in [
        Probe::on("product_bf16", Nvidia).n(8),
        Probe::on("copies", Gfx11),
        Probe::on("packing", Nvidia).n(0x0080),
    ] {
        let message = probe.run_aligned(&[0; 1536]).unwrap_err().to_string();
        assert!(
            message.contains("with a misaligned or invalid operand at matrix_probes.h:"),
            "{message}"
        );
    }
}

#[test]
fn pairs_round_to_even_and_bytes_are_picked() {
    for (low, high) in [(1.0 + 1.0 / 256.0, -1.0 - 3.0 / 256.0), (1.0 + 3.0 / 2048.0, f32::MAX)] {
        let data = [f32::to_bits(low), high.to_bits(), 0, 0, 0];
        let data = Probe::on("packing", Nvidia).n(0x2705).run_aligned(&data).unwrap();
        let pair = |narrow: Narrow| u32::from(narrow(high)) << 16 | u32::from(narrow(low));
        let pairs = [pair(|x| bf16::from_f32(x).to_bits()), pair(|x| f16::from_f32(x).to_bits())];
        assert_eq!(data[2..], [pairs[0], pairs[1], 0x2277_0055]);
    }
}

#[test]
fn a_device_reports_the_target_of_its_cores() {
    use moeity_kernels::Device;
    for &cores in MatrixCores::ALL {
        let settings = Simulator::new(crate::Lanes::SixtyFour).matrix_cores(cores);
        let target = crate::device::SimulatedDevice::new(settings).target();
        assert_eq!((MatrixCores::of(target), target.lanes()), (cores, cores.lanes() as u32));
    }
}
