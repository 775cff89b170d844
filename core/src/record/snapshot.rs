//! From a recorder's memory to a [`Recording`].

use super::{Counts, Pass, PassKind, Recorder, Recording, TokenRoutes, token_words};
use crate::ops::Split;
use crate::ops::record::{KINDS, TOKEN_HEADER, state};
use crate::{DType, Result};

impl Recorder {
    /// Like [`Self::snapshot`] but cheaper: it has at most the latest `passes` passes, and no tokens.
    pub fn snapshot_latest(&mut self, passes: usize) -> Result<Recording> {
        let (spec, experts) = (self.spec, self.spec.model.computed_experts());
        let slots = spec.expert_slots.unwrap_or(experts);
        let mut recording = Recording::new(spec.layers, experts, slots, spec.ranks)?;
        let state = self.state.to_vec::<i64>()?;
        let begun = state[state::PASS] as u64 / KINDS;
        recording.ids_per_token = spec.model.ids_per_token();
        recording.overwritten_passes = begun.saturating_sub(passes.min(spec.passes) as u64);
        if spec.tokens > 0 {
            recording.dropped_tokens =
                (state[state::TOKENS] as u64).saturating_sub(spec.tokens as u64);
        }

        recording.totals = Counts::default();
        for row in bytemuck::cast_slice(&self.totals.to_vec::<i64>()?).chunks(spec.columns()) {
            self.push_row(&mut recording.totals, row, u64::saturating_add);
        }
        for row in recording.totals.by_rank.chunks(spec.ranks) {
            let sent = &mut recording.traffic[spec.rank * spec.ranks..];
            sent.iter_mut().zip(row).for_each(|(sum, &rows)| *sum = sum.saturating_add(rows));
        }
        let numbers = recording.overwritten_passes..begun;
        recording.passes = numbers.map(|number| Pass { number, ..Pass::default() }).collect();
        self.read_passes(&mut recording.passes).map(|()| recording)
    }

    fn read_passes(&self, passes: &mut [Pass]) -> Result<()> {
        let Some(oldest) = passes.first().map(|pass| pass.number) else { return Ok(()) };
        let (spec, columns, stream) = (self.spec, self.spec.columns(), self.ring.stream());
        let (labels, zeros) = (self.labels.to_vec::<i64>()?, vec![0; columns]);
        let ring = self.ring.view(DType::U32, spec.layers * spec.passes, columns)?;
        let first = (oldest % spec.passes as u64) as usize;
        let (before_wrap, after_wrap) = passes.split_at_mut(passes.len().min(spec.passes - first));
        for layer in 0..spec.layers {
            for (first, passes) in [(first, &mut *before_wrap), (0, &mut *after_wrap)] {
                let first = layer * spec.passes + first;
                let rows = stream.read::<u32>(ring.slice_rows(first..first + passes.len())?)?;
                for ((pass, row), &label) in
                    passes.iter_mut().zip(rows.chunks(columns)).zip(&labels[first..])
                {
                    // A layer that the pass skipped still has an older pass's row.
                    let is_current = label as u64 / KINDS == pass.number + 1;
                    if is_current {
                        pass.kind =
                            PassKind::from_code((label as u64 % KINDS) as u32).unwrap_or_default();
                    }
                    self.push_row(
                        &mut pass.counts,
                        if is_current { row } else { &zeros },
                        u32::saturating_add,
                    );
                }
            }
        }
        Ok(())
    }

    fn push_row<T: Copy + Default>(&self, counts: &mut Counts<T>, row: &[T], add: fn(T, T) -> T) {
        let spec = self.spec;
        let (logical, placed) = row.split_at(spec.model.computed_experts());
        let physical = if placed.is_empty() { logical } else { placed };
        counts.logical.extend_from_slice(logical);
        counts.physical.extend_from_slice(physical);
        counts.by_rank.extend((0..spec.ranks).map(|rank| {
            let slots = match spec.model.local_experts {
                None => &physical[Split::new(physical.len(), spec.ranks).of(rank)],
                // Every rank sees every token, and has counted only the rows that it computed.
                Some(_) if rank == spec.rank => physical,
                Some(_) => &[],
            };
            slots.iter().copied().fold(T::default(), add)
        }));
    }

    pub(super) fn read_tokens(&self, recording: &mut Recording) -> Result<()> {
        let offered = self.state.to_vec::<i64>()?[state::TOKENS] as u64;
        let (kept, words) = (offered.min(self.spec.tokens as u64), token_words(&self.spec.model));
        let buffer = self.tokens.view(DType::U32, kept as usize, words)?;
        let buffer = self.tokens.stream().read::<u32>(buffer)?;
        let tokens: Vec<_> = buffer.chunks(words).map(|it| it.split_at(TOKEN_HEADER)).collect();
        for run in tokens.chunk_by(|a, b| a.0 == b.0) {
            let half =
                |shift: u32| run.iter().flat_map(|it| it.1).map(move |id| (id >> shift) as i16);
            recording.tokens.push(TokenRoutes {
                rank: self.spec.rank,
                pass: run[0].0[0].into(),
                layer: run[0].0[1] as usize,
                logical: half(0).collect(),
                physical: half(16).collect(),
            });
        }
        Ok(())
    }
}
