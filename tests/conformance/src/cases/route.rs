//! Routing, alone and fused with the sort.

use fastrand::Rng;
use moeity_core::limits::{MAX_EXPERTS, MAX_GROUPS, MAX_SHARED_EXPERTS, MAX_TOP_K};
use moeity_core::{DType, Layout, Router, Score, Spec};
use proptest::option::weighted;
use proptest::prelude::*;

use super::sort::Arranging;
use crate::calls::Call;
use crate::context::{Checked, Context, each};
use crate::job::{Job, Placement};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::tensor::Tensor;
use crate::values::{FLOATS, Holes, IDS, Skew, Values, pick};

#[derive(Clone, Debug)]
pub struct Routing {
    pub spec: Spec,
    pub tokens: usize,
    pub logits: (DType, Values),
    pub bias: Option<(DType, Values)>,
    pub expert_scales: Option<(DType, Values)>,
    pub given: Option<Given>,
    pub padding: Padding,
    pub sequence_length: Option<usize>,
    pub ids: DType,
    pub placement: Placement,
    pub status: bool,
    pub seed: u64,
}

/// Ids that replace the choice: each token's own, or those of a table with this many rows.
#[derive(Clone, Copy, Debug)]
pub struct Given {
    vocabulary: Option<usize>,
    holes: Holes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Padding {
    count: Option<i64>,
    mask: bool,
}

impl Routing {
    pub fn new(spec: Spec, tokens: usize, seed: u64) -> Self {
        Self {
            spec,
            tokens,
            logits: (DType::F32, Values::Normal),
            bias: None,
            expert_scales: None,
            given: None,
            padding: Padding::default(),
            sequence_length: None,
            ids: DType::I32,
            placement: Placement::Dense,
            status: true,
            seed,
        }
    }

    pub fn any(specs: impl Strategy<Value = Spec>) -> impl Strategy<Value = Self> {
        let floats = || (one_of(FLOATS), one_of(Values::ALL));
        let given = fields!(Given {
            vocabulary: weighted(0.6, any::size(0, 200)),
            holes: one_of(Holes::ALL)
        });
        let extreme = one_of(&[-1, 1 << 32, i64::MAX, i64::MIN, i32::MAX.into()]);
        let count = prop_oneof![4 => any::size(0, 300).prop_map(|n| n as i64), 1 => extreme];
        let routings = fields!(Routing {
            spec: any::routed(specs),
            tokens: any::size(0, 300),
            logits: floats(),
            bias: weighted(0.45, floats()),
            expert_scales: weighted(0.2, floats()),
            given: weighted(0.2, given),
            padding: fields!(Padding { count: weighted(0.2, count), mask: chance(0.2) }),
            sequence_length: weighted(0.5, any::size(1, 300)),
            ids: one_of(IDS),
            placement: any::placement(),
            status: chance(0.9),
            seed: any::seed(),
        });
        routings.prop_map(|mut routing| {
            let Spec { router, top_k, .. } = routing.spec;
            if router.is_some_and(|router| matches!(router.score, Score::SparseMixer { .. })) {
                (routing.bias, routing.given) = (None, None);
            }
            let each = routing.spec.logits() + 32 * top_k;
            Self { tokens: any::within(routing.tokens, each, 40_000), ..routing }
        })
    }

    pub fn job(&self) -> Job {
        let rng = &mut Rng::with_seed(self.seed);
        let &Self { spec, tokens, sequence_length, .. } = self;
        let experts = spec.logits();
        let mut floats =
            |(dtype, values): (DType, Values), rows| values.tensor(rng, (dtype, rows, experts));
        let mut job = Job::new(spec, Call::Route { sequence_length })
            .placed(self.placement)
            .with_status(self.status)
            .input_rows("logits", floats(self.logits, tokens))
            .input_if("bias", self.bias.map(|bias| floats(bias, 1)))
            .input_if("expert_scales", self.expert_scales.map(|scales| floats(scales, 1)))
            .output("ids", (self.ids, tokens, spec.ids_per_token()))
            .output("weights", (DType::F32, tokens, spec.ids_per_token()));
        if let Some(Given { vocabulary, holes }) = self.given {
            let shape = (pick(rng, IDS), vocabulary.unwrap_or(tokens), spec.top_k);
            let table = Skew::Uniform.ids(rng, shape, experts, holes);
            job = match vocabulary {
                None => job.input("given_ids", table),
                Some(rows) => {
                    let shape = (pick(rng, IDS), 1, tokens);
                    let input_ids = holes.tensor(rng, shape, rows, |rng| rng.usize(..rows));
                    job.input("table", table).input("input_ids", input_ids)
                }
            };
        }
        let Padding { count, mask } = self.padding;
        let count = count.map(|count| Tensor::from_integers((pick(rng, IDS), 1, 1), |_, _| count));
        let bytes = |_, _| pick(rng, &[0, 1, 2, 0x80, 0xff]);
        let mask = mask.then(|| Tensor::from_integers((DType::U8, 1, tokens), bytes));
        job.input_if("token_count", count).input_if("mask", mask)
    }

    /// Routes and sorts in one call.
    pub fn sorted_job(&self, arranging: &Arranging) -> Checked<Job> {
        let Self { sequence_length, tokens, seed, .. } = *self;
        let layout = arranging.layout();
        let job = Job { call: Call::RouteAndSort { sequence_length, layout }, ..self.job() };
        arranging.add_to(job, tokens, &mut Rng::with_seed(!seed))
    }

    /// Checks the routing both alone and with a sort, which a device does in other kernels.
    fn check(&self, context: &Context) -> Checked {
        context.agree(&self.job())?;
        context.agree(&self.sorted_job(&Arranging::new(Layout::aligned(4)))?).map(drop)
    }
}

pub fn random(context: &Context) -> Checked {
    let routings = Routing::any(any::spec(MAX_EXPERTS, MAX_TOP_K));
    context.random(routings, |routing| context.agree(&routing.job()).map(drop))
}

pub fn with_sort(context: &Context) -> Checked {
    let routings = Routing::any(any::mapped(any::spec(MAX_EXPERTS, MAX_TOP_K)));
    context.random((routings, Arranging::any()), |(routing, arranging)| {
        context.agree(&routing.sorted_job(arranging)?).map(drop)
    })
}

pub fn published_models(context: &Context) -> Checked {
    let (softmax, biased) = (Router::softmax(), Some((DType::F32, Values::Normal)));
    let deepseek = Router::sigmoid().renormalize_with(1e-20, 0.0).scale(2.5);
    let models = [
        (Spec::new(8, 2).router(softmax.renormalize()), None),
        (Spec::new(60, 4).router(softmax), None),
        (Spec::new(128, 8).router(softmax.renormalize()), None),
        (Spec::new(512, 10).router(softmax.renormalize()), None),
        (Spec::new(160, 6).router(softmax.groups_by_best(8, 3).scale(16.0)), None),
        (Spec::new(256, 8).router(deepseek.groups(8, 4)).fused_shared_experts(1, 1.0), biased),
        (Spec::new(512, 22).router(deepseek), biased),
        (Spec::new(896, 16).router(deepseek), biased),
        (Spec::new(256, 6).router(Router::sqrt_softplus().renormalize_with(1e-20, 0.0)), biased),
        (Spec::new(64, 6).router(softmax.renormalize_with(0.0, 1e-12)), biased),
        (Spec::new(512, 12).router(softmax.scale(6.0)).identity_experts(256), biased),
        (Spec::new(128, 1).router(Router::sigmoid()).weight_on_input(), None),
        (Spec::new(16, 2).router(Router::sparse_mixer(0.01)), None),
        (Spec::new(8, 1).router(softmax.expert_capacity(2)), None),
    ];
    let routings = models.into_iter().flat_map(|(spec, bias)| {
        let logits = (DType::BF16, Values::Normal);
        [1, 16, 17].map(|tokens| Routing {
            logits,
            bias,
            ..Routing::new(spec, tokens, context.seed)
        })
    });
    each(routings, |routing| routing.check(context))
}

/// Both sides of each size at which a lane may hold one more key.
pub fn expert_counts(context: &Context) -> Checked {
    let edges = (4..=MAX_EXPERTS.ilog2()).flat_map(|power| [0, 1, 2].map(|i| (1 << power) + i - 1));
    let routings = edges.filter(|&experts| experts <= MAX_EXPERTS).map(|experts| {
        let routing =
            Routing::new(Spec::new(experts, 5).router(Router::softmax()), 3, context.seed);
        Routing { logits: (FLOATS[experts % 3], Values::Normal), ..routing }
    });
    each(routings, |routing| routing.check(context))
}

pub fn limits(context: &Context) -> Checked {
    let (most, sigmoid) = (Spec::new(MAX_EXPERTS, MAX_TOP_K), Router::sigmoid().renormalize());
    let specs = [
        most.router(Router::softmax().renormalize()).fused_shared_experts(MAX_SHARED_EXPERTS, 0.5),
        most.router(sigmoid.groups(MAX_GROUPS, 8)),
        most.router(sigmoid.groups(2, 1)),
        most.router(Router::sparse_mixer(0.2)),
        Spec::new(MAX_GROUPS, MAX_TOP_K).router(sigmoid.groups_by_best(MAX_GROUPS, MAX_GROUPS - 1)),
        Spec::new(MAX_TOP_K, MAX_TOP_K).router(Router::sqrt_softplus().renormalize()),
        Spec::new(1, 1).router(Router::softmax()),
    ];
    let routings = specs.into_iter().flat_map(|spec| {
        [(16, Values::Ties), (17, Values::Normal)].map(|(tokens, values)| Routing {
            logits: (DType::F32, values),
            ..Routing::new(spec, tokens, context.seed)
        })
    });
    each(routings, |routing| routing.check(context))
}

/// Each score function over its whole range, with every score in the output.
pub fn saturation(context: &Context) -> Checked {
    let scores = [Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus];
    let routings = scores.into_iter().flat_map(|score| {
        [Values::Wide, Values::Scaled, Values::Bits].map(|values| Routing {
            logits: (DType::F32, values),
            ..Routing::new(Spec::new(32, 32).router(Router::new(score)), 48, context.seed)
        })
    });
    each(routings, |routing| context.agree(&routing.job()).map(drop))
}

/// A few logits that differ in one low bit or not at all, on both sides of the last that is chosen.
pub fn last_bits(context: &Context) -> Checked {
    let shapes = [(40, 1), (128, 8), (256, 31), (512, 10), (896, 3)];
    each(shapes, |&(experts, top_k)| {
        let (spec, rng) = (Spec::new(experts, top_k).router(Router::sigmoid()), &mut context.rng());
        let rows = Vec::from_iter((0..48).map(|token| {
            let first = if token % 2 == 0 { 100.0 } else { -100.0 };
            let mut row = Vec::from_iter((0..experts).map(|place| first - place as f32));
            let place = if token % 4 < 2 { top_k - 1 } else { rng.usize(..top_k) };
            row[place + 1] = f32::from_bits(row[place].to_bits() ^ (1 << (token / 4) >> 1));
            rng.shuffle(&mut row);
            row
        }));
        let logits = Tensor::from_floats((DType::F32, 48, experts), |row, col| rows[row][col]);
        let job = Routing::new(spec, 48, context.seed).job().input_rows("logits", logits);
        context.agree(&job).map(drop)
    })
}

/// A bias that brings many keys, and so their groups' scores, within a few roundings of each other.
pub fn near_ties(context: &Context) -> Checked {
    let sigmoid = Router::sigmoid().renormalize();
    let specs = [
        Spec::new(256, 8).router(sigmoid.groups(8, 4)),
        Spec::new(40, 1).router(sigmoid.groups(10, 1)),
        Spec::new(96, 2).router(sigmoid.groups_by_best(4, 2)),
        Spec::new(896, 10).router(sigmoid),
    ];
    let cases = specs.into_iter().flat_map(|spec| [0.0, -3.0, 40.0].map(|centre| (spec, centre)));
    each(cases, |&(spec, centre): &(Spec, f32)| {
        let (experts, tokens, rng) = (spec.logits(), 64, &mut context.rng());
        let bias = Vec::from_iter((0..experts).map(|_| centre + 0.6 * rng.f32()));
        // Most tokens are clear, as a backend may stop looking for a shortcut that seldom works.
        let logits = Tensor::from_floats((DType::F32, tokens, experts), |token, expert| {
            let spread = if token % 5 == 0 { 2e-7 * (1 + token) as f32 } else { 0.1 };
            let score = 0.8 + spread * rng.f32() - (bias[expert] - centre);
            (score / (1.0 - score)).ln()
        });
        let bias = Tensor::from_floats((DType::F32, 1, experts), |_, expert| bias[expert]);
        let job = Routing::new(spec, tokens, context.seed).job();
        context.agree(&job.input_rows("logits", logits).input("bias", bias)).map(drop)
    })
}

/// Groups as wide as a team of lanes, which may tie, and may not fill its registers.
pub fn groups_of_32(context: &Context) -> Checked {
    let routings =
        [(2, 1), (3, 2), (8, 4), (11, 3), (16, 15)].into_iter().flat_map(|(groups, keep)| {
            let routers = [
                Router::sigmoid().groups(groups, keep),
                Router::softmax().groups_by_best(groups, keep),
            ];
            routers.into_iter().flat_map(move |router| {
                let routing =
                    Routing::new(Spec::new(32 * groups, 8).router(router), 6, context.seed);
                let bias = Some((DType::F32, Values::Hostile));
                [
                    Routing { logits: (DType::BF16, Values::Ties), ..routing.clone() },
                    Routing { bias, ..routing },
                ]
            })
        });
    each(routings, |routing| context.agree(&routing.job()).map(drop))
}

/// Sequences that are shorter and longer than a block of threads, the last one cut short.
pub fn expert_capacity(context: &Context) -> Checked {
    let shapes = [(1, 0, 7), (1, 3, 33), (2, 40, 300), (1, 100, 1100), (3, usize::MAX, usize::MAX)];
    let routings = shapes.map(|(top_k, capacity, length)| {
        let spec = Spec::new(8, top_k).router(Router::softmax().expert_capacity(capacity));
        let padding = Padding { count: Some(1190), mask: true };
        Routing { sequence_length: Some(length), padding, ..Routing::new(spec, 1200, context.seed) }
    });
    each(routings, |routing| routing.check(context))
}

/// Enough for many blocks, or several threads.
pub fn many_tokens(context: &Context) -> Checked {
    let spec = Spec::new(128, 4).router(Router::sigmoid().groups(4, 2).renormalize());
    let routing = Routing {
        logits: (DType::BF16, Values::Hostile),
        bias: Some((DType::F32, Values::Normal)),
        padding: Padding { count: Some(2500), mask: false },
        ..Routing::new(spec, 2563, context.seed)
    };
    each([routing], |routing| routing.check(context))
}
