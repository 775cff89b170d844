//! A token's result is the same alone and in any batch.

use fastrand::Rng;
use moeity_core::limits::{MAX_EXPERTS, MAX_TOP_K};
use moeity_core::{Arrangement, DType, Layout, Spec};
use proptest::prelude::*;

use super::multiply::{Projecting, weights, with_experts};
use super::route::{Padding, Routing};
use super::sort::Arranging;
use crate::calls::Call;
use crate::context::{Checked, Context, each, ensure};
use crate::job::{Job, Outcome, Placement, Role, same};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::values::{FLOATS, Values, shuffled};

/// Expert capacity is the documented exception.
fn without_capacity(mut spec: Spec) -> Spec {
    spec.router.iter_mut().for_each(|router| router.expert_capacity = None);
    spec
}

/// Reruns the first token alone, the last alone, and a shuffled part of the batch.
fn check_parts(
    context: &Context,
    whole: &Outcome,
    outputs: &[&str],
    job_of: impl Fn(&[usize]) -> Checked<Job>,
) -> Checked {
    let tokens = whole.get(outputs[0]).rows;
    let mut part = shuffled(&mut context.rng(), tokens);
    part.truncate(tokens.div_ceil(2));
    let parts = [vec![0], vec![tokens.saturating_sub(1)], part];
    each(parts.into_iter().filter(|_| tokens > 0), |part| {
        let outcome = context.device.run(&job_of(part)?)?;
        outputs.iter().try_for_each(|name| {
            let expected = whole.get(name).select(part.iter().copied());
            same(name, outcome.get(name), &expected, "the whole batch")
        })
    })
}

/// The job with only `part` of the rows of the operands that `names` lists.
fn part_of(job: &Job, names: &[&str], part: &[usize]) -> Job {
    let mut job = job.clone().placed(Placement::Mixed(part[0] as u8));
    for operand in job.operands.iter_mut().filter(|operand| names.contains(&operand.name)) {
        operand.tensor = operand.tensor.select(part.iter().copied());
    }
    job
}

pub fn routing(context: &Context) -> Checked {
    let routings = Routing::any(any::spec(MAX_EXPERTS, MAX_TOP_K)).prop_map(|routing| Routing {
        spec: without_capacity(routing.spec),
        given: None,
        padding: Padding::default(),
        ..routing
    });
    context.random_share(3, routings, |routing| {
        let whole = context.device.run(&routing.sorted_job(&Arranging::new(Layout::sorted()))?)?;
        let job = routing.job();
        let job_of = |part: &[usize]| Ok(part_of(&job, &["logits", "ids", "weights"], part));
        check_parts(context, &whole, &["ids", "weights"], job_of)
    })
}

pub fn projection(context: &Context) -> Checked {
    context.random_share(4, Projecting::any(), |projecting| {
        let job = projecting.job();
        let job_of = |part: &[usize]| Ok(part_of(&job, &["input", "output"], part));
        check_parts(context, &context.device.run(&job)?, &["output"], job_of)
    })
}

/// The gate, the router, the sort, the permute, the bundled experts and the combine.
#[derive(Clone, Debug)]
struct Chain {
    spec: Spec,
    tokens: usize,
    hidden: usize,
    intermediate: usize,
    activations: DType,
    weights: DType,
    layout: Layout,
    in_place: bool,
    placement: Placement,
    seed: u64,
}

impl Chain {
    fn job(&self, tokens: &[usize]) -> Checked<Job> {
        let rng = &mut Rng::with_seed(self.seed);
        let &Self { spec, hidden, activations, .. } = self;
        let input = Values::Normal.tensor(rng, (activations, self.tokens, hidden));
        let (input, tokens) = (input.select(tokens.iter().copied()), tokens.len());
        let layout = match self.layout.arrangement {
            Arrangement::Masked(_) => Layout::masked(tokens.max(1)),
            Arrangement::Blocks(_) => self.layout,
        };
        let (rows, experts) =
            ((activations, layout.rows(&spec, tokens)?, hidden), layout.experts(&spec));
        let job = Job::new(spec, Call::Chain(layout))
            .placed(self.placement)
            .input_rows("input", input)
            .input_rows("weight", weights(rng, (self.weights, spec.logits(), hidden)))
            .output("logits", (DType::F32, tokens, spec.logits()))
            .output("ids", (DType::I32, tokens, spec.ids_per_token()))
            .output("weights", (DType::F32, tokens, spec.ids_per_token()))
            .output("positions", (DType::I32, tokens, spec.ids_per_token()))
            .output("counts", (DType::I32, 1, experts))
            .output("offsets", (DType::I32, 1, experts + 1))
            .output_rows("rows", rows, Role::Computed)
            .output_rows("output", (activations, tokens, hidden), Role::Computed);
        let job =
            if self.in_place { job } else { job.output_rows("results", rows, Role::Computed) };
        Ok(with_experts(job, rng, (self.weights, self.intermediate, hidden)))
    }

    fn check(&self, context: &Context) -> Checked {
        let whole = context.device.run(&self.job(&Vec::from_iter(0..self.tokens))?)?;
        ensure!(
            whole.get("output").floats().iter().all(|x| x.is_finite()),
            "an output is not finite"
        );
        let other = Self {
            layout: Layout::sorted(),
            in_place: !self.in_place,
            placement: Placement::Mixed(self.seed as u8),
            ..self.clone()
        };
        check_parts(context, &whole, &["logits", "ids", "weights", "output"], |part| {
            other.job(part)
        })
    }
}

pub fn chain(context: &Context) -> Checked {
    let specs = (any::routed(any::spec(9, 3)), chance(0.2)).prop_map(|(spec, on_input)| {
        without_capacity(if on_input { spec.weight_on_input() } else { spec })
    });
    let chains = fields!(Chain {
        spec: specs,
        tokens: any::size(2, 40),
        hidden: any::size(1, 200),
        intermediate: any::size(1, 72),
        activations: one_of(FLOATS),
        weights: one_of(FLOATS),
        layout: any::layout(16),
        in_place: chance(0.5),
        placement: any::placement(),
        seed: any::seed(),
    });
    context.random_share(6, chains, |chain| chain.check(context))?;
    // In f32 no rounding hides another order of summation. Here experts get dozens of rows.
    let batched = Chain {
        spec: Spec::new(3, 2).router(moeity_core::Router::softmax().renormalize()),
        tokens: 70,
        hidden: 300,
        intermediate: 140,
        activations: DType::F32,
        weights: DType::BF16,
        layout: Layout::contiguous(8),
        in_place: true,
        placement: Placement::Dense,
        seed: context.seed,
    };
    each([batched], |chain| chain.check(context))
}
