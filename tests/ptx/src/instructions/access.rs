//! Loads, stores, atomics and fences.

use std::array;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::{Action, Step, Type, lanewise, nothing, reduction, step};
use crate::Result;
use crate::memory::{Space, Use};
use crate::operands::Operands;

/// They change no result.
pub const HINTS: &[&str] = &[
    "weak",
    "nc",
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "L1::no_allocate",
    "L1::evict_normal",
    "L1::evict_unchanged",
    "L1::evict_first",
    "L1::evict_last",
    "L2::evict_normal",
    "L2::evict_first",
    "L2::evict_last",
    "L2::64B",
    "L2::128B",
    "L2::256B",
];

/// Orderings and scopes. Each gets the host's strongest fence, so one that is too weak does not show.
const ORDERINGS: &[&str] =
    &["volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys"];

pub fn decode(opcode: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    let (mut space, mut is_ordered, mut rest) = (Space::Generic, false, Vec::new());
    for &word in opcode {
        match word {
            "global" => space = Space::Global,
            "shared" | "shared::cta" => space = Space::Shared,
            "param" => space = Space::Parameter,
            _ if ORDERINGS.contains(&word) => is_ordered = true,
            _ if HINTS.contains(&word) => {}
            // The operand tells a vector's length.
            "v2" | "v4" | "v8" => {}
            _ => rest.push(word),
        }
    }
    let (window, kind) = (space.window(), rest.last().and_then(|kind| Type::any(kind)));
    Ok(Some(match (&rest[..], kind) {
        (["ld", _], Some(t)) if is_ordered => Action::Poll(fenced(load(t, space, o)?)),
        (["ld", _], Some(t)) => Action::Compute(load(t, space, o)?),
        (["st", _], Some(t)) if is_ordered => Action::Compute(fenced(store(t, space, o)?)),
        (["st", _], Some(t)) => Action::Compute(store(t, space, o)?),
        (&[name @ ("atom" | "red"), operation, kind], _) => {
            return atomic(name, operation, kind, space, o);
        }
        (["fence" | "membar"], _) => Action::Compute(fenced(step(|_| Ok(())))),
        (["prefetch"] | ["prefetch", "L1" | "L2"], _) => o.address(space).map(|_| nothing())?,
        (["cvta", "u64"], _) => return lanewise(o, move |[a]| a.wrapping_add(window)),
        (["cvta", "to", "u64"], _) => return lanewise(o, move |[a]| a.wrapping_sub(window)),
        _ => return Ok(None),
    }))
}

fn fenced(access: Step) -> Step {
    step(move |warp| {
        fence(SeqCst);
        access(warp).inspect(|()| fence(SeqCst))
    })
}

fn load(t: Type, space: Space, o: &mut Operands<'_>) -> Result<Step> {
    let (targets, address) = (o.target_vector()?, o.address(space)?);
    Ok(step(move |warp| {
        let (bases, bytes) = (warp.registers.read(&address.base), t.bytes() * targets.len() as u64);
        let reached = warp.block.memory.reach(&address, bases, warp.lanes, bytes, Use::Load)?;
        for (index, &target) in targets.iter().enumerate() {
            let loaded = reached.load(index, t.bytes());
            warp.registers.write(
                target,
                warp.lanes,
                &array::from_fn(|lane| t.extend(loaded[lane])),
            );
        }
        Ok(())
    }))
}

fn store(t: Type, space: Space, o: &mut Operands<'_>) -> Result<Step> {
    let (address, values) = (o.address(space)?, o.source_vector()?);
    Ok(step(move |warp| {
        let (bases, bytes) = (warp.registers.read(&address.base), t.bytes() * values.len() as u64);
        let reached = warp.block.memory.reach(&address, bases, warp.lanes, bytes, Use::Store)?;
        for (index, value) in values.iter().enumerate() {
            reached.store(index, t.bytes(), warp.registers.read(value));
        }
        Ok(())
    }))
}

/// `atom` returns what it found, and `red` does not.
fn atomic(
    name: &str,
    operation: &str,
    kind: &str,
    space: Space,
    o: &mut Operands<'_>,
) -> Result<Option<Action>> {
    let (Some(t), Some(operation)) = (Type::integer(kind), reduction(operation)) else {
        return Ok(None);
    };
    let target = (name == "atom").then(|| o.target()).transpose()?;
    let (address, value) = (o.address(space)?, o.source()?);
    Ok(Some(Action::Compute(step(move |mut warp| {
        let [bases, values] = [&address.base, &value].map(|source| warp.registers.read(source));
        let reached =
            warp.block.memory.reach(&address, bases, warp.lanes, t.bytes(), Use::Store)?;
        let found = reached.update(|lane, old| operation(t, old, values[lane]));
        target.into_iter().for_each(|target| warp.write(target, &found));
        Ok(())
    }))))
}
