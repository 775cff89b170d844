//! Dispatch and combine between ranks.

use fastrand::Rng;
use moeity_core::{Arrangement, DType, Layout, ScaleLayout, Spec, Transport};
use proptest::option::weighted;
use proptest::prelude::*;

use crate::context::{Checked, Context, each, expect};
use crate::ranks::{Form, Payload, Setup, all_succeed, on_threads, streams};
use crate::strategies::{self, chance, layout, one_of, seed, size, within};
use crate::values::{FLOATS, FP8, Holes, Skew, pick};

const FORMS: [Form; 3] = [Form::Exact, Form::PreReduced, Form::ByToken];

fn payloads() -> impl Strategy<Value = Payload> {
    use ScaleLayout::*;
    let quantized =
        (one_of(FP8), one_of(&[RowMajor, ColumnMajor, Ue8m0RowMajor, Ue8m0ColumnMajor]));
    let scales =
        weighted(0.7, (one_of(&[DType::F32, DType::U8, DType::BF16]), size(1, 80), any::<bool>()));
    prop_oneof![
        3 => Just(Payload::Plain),
        1 => quantized.prop_map(|(dtype, scales)| Payload::Quantized(dtype, scales)),
        1 => (size(1, 3000), scales).prop_map(|(bytes, scales)| Payload::Opaque(bytes, scales)),
    ]
}

fn setups<'a>(
    context: &'a Context,
    transports: &[Transport],
) -> impl Strategy<Value = Setup> + use<'a> {
    let hidden = prop_oneof![size(1, 300), size(1, 300).prop_map(|vectors| 8 * vectors)];
    let sizes = (
        strategies::spec(300, 64),
        prop_oneof![3 => 1..=4_usize, 1 => 1..=16_usize],
        size(1, 40),
        hidden,
    );
    let kinds = (one_of(FLOATS), one_of(&FORMS), payloads(), layout(16), one_of(transports));
    let options = (weighted(0.75, size(1, 200)), chance(0.2), chance(0.15), seed());
    let tables = (weighted(0.35, 0..=3_usize), chance(0.5));
    (sizes, kinds, options, tables).prop_map(|(sizes, kinds, options, (spare_slots, records))| {
        let ((spec, ranks, tokens, hidden), (dtype, form, payload, layout, transport)) =
            (sizes, kinds);
        let (capacity, weights_applied, weighs_input, seed) = options;
        let can_weigh = match payload {
            Payload::Plain => true,
            Payload::Quantized(..) => spec.ids_per_token() == 1,
            Payload::Opaque(..) => false,
        };
        let spec = if weighs_input && can_weigh { spec.weight_on_input() } else { spec };
        let max_tokens = within(
            within(tokens, ranks * spec.ids_per_token(), 600),
            ranks * spec.ids_per_token() * hidden,
            100_000,
        );
        // Every rank pays for every round, so there are at most a few.
        let worst_case =
            ranks * max_tokens * if form == Form::ByToken { 1 } else { spec.ids_per_token() };
        let is_padded = transport == Transport::PaddedCollective;
        let least = worst_case.div_ceil(if is_padded { 1 } else { (24 / ranks).max(3) });
        let (layout, capacity) = match layout.arrangement {
            _ if form == Form::ByToken => (Layout::sorted(), capacity),
            Arrangement::Masked(rows)
                if rows.max(least) * spec.computed_experts() * hidden < 1 << 19 =>
            {
                (Layout::masked(rows.max(least)), None)
            }
            Arrangement::Masked(_) => (Layout::sorted(), capacity),
            Arrangement::Blocks(_) => (layout, capacity),
        };
        let capacity = capacity.map(|rows| least + rows / 8);
        let base =
            Setup { spare_slots, records, ..Setup::new(context, spec, ranks, max_tokens, hidden) };
        Setup { dtype, form, payload, layout, capacity, weights_applied, transport, seed, ..base }
    })
}

/// Three steps of different sizes, so that each finds the last one's rows and ids in its buffers.
fn check_drawn(context: &Context, setup: &Setup) -> Checked {
    let rng = &mut Rng::with_seed(setup.seed);
    let steps = [(); 3].map(|()| {
        let (skew, holes) = (pick(rng, Skew::ALL), pick(rng, Holes::ALL));
        setup.step(rng, skew, holes)
    });
    setup.check(context, &steps)
}

pub fn random(context: &Context) -> Checked {
    let setups = setups(context, &[Transport::Threads, Transport::Threads, Transport::Processes]);
    let setups = setups.prop_filter("sharing needs Linux", |it| {
        cfg!(target_os = "linux") || it.transport == Transport::Threads
    });
    context.random(setups, |setup| check_drawn(context, setup))
}

pub fn through_a_collective(context: &Context) -> Checked {
    let setups = setups(context, &[Transport::Collective, Transport::PaddedCollective]);
    context.random_share(2, setups, |setup| check_drawn(context, setup))
}

pub fn in_each_form(
    context: &Context,
    setup: Setup,
    check: impl Fn(&Setup, &mut Rng) -> Checked,
) -> Checked {
    each(FORMS, |&form| check(&Setup { form, ..setup }, &mut context.rng()))
}

pub fn sixty_four_ranks(context: &Context) -> Checked {
    let setup = Setup { capacity: Some(16), ..Setup::new(context, Spec::new(256, 8), 64, 3, 16) };
    setup.check(context, &[setup.step(&mut context.rng(), Skew::Uniform, Holes::None)])
}

/// A rank with no tokens, one that receives none, one with no experts, and a step with nothing.
pub fn idle_ranks(context: &Context) -> Checked {
    in_each_form(context, Setup::new(context, Spec::new(3, 2), 4, 5, 24), |setup, rng| {
        let steps = [[5, 0, 2, 1], [0; 4], [0, 0, 0, 5]]
            .map(|tokens| setup.step_of(rng, &tokens, |_, _, slot| slot as i64));
        setup.check(context, &steps)
    })
}

pub fn skipped_and_repeated_ids(context: &Context) -> Checked {
    let setup = Setup { capacity: Some(7), ..Setup::new(context, Spec::new(6, 4), 3, 4, 40) };
    in_each_form(context, setup, |setup, rng| {
        let ids = [[-1; 4], [2; 4], [5, -1, 5, 0], [-1, 3, 2, 3]];
        setup.check(
            context,
            &[setup.step_of(rng, &[4; 3], |rank, token, slot| ids[(rank + token) % 4][slot])],
        )
    })
}

/// Twelve ranks do not divide the experts, and 2,880 values are not whole groups of scales.
pub fn odd_shapes(context: &Context) -> Checked {
    let quantized = Payload::Quantized(DType::F8E4M3Fn, ScaleLayout::ColumnMajor);
    each(
        [(Payload::Plain, Layout::aligned(16)), (quantized, Layout::contiguous(4))],
        |&(payload, layout)| {
            let setup = Setup {
                payload,
                layout,
                capacity: Some(24),
                ..Setup::new(context, Spec::new(32, 4), 12, 3, 2880)
            };
            setup.check(context, &[setup.step(&mut context.rng(), Skew::Uniform, Holes::None)])
        },
    )
}

/// One round of whole cache lines, in which a host sums its own tokens' outputs where they lie.
pub fn one_round(context: &Context) -> Checked {
    let quantized = Payload::Quantized(DType::F8E4M3Fn, ScaleLayout::RowMajor);
    each(
        [(Payload::Plain, Layout::aligned(4)), (quantized, Layout::masked(45))],
        |&(payload, layout)| {
            let (setup, rng) = (
                Setup {
                    payload,
                    layout,
                    seed: 0,
                    ..Setup::new(context, Spec::new(7, 3), 3, 5, 256)
                },
                &mut context.rng(),
            );
            setup.check(context, &[(); 3].map(|()| setup.step(rng, Skew::Hot, Holes::Skipped)))
        },
    )
}

pub fn many_tokens(context: &Context) -> Checked {
    let setup = Setup::new(context, Spec::new(4, 1), 2, 65_536, 2);
    let id = |_, token: usize, _| (token * token / 7 % 4) as i64;
    setup.check(context, &[setup.step_of(&mut context.rng(), &[65_536, 3], id)])
}

/// Every token goes to one expert, through a buffer of one row.
pub fn one_expert(context: &Context) -> Checked {
    let setup = Setup { capacity: Some(1), ..Setup::new(context, Spec::new(8, 2), 3, 4, 16) };
    in_each_form(context, setup, |setup, rng| {
        setup.check(context, &[setup.step_of(rng, &[4, 1, 3], |_, _, _| 5)])
    })
}

/// Thousands of handshakes in a row, between ranks that drift apart.
pub fn many_steps(context: &Context) -> Checked {
    let (setup, rng) = (
        Setup { capacity: Some(4), ..Setup::new(context, Spec::new(4, 2), 2, 3, 8) },
        &mut context.rng(),
    );
    let steps: Vec<_> = (0..12 * context.target.options.cases)
        .map(|_| setup.step(rng, Skew::Uniform, Holes::Skipped))
        .collect();
    setup.check(context, &steps)
}

/// Two micro-batches, whose halves interleave.
pub fn two_in_flight(context: &Context) -> Checked {
    let (setup, rng) = (
        Setup { capacity: Some(9), ..Setup::new(context, Spec::new(8, 3), 3, 6, 32) },
        &mut context.rng(),
    );
    let streams = streams(context, 3)?;
    let (mut first, mut second) =
        (setup.connect(context, &streams)?, setup.connect(context, &streams)?);
    let mut trials = || setup.trials(context, &streams, &setup.step(rng, Skew::Hot, Holes::None));
    let (mut ones, mut twos) = (trials()?, trials()?);
    let parts = first.iter_mut().zip(&mut ones).zip(second.iter_mut().zip(&mut twos));
    all_succeed(on_threads(parts, |_, ((a, one), (b, two))| {
        let mut early = a.exchange.dispatch(&a.stream, one.inputs.dispatch()?)?;
        let mut late = b.exchange.dispatch(&b.stream, two.inputs.dispatch()?)?;
        one.rest.serve(&mut early, &mut || ())?;
        two.rest.serve(&mut late, &mut || ())?;
        early.combine(one.rest.sum()?)?;
        late.combine(two.rest.sum()?)?;
        a.stream.synchronize()
    }))?;
    ones.iter_mut().chain(&mut twos).try_for_each(|trial| trial.verify())
}

/// Rank 0 counts again while the others reuse their plans.
pub fn plan_reused(context: &Context) -> Checked {
    let setup = Setup { capacity: Some(5), ..Setup::new(context, Spec::new(8, 3), 3, 6, 32) };
    in_each_form(context, setup, |setup, rng| {
        let (streams, batches) = (streams(context, 3)?, setup.step(rng, Skew::Hot, Holes::Skipped));
        let mut again: Vec<_> =
            batches.iter().map(|batch| setup.batch(rng, batch.ids.clone())).collect();
        again
            .iter_mut()
            .zip(&batches)
            .for_each(|(again, batch)| again.weights = batch.weights.clone());
        let mut ranks = setup.connect(context, &streams)?;
        let (mut ones, mut twos) =
            (setup.trials(context, &streams, &batches)?, setup.trials(context, &streams, &again)?);
        all_succeed(on_threads(
            ranks.iter_mut().zip(&mut ones).zip(&mut twos),
            |index, ((rank, one), two)| {
                let mut step = rank.exchange.dispatch(&rank.stream, one.inputs.dispatch()?)?;
                one.rest.serve(&mut step, &mut || ())?;
                let plan = step.combine(one.rest.sum()?)?;
                if index == 0 {
                    return two.run(&mut rank.exchange, &mut || ());
                }
                let (rows, scales) = two.inputs.payload()?;
                let mut step = plan.dispatch(rows, scales)?;
                two.rest.serve(&mut step, &mut || ())?;
                step.combine(two.rest.sum()?).map(drop)
            },
        ))?;
        ones.iter_mut().chain(&mut twos).try_for_each(|trial| trial.verify())
    })
}

/// Steps that are dropped once their rounds are done, between ranks that drift apart.
pub fn never_combined(context: &Context) -> Checked {
    let setup = Setup { capacity: Some(9), ..Setup::new(context, Spec::new(6, 2), 3, 6, 32) };
    let (streams, rng) = (streams(context, 3)?, &mut context.rng());
    let mut ranks = setup.connect(context, &streams)?;
    let mut all = [(); 3].map(|()| Vec::new());
    for _ in 0..9 {
        let trials = setup.trials(context, &streams, &setup.step(rng, Skew::Hot, Holes::None))?;
        all.iter_mut().zip(trials).for_each(|(ours, trial)| ours.push(trial));
    }
    // In each step one rank leaves out its sum, and so runs ahead.
    let sums = |rank: usize, step: usize| step % 3 != rank;
    all_succeed(on_threads(ranks.iter_mut().zip(&mut all), |index, (rank, trials)| {
        for (number, trial) in trials.iter_mut().enumerate() {
            let mut step = rank.exchange.dispatch(&rank.stream, trial.inputs.dispatch()?)?;
            trial.rest.serve(&mut step, &mut std::thread::yield_now)?;
            if sums(index, number) {
                step.combine(trial.rest.sum()?)?;
            }
        }
        rank.exchange.synchronize(&rank.stream)
    }))?;
    all.iter_mut().enumerate().try_for_each(|(rank, trials)| {
        let mut summed = trials.iter_mut().enumerate().filter(|(step, _)| sums(rank, *step));
        summed.try_for_each(|(_, trial)| trial.verify())
    })
}

/// The launches of one round, for a batch that one block cannot sort.
pub fn launches(context: &Context) -> Checked {
    let payload = Payload::Quantized(DType::F8E4M3Fn, ScaleLayout::RowMajor);
    let setup = Setup { payload, ..Setup::new(context, Spec::new(16, 8), 1, 600, 8) };
    in_each_form(context, setup, |setup, rng| {
        let batches = setup.step_of(rng, &[600], |_, token, slot| ((token + slot) % 16) as i64);
        let streams = streams(context, 1)?;
        let (mut ranks, mut trials) =
            (setup.connect(context, &streams)?, setup.trials(context, &streams, &batches)?);
        let before = streams[0].backend().launches();
        trials[0].run(&mut ranks[0].exchange, &mut || ())?;
        let launches = streams[0].backend().launches().zip(before).map(|(now, then)| now - then);
        let expected = if setup.low_latency { 4 } else { 7 };
        expect("launches", launches, before.map(|_| expected))?;
        trials[0].verify()
    })
}
