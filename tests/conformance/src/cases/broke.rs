//! Inputs that broke other kernels. Each case asserts the right result as well as the reference's.

use moeity_core::{DType, Faults, Layout, Router, Score, Spec};

use super::combine::Combining;
use super::permute::Permuting;
use super::route::Routing;
use super::sort::{Arranging, Sorting, presets};
use crate::context::{Checked, Context, Stop, each, ensure, expect};
use crate::job::{Job, Outcome, Placement};
use crate::tensor::Tensor;
use crate::values::{FLOATS, Holes, Skew, Values, normal};

const SCORES: [Score; 3] = [Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus];

fn route(context: &Context, spec: Spec, logits: Tensor) -> Job {
    Routing::new(spec, logits.rows, context.seed).job().input_rows("logits", logits)
}

fn distinct_and_finite(outcome: &Outcome, spec: &Spec) -> Checked {
    for (token, ids) in outcome.get("ids").integers().chunks(spec.top_k).enumerate() {
        let valid = |(slot, id): (usize, &i64)| {
            (0..spec.experts as i64).contains(id) && !ids[..slot].contains(id)
        };
        ensure!(ids.iter().enumerate().all(valid), "token {token} has the ids {ids:?}");
    }
    let weights = outcome.get("weights").floats();
    expect("a weight that is not finite", weights.into_iter().find(|w| !w.is_finite()), None)
}

pub fn non_finite_logits(context: &Context) -> Checked {
    let plain = SCORES.map(Router::new);
    let routers = plain.iter().flat_map(|&r| [r, r.renormalize(), r.groups(8, 2).renormalize()]);
    let routers = routers.flat_map(|router| [(router, false), (router, true)]);
    each(routers.chain([(Router::sparse_mixer(0.01), false)]), |&(router, biased)| {
        let (spec, rng) = (Spec::new(64, 8).router(router), &mut context.rng());
        let specials = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
        // Whole rows of each, then rows with one, then rows with nothing else but one.
        let logits = Tensor::from_floats((DType::F32, 10, 64), |row, col| match (row / 3, col) {
            (0, _) | (1, 37) | (2, 1..) => specials[row % 3],
            _ => normal(rng),
        });
        let only_one = |_, expert| if expert == 50 { 0.0 } else { f32::NEG_INFINITY };
        let bias = biased.then(|| Tensor::from_floats((DType::F32, 1, 64), only_one));
        distinct_and_finite(
            &context.agree(&route(context, spec, logits).input_if("bias", bias))?,
            &spec,
        )
    })
}

/// A rejected expert that got a key of 0 would beat every eligible one.
pub fn negative_bias_in_groups(context: &Context) -> Checked {
    each([Router::sigmoid().groups(8, 2), Router::softmax().groups_by_best(8, 2)], |&router| {
        let rng = &mut context.rng();
        let favoured =
            |token: usize, expert: usize| [token % 8, (token + 3) % 8].contains(&(expert / 32));
        let logits = Tensor::from_floats((DType::F32, 24, 256), |token, expert| {
            0.3 * normal(rng) + if favoured(token, expert) { 4.0 } else { -4.0 }
        });
        let bias = Tensor::from_floats((DType::F32, 1, 256), |_, _| -2.0 + 1e-4 * normal(rng));
        let job = route(context, Spec::new(256, 8).router(router), logits).input("bias", bias);
        let ids = context.agree(&job)?.get("ids").integers();
        let stray = ids.iter().enumerate().find(|&(slot, &id)| !favoured(slot / 8, id as usize));
        expect("a slot and its expert from a rejected group", stray, None)
    })
}

pub fn vanishing_sigmoid(context: &Context) -> Checked {
    let sigmoid = Router::sigmoid();
    each([sigmoid, sigmoid.renormalize(), sigmoid.renormalize_with(1e-20, 0.0)], |&router| {
        let logits = Tensor::from_floats((DType::BF16, 3, 256), |_, _| -200.0);
        let outcome = context.agree(&route(context, Spec::new(256, 8).router(router), logits))?;
        expect("weights", outcome.get("weights").floats(), vec![0.0; 3 * 8])
    })
}

pub fn equal_logits(context: &Context) -> Checked {
    let routers =
        SCORES.map(Router::new).into_iter().flat_map(|router| [router, router.groups(4, 2)]);
    let routers = routers.chain([Router::sparse_mixer(0.01)]);
    each(
        routers.flat_map(|router| [20, 128, 896].map(|e| Spec::new(e, 8).router(router))),
        |&spec| {
            let zero = |col: usize| if col.is_multiple_of(2) { -0.0 } else { 0.0 };
            let value = |row: usize, col| [1.5, -7.0, zero(col)][row];
            let logits = Tensor::from_floats((DType::F16, 3, spec.experts), value);
            let ids = context.agree(&route(context, spec, logits))?.get("ids").integers();
            expect("ids", ids, (0..24).map(|slot| slot % 8).collect())
        },
    )
}

/// Token t prefers the eight experts from 8·t on, so that each expert wins somewhere.
pub fn every_expert_competes(context: &Context) -> Checked {
    each([60_usize, 257, 512, 896], |&experts| {
        let tokens = experts.div_ceil(8);
        let place = |token: usize, expert: usize| (expert + experts - 8 * token) % experts;
        let value = |token, expert| -(place(token, expert).min(8) as f32);
        let logits = Tensor::from_floats((DType::BF16, tokens, experts), value);
        let spec = Spec::new(experts, 8).router(Router::softmax());
        let ids = context.agree(&route(context, spec, logits))?.get("ids").integers();
        expect("ids", ids, (0..8 * tokens).map(|slot| (slot % experts) as i64).collect())
    })
}

/// Every job is held to its launches, which here are none but the one that clears the counts.
pub fn no_tokens(context: &Context) -> Checked {
    let routing = Routing::new(Spec::new(60, 4).router(Router::softmax()), 0, context.seed);
    each(presets(16), |&layout| {
        let outcome = context.agree(&routing.sorted_job(&Arranging::new(layout))?)?;
        expect("counts", &outcome.get("counts").integers()[..60], &[0; 60])?;
        expect("faults", outcome.faults, Faults::NONE)
    })?;
    let permuting = Permuting { spare_rows: 2, ..Permuting::new(4, 0, 64, context.seed) };
    let jobs = [routing.job(), permuting.job(), Combining::new(4, 0, 64, context.seed).job()];
    jobs.iter().try_for_each(|job| context.agree(job).map(drop))
}

/// 60 columns padded to a stride of 64, and a start on an odd element.
pub fn strided_logits(context: &Context) -> Checked {
    let inputs =
        FLOATS.iter().flat_map(|&dtype| [Placement::Padded, Placement::Odd].map(|p| (dtype, p)));
    each(inputs, |&(dtype, placement)| {
        let routing = Routing::new(Spec::new(60, 4).router(Router::softmax()), 19, context.seed);
        let job = Routing { logits: (dtype, Values::Normal), ..routing }.job();
        let contiguous = context.agree(&job)?;
        context.device.run(&job.placed(placement))?.same_as(&contiguous, "the contiguous view")
    })
}

/// Offsets past 2³² bytes, on pages that are never touched. The simulator's kernels reach host
/// memory, which unlike its own is not filled when it is allocated.
pub fn huge_row_stride(context: &Context) -> Checked {
    let info = context.device.backend().info();
    if !info.is_host && !info.backend.starts_with("sim") {
        return Err(Stop::Skipped("a card needs the memory itself: see the large cases".into()));
    }
    super::large::spread_rows(context, &context.reference.stream)
}

/// A scatter by atomics gives another order from run to run.
pub fn one_order(context: &Context) -> Checked {
    let job = Sorting::new(Spec::new(256, 16), 4097, Layout::aligned(16), context.seed).job()?;
    let first = context.agree(&job)?;
    let (ids, indices) = (job.get("ids").integers(), first.get("indices").integers());
    let assigned = indices.iter().filter_map(|&index| Some((ids.get(index as usize)?, index)));
    ensure!(assigned.is_sorted(), "the rows are not in the order of expert, token and slot");
    // A hundred runs by default, and fewer where the options ask for few inputs.
    let runs = context.target.options.cases.saturating_add(3).min(99);
    each(1..=runs, |_| context.device.run(&job)?.same_as(&first, "the first run"))
}

pub fn one_expert(context: &Context) -> Checked {
    each([(16, 8), (70_000, 1)], |&(tokens, top_k)| {
        let sorting =
            Sorting::new(Spec::new(128, top_k), tokens, Layout::aligned(64), context.seed);
        let job = Sorting { ids: (DType::I32, Skew::Single, Holes::None), ..sorting }.job()?;
        let mut counts = vec![0; 128];
        counts[job.get("ids").integer(0) as usize] = (tokens * top_k) as i64;
        expect("counts", &context.agree(&job)?.get("counts").integers()[..128], &counts)
    })
}

/// Multiplying a skipped row by a weight of 0 would spread its NaN.
pub fn skipped_rows_of_nan(context: &Context) -> Checked {
    each(FLOATS.iter().flat_map(|&dtype| [(dtype, true), (dtype, false)]), |&(dtype, by_slot)| {
        let (tokens, top_k, hidden) = (21, 4, 136);
        let skipped = |row: usize| row.is_multiple_of(5) || row / top_k == 7;
        let per_slot = |dtype, value: fn(usize) -> i64| {
            let slot = |token, slot| Some(token * top_k + slot).filter(|&row| !skipped(row));
            Tensor::from_integers((dtype, tokens, top_k), |t, s| slot(t, s).map_or(-1, value))
        };
        let rows = |row, _| if skipped(row) { f32::NAN } else { 1.0 };
        let own_rows = |token, slot| (token * top_k + slot) as i64;
        let mut job = Combining::new(top_k, tokens, hidden, context.seed)
            .job()
            .input_rows("rows", Tensor::from_floats((dtype, tokens * top_k, hidden), rows))
            .input("ids", per_slot(DType::I32, |row| row as i64 % 64))
            .input("positions", Tensor::from_integers((DType::I32, tokens, top_k), own_rows))
            .input("weights", Tensor::from_floats((DType::F32, tokens, top_k), |_, _| 0.5));
        job.operands.retain(|operand| !by_slot || operand.name != "positions");
        let outcome = context.agree(&job)?;
        let live = |token: usize| (0..top_k).filter(|slot| !skipped(token * top_k + slot)).count();
        let sums = Tensor::from_floats(outcome.get("output").shape(), |t, _| 0.5 * live(t) as f32);
        crate::job::same("output", outcome.get("output"), &sums, "the sum of the live rows")?;
        expect("faults", outcome.faults, Faults::NONE)
    })
}
