//! `cvt`, whose last two modifiers are the types of its result and of its source.

use half::{bf16, f16};

use super::float::{bits, float};
use super::{Action, Type, lanewise};
use crate::Result;
use crate::operands::Operands;

/// The NaN that narrowing makes, in both 16-bit formats.
const CANONICAL_NAN: u64 = 0x7fff;

pub fn to_f16(a: u64) -> u64 {
    if float(a).is_nan() { CANONICAL_NAN } else { f16::from_f32(float(a)).to_bits().into() }
}

pub fn to_bf16(a: u64) -> u64 {
    if float(a).is_nan() { CANONICAL_NAN } else { bf16::from_f32(float(a)).to_bits().into() }
}

/// E4M3's bits in f16's places are 2^-8 of its value.
fn e4m3_to_f16(code: u64) -> u64 {
    if code & 0x7f == 0x7f {
        return CANONICAL_NAN;
    }
    let scaled = f16::from_bits(((code & 0x80) << 8 | (code & 0x7f) << 7) as u16);
    f16::from_f32(scaled.to_f32() * 256.0).to_bits().into()
}

pub fn decode(modifiers: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    let [mode @ .., to, from] = modifiers else { return Ok(None) };
    match (mode, Type::integer(to), Type::integer(from)) {
        ([], Some(to), Some(from)) => lanewise(o, move |[a]| to.extend(from.extend(a))),
        (["sat"], Some(to), Some(from)) => lanewise(o, move |[a]| to.saturate(from.value(a))),
        (["rn"], None, Some(from)) if *to == "f32" => {
            lanewise(o, move |[a]| bits(from.value(a) as f32))
        }
        _ => from_float(modifiers, o),
    }
}

fn from_float(modifiers: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    match *modifiers {
        ["f32", "f16"] => lanewise(o, |[a]| bits(f16::from_bits(a as u16).to_f32())),
        ["f32", "bf16"] => lanewise(o, |[a]| bits(bf16::from_bits(a as u16).to_f32())),
        ["rn", "f16", "f32"] => lanewise(o, |[a]| to_f16(a)),
        ["rn", "bf16", "f32"] => lanewise(o, |[a]| to_bf16(a)),
        ["rn", "f16x2", "f32"] => lanewise(o, |[a, b]| to_f16(a) << 16 | to_f16(b)),
        ["rn", "bf16x2", "f32"] => lanewise(o, |[a, b]| to_bf16(a) << 16 | to_bf16(b)),
        ["rn", "f16x2", "e4m3x2"] => lanewise(o, |[a]| e4m3_to_f16(a >> 8) << 16 | e4m3_to_f16(a)),
        [mode, to, "f32"] => {
            let round = match mode {
                "rni" => f32::round_ties_even,
                "rzi" => f32::trunc,
                "rmi" => f32::floor,
                "rpi" => f32::ceil,
                _ => return Ok(None),
            };
            match Type::integer(to) {
                Some(to) => lanewise(o, move |[a]| match round(float(a)) {
                    x if x.is_nan() && to.bits == 64 => 1 << 63,
                    x => to.saturate(x as i128),
                }),
                None if to == "f32" => lanewise(o, move |[a]| bits(round(float(a)))),
                None => Ok(None),
            }
        }
        _ => Ok(None),
    }
}
