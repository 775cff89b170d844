//! Arithmetic, logic and comparisons on integers and predicates.

use super::{Action, Type, lanewise};
use crate::Result;
use crate::operands::Operands;
use crate::registers::UNDEFINED;

pub fn decode(name: &[&str], kind: &str, o: &mut Operands<'_>) -> Result<Option<Action>> {
    let Some(t) = Type::integer(kind) else { return Ok(None) };
    let high = move |a, b| (t.value(a).wrapping_mul(t.value(b)) >> t.bits) as u64;
    let wide = move |a, b| t.extend(a).wrapping_mul(t.extend(b));
    match *name {
        ["add"] => lanewise(o, |[a, b]| a.wrapping_add(b)),
        ["sub"] => lanewise(o, |[a, b]| a.wrapping_sub(b)),
        ["neg"] => lanewise(o, |[a]| a.wrapping_neg()),
        ["abs"] => lanewise(o, move |[a]| t.value(a).unsigned_abs() as u64),
        ["min"] => lanewise(o, move |[a, b]| t.min(a, b)),
        ["max"] => lanewise(o, move |[a, b]| t.max(a, b)),
        ["mul", "lo"] => lanewise(o, |[a, b]| a.wrapping_mul(b)),
        ["mul", "hi"] => lanewise(o, move |[a, b]| high(a, b)),
        ["mul", "wide"] => lanewise(o, move |[a, b]| wide(a, b)),
        ["mad", "lo"] => lanewise(o, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ["mad", "hi"] => lanewise(o, move |[a, b, c]| high(a, b).wrapping_add(c)),
        ["mad", "wide"] => lanewise(o, move |[a, b, c]| wide(a, b).wrapping_add(c)),
        ["div"] => lanewise(o, move |[a, b]| divide(t, a, b).unwrap_or(UNDEFINED)),
        ["rem"] => lanewise(o, move |[a, b]| {
            divide(t, a, b).map_or(UNDEFINED, |times| a.wrapping_sub(times.wrapping_mul(b)))
        }),

        ["and"] => lanewise(o, |[a, b]| a & b),
        ["or"] => lanewise(o, |[a, b]| a | b),
        ["xor"] => lanewise(o, |[a, b]| a ^ b),
        ["not"] => lanewise(o, |[a]| !a),
        ["lop3"] => lanewise(o, look_up),

        // A shift past the width moves every bit out.
        ["shl"] => lanewise(o, |[a, b]| a.unbounded_shl(b as u32)),
        ["shr"] if t.sign == 0 => lanewise(o, move |[a, b]| (a & t.mask).unbounded_shr(b as u32)),
        ["shr"] => lanewise(o, move |[a, b]| (t.extend(a) as i64).unbounded_shr(b as u32) as u64),
        ["shf", side @ ("l" | "r"), mode @ ("clamp" | "wrap")] => {
            let (is_left, clamps) = (side == "l", mode == "clamp");
            lanewise(o, move |[a, b, c]| {
                let by = if clamps { (c as u32).min(32) } else { c as u32 % 32 };
                if is_left { join(a, b) << by >> 32 } else { join(a, b) >> by }
            })
        }

        ["popc"] => lanewise(o, move |[a]| (a & t.mask).count_ones().into()),
        ["clz"] => lanewise(o, move |[a]| ((a & t.mask).leading_zeros() + t.bits - 64).into()),
        ["brev"] => lanewise(o, move |[a]| a.reverse_bits() >> (64 - t.bits)),
        ["bfind"] => lanewise(o, move |[a]| top_bit(t, a).unwrap_or(u32::MAX).into()),
        ["bfind", "shiftamt"] => {
            lanewise(o, move |[a]| top_bit(t, a).map_or(u32::MAX, |bit| t.bits - 1 - bit).into())
        }
        ["bfe"] => lanewise(o, move |[a, start, length]| extract(t, a, start as u8, length as u8)),
        ["bfi"] => lanewise(o, |[a, b, start, length]| {
            let place = |bits: u64| bits.unbounded_shl((start as u8).into());
            let field = place(low_bits(length as u8));
            b & !field | place(a) & field
        }),
        ["prmt"] => lanewise(o, permute),

        ["setp", "eq"] => lanewise(o, move |[a, b]| (t.key(a) == t.key(b)).into()),
        ["setp", "ne"] => lanewise(o, move |[a, b]| (t.key(a) != t.key(b)).into()),
        ["setp", "lt" | "lo"] => lanewise(o, move |[a, b]| (t.key(a) < t.key(b)).into()),
        ["setp", "le" | "ls"] => lanewise(o, move |[a, b]| (t.key(a) <= t.key(b)).into()),
        ["setp", "gt" | "hi"] => lanewise(o, move |[a, b]| (t.key(a) > t.key(b)).into()),
        ["setp", "ge" | "hs"] => lanewise(o, move |[a, b]| (t.key(a) >= t.key(b)).into()),
        _ => Ok(None),
    }
}

fn divide(t: Type, a: u64, b: u64) -> Option<u64> {
    match t.sign {
        0 => (a & t.mask).checked_div(b & t.mask),
        _ => t.value(a).checked_div(t.value(b)).map(|quotient| quotient as u64),
    }
}

/// Two 32-bit values as one of 64.
fn join(low: u64, high: u64) -> u64 {
    high << 32 | u64::from(low as u32)
}

fn low_bits(count: u8) -> u64 {
    !u64::MAX.unbounded_shl(count.into())
}

/// The highest bit that differs from the sign.
fn top_bit(t: Type, a: u64) -> Option<u32> {
    ((if a & t.sign != 0 { !a } else { a }) & t.mask).checked_ilog2()
}

/// A field that passes the top bit goes on with the sign.
fn extract(t: Type, a: u64, start: u8, length: u8) -> u64 {
    let (field, mask) = (t.value(a).unbounded_shr(start.into()), low_bits(length));
    let is_negative =
        t.sign != 0 && length != 0 && field.unbounded_shr(u32::from(length) - 1) & 1 != 0;
    if is_negative { field as u64 | !mask } else { field as u64 & mask }
}

/// Bit `4a + 2b + c` of the table is the result for those three bits.
fn look_up([a, b, c, table]: [u64; 4]) -> u64 {
    (0..8).filter(|entry| table >> entry & 1 != 0).fold(0, |result, entry| {
        let matching = |bits: u64, place: u32| if entry & place != 0 { bits } else { !bits };
        result | matching(a, 4) & matching(b, 2) & matching(c, 1)
    })
}

/// Each nibble of `selectors` picks one of eight bytes, or with its top bit that byte's sign.
fn permute([a, b, selectors]: [u64; 3]) -> u64 {
    (0..4).fold(0, |result, place| {
        let selector = selectors >> (4 * place);
        let byte = (join(a, b) >> (8 * (selector & 7))) as i8;
        let byte = if selector & 8 != 0 { byte >> 7 } else { byte };
        result | u64::from(byte as u8) << (8 * place)
    })
}
