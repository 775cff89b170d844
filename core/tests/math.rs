//! The error bounds that `docs/numerics.md` states, measured against f64.

use moeity_core::math;

/// A function, the f64 one that it follows, and the largest error over its domain.
struct Claim {
    name: &'static str,
    ours: fn(f32) -> f32,
    exact: fn(f64) -> f64,
    domain: [f32; 2],
    ulps: f64,
}

const CLAIMS: [Claim; 4] = [
    Claim { name: "exp", ours: math::exp, exact: f64::exp, domain: [-110.0, 88.7], ulps: 0.94 },
    Claim {
        name: "log1p",
        ours: math::log1p,
        exact: f64::ln_1p,
        domain: [0.0, f32::MAX],
        ulps: 0.9,
    },
    Claim {
        name: "sigmoid",
        ours: math::sigmoid,
        exact: |x| 1.0 / (1.0 + (-x).exp()),
        domain: [-110.0, 110.0],
        ulps: 2.41,
    },
    // Lower down the softplus is subnormal, and has lost bits before its root is taken.
    Claim {
        name: "sqrt_softplus",
        ours: math::sqrt_softplus,
        exact: |x| x.exp().ln_1p().sqrt(),
        domain: [-87.0, 110.0],
        ulps: 1.32,
    },
];

/// The spacing of f32 at `value`.
fn ulp(value: f64) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let power = f64::from_bits(value.to_bits() & EXPONENT);
    power.max(f32::MIN_POSITIVE.into()) * f64::from(f32::EPSILON)
}

/// Checks every `step`-th bit pattern that is in the domain.
fn check_every(step: usize) {
    for Claim { name, ours, exact, domain: [low, high], ulps } in CLAIMS {
        let (mut worst, mut at) = (0.0, 0.0);
        let inputs = (0..=u32::MAX).step_by(step).map(f32::from_bits);
        for x in inputs.filter(|x| (low..=high).contains(x)) {
            let exact = exact(x.into());
            let error = (f64::from(ours(x)) - exact).abs() / ulp(exact);
            assert!(error <= ulps, "{name}({x:e}) is off by {error} ulp");
            if error > worst {
                (worst, at) = (error, x);
            }
        }
        println!("{name}: at most {worst:.4} ulp, at {at:e}");
    }
}

#[test]
fn a_sample_is_within_the_bounds() {
    check_every(1021);
}

#[test]
#[ignore = "takes minutes"]
fn every_f32_is_within_the_bounds() {
    check_every(1);
}

#[test]
fn the_docs_state_these_bounds() {
    let page = std::fs::read_to_string("../docs/numerics.md").unwrap();
    for Claim { name, ulps, .. } in CLAIMS {
        let row = page.lines().find(|line| line.starts_with(&format!("| `{name}` |"))).unwrap();
        assert!(row.ends_with(&format!("| {ulps:.2} |")), "{row}");
    }
}

#[test]
fn the_ends_are_exact() {
    for (x, expected) in [(0.0, 1.0), (-0.0, 1.0), (-104.0, 0.0), (88.73, f32::INFINITY)] {
        assert_eq!(math::exp(x), expected, "exp({x})");
    }
    for huge in [110.0, 1e10, f32::MAX, f32::INFINITY] {
        assert_eq!([math::exp(-huge), math::exp(huge)], [0.0, f32::INFINITY], "±{huge}");
        assert_eq!([math::sigmoid(-huge), math::sigmoid(huge)], [0.0, 1.0], "±{huge}");
        assert_eq!([math::sqrt_softplus(-huge), math::sqrt_softplus(huge)], [0.0, huge.sqrt()]);
    }
    assert_eq!([math::log1p(0.0), math::log1p(1e-45), math::sigmoid(0.0)], [0.0, 1e-45, 0.5]);
    assert!(math::exp(f32::NAN).is_nan() && math::sigmoid(f32::NAN).is_nan());
}

#[test]
fn a_sum_is_interleaved_and_then_folded() {
    let big = 2_f32.powi(24);
    let sum_with_ones_at = |places: [usize; 2]| {
        math::sum((0..96).map(|i| if i == 0 { big } else { f32::from(places.contains(&i)) }))
    };
    // A one is lost if it meets the large value alone, and kept if it has met the other one first.
    assert_eq!(sum_with_ones_at([32, 64]), big);
    assert_eq!(sum_with_ones_at([16, 8]), big);
    assert_eq!(sum_with_ones_at([1, 2]), big);
    assert_eq!(sum_with_ones_at([16, 48]), big + 2.0);
    assert_eq!(sum_with_ones_at([1, 3]), big + 2.0);
}
