//! `selp`, and `mov`, which also packs and unpacks vectors.

use std::array;

use super::{Action, Type, lanewise, step};
use crate::Result;
use crate::operands::Operands;
use crate::registers::LANES;

pub fn decode(name: &str, kind: &str, o: &mut Operands<'_>) -> Result<Option<Action>> {
    let Some(t) = Type::any(kind) else { return Ok(None) };
    let step = match (name, o.peek(0), o.peek(1)) {
        ("selp", ..) => return lanewise(o, |[a, b, c]| if c & 1 != 0 { a } else { b }),
        (_, _, "%globaltimer") => {
            let (target, _) = (o.target()?, o.text()?);
            step(move |mut warp| {
                warp.write(target, &[warp.block.read_clock(); LANES]);
                Ok(())
            })
        }
        (_, parts, _) if parts.starts_with('{') => {
            let (parts, whole) = (o.target_vector()?, o.source()?);
            let bits = t.bits as usize / parts.len();
            step(move |mut warp| {
                let whole = *warp.registers.read(&whole);
                for (index, &part) in parts.iter().enumerate() {
                    warp.write(part, &array::from_fn(|lane| whole[lane] >> (index * bits)));
                }
                Ok(())
            })
        }
        (_, _, parts) if parts.starts_with('{') => {
            let (target, parts) = (o.target()?, o.source_vector()?);
            let bits = t.bits / parts.len() as u32;
            step(move |mut warp| {
                let whole = parts.iter().rfold([0; LANES], |above, part| {
                    let part = warp.registers.read(part);
                    array::from_fn(|lane| above[lane] << bits | part[lane] & ((1 << bits) - 1))
                });
                warp.write(target, &whole);
                Ok(())
            })
        }
        // As a predicate, every constant but 0 is true.
        (_, _, value) if kind == "pred" && value.parse::<i64>().is_ok() => {
            return lanewise(o, |[a]| (a != 0).into());
        }
        _ => return lanewise(o, |[a]| a),
    };
    Ok(Some(Action::Compute(step)))
}
