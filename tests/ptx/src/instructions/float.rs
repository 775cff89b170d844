//! Arithmetic and comparisons on f32.
//!
//! Only what is exactly defined is here. `.approx` and `.ftz` are unknown, and so are `add` and
//! `mul` without `.rn`, which ptxas may fuse.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::{Action, lanewise};
use crate::Result;
use crate::operands::Operands;

/// The one NaN that the hardware's arithmetic makes.
const CANONICAL_NAN: u32 = 0x7fff_ffff;

pub fn float(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

pub fn bits(x: f32) -> u64 {
    (if x.is_nan() { CANONICAL_NAN } else { x.to_bits() }).into()
}

fn arithmetic<const N: usize>(
    operands: &mut Operands<'_>,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Result<Option<Action>> {
    lanewise(operands, move |values| bits(function(values.map(float))))
}

pub fn decode(name: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    match *name {
        ["add", "rn"] => arithmetic(o, |[a, b]| a + b),
        ["sub", "rn"] => arithmetic(o, |[a, b]| a - b),
        ["mul", "rn"] => arithmetic(o, |[a, b]| a * b),
        ["div", "rn"] => arithmetic(o, |[a, b]| a / b),
        ["fma", "rn"] => arithmetic(o, |[a, b, c]| a.mul_add(b, c)),
        ["rcp", "rn"] => arithmetic(o, |[a]| 1.0 / a),
        ["sqrt", "rn"] => arithmetic(o, |[a]| a.sqrt()),
        ["neg"] => arithmetic(o, |[a]| -a),
        ["abs"] => arithmetic(o, |[a]| a.abs()),
        ["copysign"] => lanewise(o, |[a, b]| float(b).copysign(float(a)).to_bits().into()),
        [end @ ("min" | "max"), ref nan @ ..] if matches!(nan, [] | ["NaN"]) => {
            let (wanted, keeps_nan) = (if end == "min" { Less } else { Greater }, !nan.is_empty());
            // Unlike `f32::min`, this orders the zeros.
            arithmetic(o, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) if a.total_cmp(&b) == wanted => a,
                (true, _) if keeps_nan => a,
                (_, true) if !keeps_nan => a,
                _ => b,
            })
        }
        ["setp", test] => {
            let (ordered, unordered) = match test {
                "num" | "nan" => (test, test == "nan"),
                _ => (test.strip_suffix('u').unwrap_or(test), test.ends_with('u')),
            };
            let holds_if: &[_] = match ordered {
                "eq" => &[Equal],
                "ne" => &[Less, Greater],
                "lt" => &[Less],
                "le" => &[Less, Equal],
                "gt" => &[Greater],
                "ge" => &[Greater, Equal],
                "num" => &[Less, Equal, Greater],
                "nan" => &[],
                _ => return Ok(None),
            };
            lanewise(o, move |[a, b]| {
                let order = float(a).partial_cmp(&float(b));
                order.map_or(unordered, |order| holds_if.contains(&order)).into()
            })
        }
        _ => Ok(None),
    }
}
