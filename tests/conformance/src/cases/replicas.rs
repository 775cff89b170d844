//! Exchanges with a placement. The random exchanges have one too, a third of the time.

use std::sync::Arc;

use moeity_core::{Error, Placement, Recording, Replicas, Spec, Topology};

use super::exchange::in_each_form;
use crate::context::{Checked, Context, each, ensure, expect};
use crate::ranks::{Layers, Setup, Trial, all_succeed, on_threads, streams};
use crate::values::{Holes, Skew};

fn placed(context: &Context, spec: Spec, ranks: usize, max_tokens: usize, spare: usize) -> Setup {
    Setup {
        spare_slots: Some(spare),
        records: true,
        ..Setup::new(context, spec, ranks, max_tokens, 8)
    }
}

/// One token a rank, all for one expert, and padding after it: over the turns, its replicas share
/// exactly evenly.
pub fn one_token_a_rank(context: &Context) -> Checked {
    in_each_form(context, placed(context, Spec::new(1, 1), 4, 2, 0), |setup, rng| {
        let id = |_, token, _| if token == 0 { 0 } else { -1 };
        let steps: Vec<_> = (0..8).map(|_| setup.step_of(rng, &[2, 2, 1, 0], id)).collect();
        let mut rows = [0; 4];
        for step in (0..8).step_by(2) {
            setup
                .slots(step, &steps[step])?
                .iter()
                .flatten()
                .flatten()
                .for_each(|&slot| rows[slot] += 1);
        }
        expect("the replicas' rows", rows, [3; 4])?;
        setup.check(context, &steps)
    })
}

pub fn most_slots(context: &Context) -> Checked {
    let setup = placed(context, Spec::new(2048, 4), 2, 20, 1024);
    each(setup.transports(), |&transport| {
        let setup = Setup { transport, ..setup };
        setup.check(context, &[setup.step(&mut context.rng(), Skew::Hot, Holes::None)])
    })
}

/// A second payload takes the same replicas and counts for nothing; so does a step that is refused.
pub fn counted_once(context: &Context) -> Checked {
    let setup = Setup {
        capacity: Some(4),
        max_rounds: Some(1),
        ..placed(context, Spec::new(2, 1), 3, 6, 0)
    };
    in_each_form(context, setup, |setup, rng| {
        let (streams, steps) = (
            streams(context, 3)?,
            [[1, 1, 1], [6; 3]].map(|tokens| setup.step_of(rng, &tokens, |_, _, _| 1)),
        );
        let mut ranks = setup.connect(context, &streams)?;
        let trials = |step: usize| setup.trials(context, &streams, &steps[step]);
        let (mut ones, mut twos, mut refused) = (trials(0)?, trials(0)?, trials(1)?);
        let mut layers = Vec::new();
        for (index, rank) in ranks.iter().enumerate() {
            layers.push(Arc::new(Layers::new(setup, &rank.stream, &rank.exchange)?));
            for trial in [&mut ones[index], &mut refused[index]] {
                trial.inputs.layers = (layers[index].clone(), 0);
            }
        }
        let parts = ranks.iter_mut().zip(&mut ones).zip(&mut twos).zip(&mut refused);
        all_succeed(on_threads(parts, |_, (((rank, one), two), refused)| {
            let mut step = rank.exchange.dispatch(&rank.stream, one.inputs.dispatch()?)?;
            one.rest.serve(&mut step, &mut || ())?;
            let (rows, scales) = two.inputs.payload()?;
            let mut step = step.combine(one.rest.sum()?)?.dispatch(rows, scales)?;
            two.rest.serve(&mut step, &mut || ())?;
            step.combine(two.rest.sum()?)?;
            match refused.run(&mut rank.exchange, &mut || ()) {
                Err(Error::TooManyRounds { .. }) => Ok(()),
                other => Err(Error::Experts(format!("18 rows for 3 ranks of 4 gave {other:?}"))),
            }
        }))?;
        ones.iter_mut().chain(&mut twos).try_for_each(Trial::verify)?;
        drop((ones, refused));
        let mut all = Recording::new(2, 2, 3, 3)?;
        for (rank, mut layers) in layers.into_iter().filter_map(Arc::into_inner).enumerate() {
            layers.verify(setup, rank, &steps[..1])?;
            layers.recorder.iter_mut().try_for_each(|it| all.merge(&it.snapshot()?))?;
        }
        expect("all ranks' rows", all.totals.logical, vec![0, 3, 0, 0])
    })
}

/// A rank that has missed an update is named on every rank, before any row moves.
pub fn stale_placement(context: &Context) -> Checked {
    let setup = placed(context, Spec::new(3, 1), 3, 2, 0);
    each(setup.transports(), |&transport| {
        let setup = Setup { transport, ..setup };
        let (streams, batches) =
            (streams(context, 3)?, setup.step_of(&mut context.rng(), &[2; 3], |_, _, _| 1));
        let (mut ranks, mut trials) =
            (setup.connect(context, &streams)?, setup.trials(context, &streams, &batches)?);
        for (rank, trial) in trials.iter_mut().enumerate() {
            let placement = Placement::new(
                Topology::new(3, 3)?,
                3,
                if rank == 2 { vec![0, 1, 2] } else { vec![1, 0, 2] },
            )?;
            let replicas = Some(Replicas::new(&streams[rank], &placement, rank)?);
            trial.inputs.layers = (Arc::new(Layers { replicas, recorder: None }), 0);
        }
        let results = on_threads(ranks.iter_mut().zip(&mut trials), |_, (rank, trial)| {
            trial.run(&mut rank.exchange, &mut || ())?;
            rank.exchange.synchronize(&rank.stream)
        });
        let is_named = |result: &_| *result == Err(Error::PlacementMismatch { peer: 2 });
        ensure!(results.iter().all(is_named), "the ranks got {results:?}");
        Ok(())
    })
}

pub fn no_extra_launch(context: &Context) -> Checked {
    in_each_form(context, placed(context, Spec::new(4, 2), 1, 5, 2), |setup, rng| {
        let batches = setup.step_of(rng, &[5], |_, token, slot| ((token + slot) % 4) as i64);
        let launches = |setup: &Setup| -> Checked<_> {
            let streams = streams(context, 1)?;
            let (mut ranks, mut trials) =
                (setup.connect(context, &streams)?, setup.trials(context, &streams, &batches)?);
            trials[0].inputs.layers =
                (Arc::new(Layers::new(setup, &streams[0], &ranks[0].exchange)?), 0);
            let before = streams[0].backend().launches();
            trials[0].run(&mut ranks[0].exchange, &mut || ())?;
            trials[0].verify()?;
            Ok(streams[0].backend().launches().zip(before).map(|(after, before)| after - before))
        };
        expect(
            "launches",
            launches(setup)?,
            launches(&Setup { spare_slots: None, records: false, ..*setup })?,
        )
    })
}
