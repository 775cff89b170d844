//! `cp.async`. A copy spoils its destination at once and lands as late as it may, so that both an
//! early reuse and a missing wait show.

use std::array;

use super::access::HINTS;
use super::{Action, Executing, Step, step};
use crate::Result;
use crate::memory::{Space, Use};
use crate::operands::Operands;
use crate::registers::{LANES, Mask, Row, Source, UNDEFINED, has, lanes_of, lanes_where};

/// The copies of a warp's lanes that have not landed.
#[derive(Default)]
pub struct Copies {
    /// The groups that each lane has committed.
    groups: [u64; LANES],
    pending: Vec<Pending>,
}

struct Pending {
    lane: usize,
    group: u64,
    to: u32,
    bytes: usize,
    data: [[u8; 4]; 4],
}

/// `modifiers` follow `cp.async`.
pub fn decode(modifiers: &[&str], o: &mut Operands<'_>) -> Result<Option<Action>> {
    Ok(Some(Action::Compute(match *modifiers {
        ["ca" | "cg", "shared" | "shared::cta", "global", ref hints @ ..]
            if hints.iter().all(|hint| HINTS.contains(hint)) =>
        {
            start(o)?
        }
        ["commit_group"] => step(|mut warp| {
            commit(&mut warp);
            Ok(())
        }),
        ["wait_group"] => {
            let latest = o.constant()?;
            step(move |mut warp| {
                land_all_but(latest, &mut warp);
                Ok(())
            })
        }
        ["wait_all"] => step(|mut warp| {
            commit(&mut warp);
            land_all_but(0, &mut warp);
            Ok(())
        }),
        _ => return Ok(None),
    })))
}

/// `[to], [from], bytes`, and perhaps how many of them to read. The rest are zeros.
fn start(o: &mut Operands<'_>) -> Result<Step> {
    let (to, from, bytes) = (o.address(Space::Shared)?, o.address(Space::Global)?, o.constant()?);
    let wanted = match o.peek(0) {
        "" => Source::constant(bytes),
        predicate if predicate.starts_with("%p") => {
            return Err(format!("unknown operand {predicate}"));
        }
        _ => o.source()?,
    };
    let words = bytes as usize / 4;
    Ok(step(move |Executing { lanes, registers, block, copies }| {
        let [targets, sources, wanted] =
            [&to.base, &from.base, &wanted].map(|it| registers.read(it));
        let wanting = |bytes| lanes & lanes_where(wanted, |it| u64::from(it as u32) == bytes);
        let reading: Mask = wanting(bytes);
        if let Some(lane) = lanes_of(lanes & !reading & !wanting(0)).next() {
            return Err(format!("lane {lane} reads neither all of a copy nor none"));
        }
        let reached = block.memory.reach(&from, sources, reading, bytes, Use::Load)?;
        let read: [Row; 4] =
            array::from_fn(|word| if word < words { reached.load(word, 4) } else { [0; LANES] });
        let reached = block.memory.reach(&to, targets, lanes, bytes, Use::Store)?;
        (0..words).for_each(|word| reached.store(word, 4, &[UNDEFINED; LANES]));
        copies.pending.extend(lanes_of(lanes).map(|lane| Pending {
            lane,
            group: copies.groups[lane],
            to: targets[lane].wrapping_add(to.offset) as u32,
            bytes: bytes as usize,
            data: array::from_fn(|word| (read[word][lane] as u32).to_le_bytes()),
        }));
        Ok(())
    }))
}

fn commit(warp: &mut Executing<'_, '_>) {
    lanes_of(warp.lanes).for_each(|lane| warp.copies.groups[lane] += 1);
}

fn land_all_but(latest: u64, warp: &mut Executing<'_, '_>) {
    let Copies { groups, pending } = warp.copies;
    let is_due =
        |copy: &mut Pending| has(warp.lanes, copy.lane) && copy.group + latest < groups[copy.lane];
    for Pending { to, bytes, data, .. } in pending.extract_if(.., is_due) {
        warp.block.memory.write_shared(to as usize, &data.as_flattened()[..bytes]);
    }
}
