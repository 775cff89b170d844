//! The two layers that an exchange's steps take in turn: their placement and their recorder.

use fastrand::Rng;
use moeity_core::{
    Dispatch, Exchange, PassKind, Placement, Recorder, RecorderSpec, Replicas, Result, Stream,
};

use super::{Batch, Form, Setup};
use crate::calls::Optional;
use crate::context::{Checked, expect};
use crate::tally::{Call, Tally, random_placement, slots_of};

const LAYERS: usize = 2;

/// Each id's slot, for each rank.
pub type Slots = Vec<Vec<Option<usize>>>;

/// One rank's tables.
#[derive(Default)]
pub struct Layers {
    pub replicas: Option<Replicas>,
    pub recorder: Option<Recorder>,
}

impl Layers {
    pub fn new(setup: &Setup, stream: &Stream, exchange: &Exchange) -> Result<Self> {
        let spec =
            RecorderSpec::for_exchange(exchange, LAYERS).passes(1).tokens(setup.max_tokens + 1);
        let mut recorder = setup.records.then(|| Recorder::new(stream, &spec)).transpose()?;
        recorder.as_mut().map(Recorder::start).transpose()?;
        let replicas = setup.placement()?.map(|it| Replicas::new(stream, &it, exchange.rank()));
        Ok(Self { replicas: replicas.transpose()?, recorder })
    }

    pub fn name<'a>(&'a self, step: usize, dispatch: Dispatch<'a>) -> Dispatch<'a> {
        let record =
            self.recorder.as_ref().map(|it| it.layer(step % LAYERS).kind(PassKind::Decode));
        dispatch
            .with(record, Dispatch::record)
            .with(self.replicas.as_ref(), |dispatch, all| dispatch.replicas(all, step % LAYERS))
    }

    /// Holds the recorder to the steps so far.
    pub fn verify(&mut self, setup: &Setup, rank: usize, steps: &[Vec<Batch>]) -> Checked {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        let mut calls = Vec::new();
        for (step, batches) in steps.iter().enumerate() {
            let slots = setup.slots(step, batches)?.swap_remove(rank);
            let owner =
                |slot| (0..setup.ranks).find(|&rank| setup.experts_of(rank).contains(&slot));
            calls.push(Call {
                layer: step % LAYERS,
                pass: (step / LAYERS) as u64,
                kind: PassKind::Decode,
                ids: batches[rank].ids.integers(),
                ranks: slots.iter().map(|slot| slot.and_then(owner)).collect(),
                slots,
            });
        }
        let (Setup { spec, ranks, max_tokens, .. }, slots) = (*setup, setup.expert_slots());
        let tally =
            Tally { spec, layers: LAYERS, slots, rank, ranks, passes: 1, tokens: max_tokens + 1 };
        expect("the recording", recorder.snapshot()?, tally.of(&calls)?)
    }
}

impl Setup {
    pub fn placement(&self) -> Result<Option<Placement>> {
        let (rng, experts) = (&mut Rng::with_seed(self.seed), self.spec.computed_experts());
        self.spare_slots.map(|spare| random_placement(rng, experts, self.ranks, spare)).transpose()
    }

    /// Where the rows of the `step`-th step go, one row at a time.
    pub fn slots(&self, step: usize, batches: &[Batch]) -> Result<Slots> {
        let experts = self.spec.computed_experts();
        let expert = |id| usize::try_from(id).ok().filter(|&id| id < experts);
        let ids: Slots =
            batches.iter().map(|it| it.ids.integers().into_iter().map(expert).collect()).collect();
        let Some(placement) = self.placement()? else { return Ok(ids) };
        let (topology, turn) = (placement.topology(), step / LAYERS);
        let row = placement.layer(step % LAYERS).unwrap_or_default();
        let mut rows = vec![Vec::new(); experts];
        for (source, ids) in ids.iter().enumerate() {
            let routed = ids.iter().enumerate().filter_map(|(index, id)| Some((index, (*id)?)));
            routed.for_each(|(index, expert)| rows[expert].push((source, index)));
        }

        let mut slots = ids;
        for (expert, mut rows) in rows.into_iter().enumerate() {
            let replicas = slots_of(row, expert);
            if self.form == Form::ByToken || self.low_latency {
                for (source, index) in rows {
                    let token = index / self.spec.ids_per_token();
                    slots[source][index] = Some(replicas[(token + source + turn) % replicas.len()]);
                }
                continue;
            }
            let mut lacks = vec![0; replicas.len()];
            (0..rows.len()).for_each(|row| lacks[(row + turn + expert) % replicas.len()] += 1);
            let mut taken = vec![Vec::new(); self.ranks];
            for reach in [1, topology.ranks_per_node(), self.ranks] {
                for (&slot, lacks) in replicas.iter().zip(&mut lacks) {
                    let is_near = |source: usize| source / reach == topology.rank_of(slot) / reach;
                    for (source, _) in rows.extract_if(.., |row| is_near(row.0)).take(*lacks) {
                        taken[source].push(slot);
                        *lacks -= 1;
                    }
                }
            }
            // A source's rows go to the replicas in slot order.
            for (source, mut taken) in taken.into_iter().enumerate() {
                taken.sort_unstable();
                let theirs = (0..slots[source].len())
                    .filter(|&i| batches[source].ids.integer(i) == expert as i64);
                for (index, slot) in theirs.zip(taken) {
                    slots[source][index] = Some(slot);
                }
            }
        }
        Ok(slots)
    }
}
