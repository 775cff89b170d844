//! NVIDIA's rules for adding products.

use half::{bf16, f16};

use crate::matrix::Accumulation::{self, Ampere, Hopper, Sequential};

fn narrow(is_f16: bool, x: f32) -> u16 {
    if is_f16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() }
}

/// `sum` and the products of some pairs, as one entry of a tile.
fn dot(rule: Accumulation, is_f16: bool, sum: f32, pairs: &[(f32, f32)]) -> f32 {
    let (mut a, mut b, mut sums) = ([[0; 16]; 16], [[0; 16]], [[sum; 16]]);
    for (k, &(x, y)) in pairs.iter().enumerate() {
        (a[k][3], b[0][k]) = (narrow(is_f16, x), narrow(is_f16, y));
    }
    rule.multiply_add(is_f16, &a, &b, &mut sums);
    sums[0][3]
}

fn two(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

#[test]
fn terms_are_cut_below_the_largest_and_the_sum_towards_zero() {
    let small = |exponent: i32| (two(-13), two(exponent + 13));
    let cancelled = [(1.5, 1.5), (-1.5, 1.5), small(-25)];
    let late = [&[(-1.0, 1.0)][..], &[(0.0, 0.0); 7], &[small(-26)]].concat();
    let cases: [(_, &[_], _); 6] = [
        (1.0, &[small(-24); 4], [1.0 + two(-22), 1.0 + two(-22), 1.0]),
        (1.0, &[small(-25); 4], [1.0, 1.0 + two(-23), 1.0]),
        (1.0, &[small(-26); 16], [1.0; 3]),
        (-1.0, &[small(-25)], [-1.0, two(-24) - 1.0, -1.0]),
        // The exponent of 2.25 counts as that of its factors.
        (0.0, &cancelled, [0.0, two(-25), two(-25)]),
        // The second eight are aligned anew.
        (1.0, &late, [two(-26), 0.0, two(-26)]),
    ];
    for (sum, pairs, expected) in cases {
        for is_f16 in [false, true] {
            let found = [Ampere, Hopper, Sequential].map(|rule| dot(rule, is_f16, sum, pairs));
            assert_eq!(found, expected, "{sum} and {pairs:?}");
        }
    }
}

#[test]
fn extreme_values() {
    let (nan, infinity) = (f32::from_bits(0x7fff_ffff), f32::INFINITY);
    let cases: [(_, _, &[_], _); 8] = [
        (true, 1.0, &[(infinity, 0.0)], nan),
        (true, 1.0, &[(0.0, f32::NAN)], nan),
        (true, infinity, &[(infinity, -1.0)], nan),
        (true, 1.0, &[(infinity, -1.0)], -infinity),
        (true, 0.0, &[(two(-24), -two(-24))], -two(-48)),
        (false, 0.0, &[(two(100), two(100))], infinity),
        (false, 0.0, &[(two(100), two(100)), (two(100), -two(100))], 0.0),
        (false, 0.0, &[(1.75 * two(-100), two(-49))], two(-149)),
    ];
    for (is_f16, sum, pairs, expected) in cases {
        for rule in [Ampere, Hopper] {
            assert_eq!(dot(rule, is_f16, sum, pairs).to_bits(), expected.to_bits(), "{pairs:?}");
        }
    }
}

/// An infinity in one row takes the whole tile off the fast path.
#[test]
fn a_sum_does_not_depend_on_the_other_rows() {
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..4000 {
        let (rule, is_f16) = ([Ampere, Hopper][round % 2], round / 2 % 2 == 0);
        let limit = if is_f16 { 15 } else { 46 };
        let (centre, spread) = (rng.i32(-limit - 8..=limit), rng.i32(0..20));
        // Some rounds have only the largest significands, with one sign.
        let (is_full, zeros) = (rng.u8(..8) == 0, rng.u8(..=8));
        let mut draw = |times: i32| match rng.u8(..8) {
            _ if is_full => 1.99 * two(times * centre),
            choice if choice < zeros => [0.0, -0.0][rng.usize(..2)],
            _ => (rng.f32() * 4.0 - 2.0) * two(times * (centre - rng.i32(0..=spread))),
        };
        let [mut a, b] =
            [(); 2].map(|()| [[(); 16]; 16].map(|row| row.map(|()| narrow(is_f16, draw(1)))));
        let mut fast = [[(); 16]; 16].map(|row| row.map(|()| draw(2)));
        let mut slow = fast;
        rule.multiply_add(is_f16, &a, &b, &mut fast);
        a[0][0] = narrow(is_f16, f32::INFINITY);
        rule.multiply_add(is_f16, &a, &b, &mut slow);
        let others = |sums: [[f32; 16]; 16]| sums.map(|[_, rest @ ..]| rest.map(f32::to_bits));
        assert_eq!(others(fast), others(slow), "round {round}");
    }
}
