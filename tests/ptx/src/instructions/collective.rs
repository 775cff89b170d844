//! Instructions that a warp's lanes execute together. The last operand is the mask of members.

use std::array;

use super::{Action, Step, Type, reduction, step};
use crate::Result;
use crate::operands::Operands;
use crate::registers::{LANES, Mask, Row, has, lanes_of, lanes_where, true_lanes};

pub fn decode(opcode: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    let kind = opcode.last().and_then(|kind| Type::integer(kind));
    let step = match (opcode, kind) {
        (["bar", "warp", "sync"], _) => step(|_| Ok(())),
        (["shfl", "sync", "up", "b32"], _) => {
            shuffle(o, |lane, b, _, limit| lane.checked_sub(b).filter(|&source| source >= limit))?
        }
        (["shfl", "sync", "down", "b32"], _) => {
            shuffle(o, |lane, b, _, limit| up_to(limit, lane + b))?
        }
        (["shfl", "sync", "bfly", "b32"], _) => {
            shuffle(o, |lane, b, _, limit| up_to(limit, lane ^ b))?
        }
        (["shfl", "sync", "idx", "b32"], _) => {
            shuffle(o, |lane, b, segment, limit| up_to(limit, lane & segment | b & !segment))?
        }
        (["vote", "sync", "ballot", "b32"], _) => vote(o, |ayes, _| ayes.into())?,
        (["vote", "sync", "any", "pred"], _) => vote(o, |ayes, _| (ayes != 0).into())?,
        (["vote", "sync", "all", "pred"], _) => vote(o, |ayes, all| (ayes == all).into())?,
        (["match", "any", "sync", _], Some(t)) => across(o, move |row, members| {
            row.map(|own| (members & lanes_where(row, |other| t.key(other) == t.key(own))).into())
        })?,
        (["redux", "sync", operation, _], Some(t)) => {
            let Some(operation) = reduction(operation) else { return Ok(None) };
            across(o, move |row, members| {
                let all = lanes_of(members).map(|lane| row[lane]).reduce(|a, b| operation(t, a, b));
                [all.unwrap_or_default(); LANES]
            })?
        }
        _ => return Ok(None),
    };
    Ok(Some(Action::Collective { members: o.source()?, step }))
}

/// `d, a`, where `d` comes from all the members' `a`.
fn across(
    o: &mut Operands<'_>,
    function: impl Fn(&Row, Mask) -> Row + Send + Sync + 'static,
) -> Result<Step> {
    let (target, source) = (o.target()?, o.source()?);
    Ok(step(move |mut warp| {
        warp.write(target, &function(warp.registers.read(&source), warp.lanes));
        Ok(())
    }))
}

/// `count` takes the members whose predicate is true, and all the members.
fn vote(o: &mut Operands<'_>, count: fn(Mask, Mask) -> u64) -> Result<Step> {
    across(o, move |row, members| [count(true_lanes(row) & members, members); LANES])
}

fn up_to(limit: usize, source: usize) -> Option<usize> {
    (source <= limit).then_some(source)
}

/// `d|p, a, b, c`. From the lane, `b`, the mask of its segment and the segment's limit, `choose`
/// gives the lane to read. One that is out of range reads itself.
fn shuffle(
    o: &mut Operands<'_>,
    choose: impl Fn(usize, usize, usize, usize) -> Option<usize> + Send + Sync + 'static,
) -> Result<Step> {
    let ([target, in_range], sources) = (o.target_and_predicate()?, o.sources::<3>()?);
    Ok(step(move |mut warp| {
        let [a, b, c] = sources.each_ref().map(|source| warp.registers.read(source));
        let chosen: [_; LANES] = array::from_fn(|lane| {
            let [b, clamp, segment] = [b[lane], c[lane], c[lane] >> 8].map(|x| x as usize % LANES);
            choose(lane, b, segment, lane & segment | clamp & !segment)
        });
        let source = |lane: usize| chosen[lane].unwrap_or(lane);
        if let Some(lane) = lanes_of(warp.lanes).find(|&lane| !has(warp.lanes, source(lane))) {
            return Err(format!("lane {lane} reads lane {}, which is not a member", source(lane)));
        }
        warp.write(target, &array::from_fn(|lane| a[source(lane)]));
        warp.write(in_range, &chosen.map(|source| source.is_some().into()));
        Ok(())
    }))
}
