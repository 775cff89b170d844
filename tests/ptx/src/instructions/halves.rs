//! Arithmetic on f16 and bf16, alone or in pairs. As on f32, a sum that may be fused is unknown.

use half::{bf16, f16};

use super::convert::{to_bf16, to_f16};
use super::{Action, lanewise};
use crate::Result;
use crate::operands::Operands;

pub fn decode(name: &[&str], kind: &str, o: &mut Operands<'_>) -> Result<Option<Action>> {
    let is_f16 = kind.starts_with("f16");
    // A single value's upper half means nothing, so it is treated as a pair.
    match *name {
        ["add", "rn"] => pairs(is_f16, o, |[a, b]| [a, 1.0, b]),
        ["sub", "rn"] => pairs(is_f16, o, |[a, b]| [a, 1.0, -b]),
        ["mul", "rn"] => pairs(is_f16, o, |[a, b]| [a, b, -0.0]),
        ["fma", "rn"] => pairs(is_f16, o, |[a, b, c]| [a, b, c]),
        ["neg"] => pairs(is_f16, o, |[a]| [a, -1.0, -0.0]),
        _ => Ok(None),
    }
}

/// `terms` gives the operands of the fused multiply-add that the instruction amounts to.
fn pairs<const N: usize>(
    is_f16: bool,
    o: &mut Operands<'_>,
    terms: impl Fn([f64; N]) -> [f64; 3] + Send + Sync + 'static,
) -> Result<Option<Action>> {
    let one = move |values: [u64; N]| {
        let widen = |x: u64| match is_f16 {
            true => f16::from_bits(x as u16).to_f64(),
            false => bf16::from_bits(x as u16).to_f64(),
        };
        let sum = fused_to_odd(terms(values.map(widen))).to_bits().into();
        if is_f16 { to_f16(sum) } else { to_bf16(sum) }
    };
    lanewise(o, move |values| one(values) | one(values.map(|x| x >> 16)) << 16)
}

/// `a b + c`, whose last bit is set if it is inexact, so that narrowing it rounds only once.
fn fused_to_odd([a, b, c]: [f64; 3]) -> f32 {
    let product = a * b;
    let sum = product + c;
    let from_c = sum - product;
    let nearest = sum as f32;
    let missing = (sum - f64::from(nearest)) + ((product - (sum - from_c)) + (c - from_c));
    if !nearest.is_finite() || missing == 0.0 || nearest.to_bits() & 1 == 1 {
        nearest
    } else if missing > 0.0 {
        nearest.next_up()
    } else {
        nearest.next_down()
    }
}
