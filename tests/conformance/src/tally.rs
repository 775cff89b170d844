//! What a recorder must hold, and where rows must go, straight from the contract.

use fastrand::Rng;
use moeity_core::{
    Counts, Pass, PassKind, Placement, Recording, Result, Spec, TokenRoutes, Topology,
};

/// Two layers in which a few experts take most spare slots, at times twice on a rank.
pub fn random_placement(
    rng: &mut Rng,
    experts: usize,
    ranks: usize,
    spare: usize,
) -> Result<Placement> {
    let divisors: Vec<_> = (1..=ranks).filter(|&nodes| ranks.is_multiple_of(nodes)).collect();
    let topology = Topology::new(ranks, (experts.div_ceil(ranks) + spare) * ranks)?
        .on_nodes(divisors[rng.usize(..divisors.len())])?;
    let mut row = || {
        let replicas = (experts..topology.slots())
            .map(|_| experts - 1 - rng.usize(..experts) * rng.usize(..2));
        let mut row: Vec<_> = (0..experts).chain(replicas).map(|expert| expert as u32).collect();
        rng.shuffle(&mut row);
        row
    };
    Placement::new(topology, experts, [row(), row()].concat())
}

/// The slots of `expert` in a row of a placement.
pub fn slots_of(row: &[u32], expert: usize) -> Vec<usize> {
    (0..row.len()).filter(|&slot| row[slot] as usize == expert).collect()
}

/// One recorded call.
pub struct Call {
    pub layer: usize,
    pub pass: u64,
    pub kind: PassKind,
    pub ids: Vec<i64>,
    /// Each id's slot.
    pub slots: Vec<Option<usize>>,
    /// The rank that computes each id's row, if this rank counts it.
    pub ranks: Vec<Option<usize>>,
}

/// The sizes of a recorder.
#[derive(Clone, Copy)]
pub struct Tally {
    pub spec: Spec,
    pub layers: usize,
    pub slots: usize,
    pub rank: usize,
    pub ranks: usize,
    pub passes: usize,
    pub tokens: usize,
}

impl Tally {
    pub fn of(&self, calls: &[Call]) -> Result<Recording> {
        let Self { spec, layers, slots, rank, ranks, .. } = *self;
        let mut recording = Recording::new(layers, spec.computed_experts(), slots, ranks)?;
        recording.ids_per_token = spec.ids_per_token();
        recording.totals = self.counts(calls.iter());
        for &to in calls.iter().flat_map(|call| call.ranks.iter().flatten()) {
            recording.traffic[rank * ranks + to] += 1;
        }
        let begun = calls.last().map_or(0, |call| call.pass + 1);
        recording.overwritten_passes = begun.saturating_sub(self.passes as u64);
        for number in recording.overwritten_passes..begun {
            let (mut pass, calls) =
                (Pass::default(), calls.iter().filter(|call| call.pass == number));
            (pass.number, pass.counts) = (number, self.counts(calls.clone()));
            pass.kind = calls.map(|call| call.kind).next().unwrap_or_default();
            recording.passes.push(pass);
        }
        if self.tokens > 0 {
            self.add_tokens(calls, &mut recording);
        }
        Ok(recording)
    }

    fn counts<'c, T: Copy + Default + From<u8> + std::ops::AddAssign>(
        &self,
        calls: impl Iterator<Item = &'c Call>,
    ) -> Counts<T> {
        let (mut counts, experts) = (Counts::default(), self.spec.computed_experts());
        [counts.logical, counts.physical, counts.by_rank] =
            [experts, self.slots, self.ranks].map(|cols| vec![T::from(0); self.layers * cols]);
        for call in calls {
            for (index, (&slot, &rank)) in call.slots.iter().zip(&call.ranks).enumerate() {
                let Some((slot, rank)) = slot.zip(rank) else { continue };
                counts.logical[call.layer * experts + call.ids[index] as usize] += T::from(1);
                counts.physical[call.layer * self.slots + slot] += T::from(1);
                counts.by_rank[call.layer * self.ranks + rank] += T::from(1);
            }
        }
        counts
    }

    fn add_tokens(&self, calls: &[Call], recording: &mut Recording) {
        let (width, mut room) = (self.spec.ids_per_token(), self.tokens);
        let valid = 0..(self.spec.computed_experts() + self.spec.identity_experts) as i64;
        for call in calls {
            let kept = room.min(call.ids.len() / width);
            recording.dropped_tokens += (call.ids.len() / width - kept) as u64;
            room -= kept;
            let is_new = |last: &TokenRoutes| (last.pass, last.layer) != (call.pass, call.layer);
            if kept > 0 && recording.tokens.last().is_none_or(is_new) {
                let mut routes = TokenRoutes::default();
                (routes.rank, routes.pass, routes.layer) = (self.rank, call.pass, call.layer);
                recording.tokens.push(routes);
            }
            let Some(routes) = recording.tokens.last_mut() else { continue };
            let (ids, slots) = (&call.ids[..kept * width], &call.slots[..kept * width]);
            routes
                .logical
                .extend(ids.iter().map(|id| if valid.contains(id) { *id as i16 } else { -1 }));
            routes.physical.extend(slots.iter().map(|slot| slot.map_or(-1, |slot| slot as i16)));
        }
    }
}
