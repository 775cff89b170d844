//! Counting and sorting into every layout.

use fastrand::Rng;
use moeity_core::limits::{MAX_EXPERTS, MAX_ROWS, MAX_SHARED_EXPERTS, MAX_TOP_K};
use moeity_core::{Arrangement, DType, Layout, Moe, Router, Spec};
use proptest::prelude::*;

use super::route::Routing;
use crate::calls::Call;
use crate::context::{Checked, Context, each, ensure};
use crate::job::{Job, Placement};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::values::{Holes, IDS, Skew, Values, WORDS, expert_map, pick};

const OUTPUTS: [&str; 8] = [
    "indices",
    "positions",
    "offsets",
    "counts",
    "row_experts",
    "block_experts",
    "row_weights",
    "total",
];

/// A layout and what is asked of it.
#[derive(Clone, Debug)]
pub struct Arranging {
    layout: Layout,
    keep_remote: bool,
    outputs: Vec<&'static str>,
    /// Entries beyond what each output needs.
    spare: usize,
    map: Holes,
}

impl Arranging {
    /// Every output.
    pub fn new(layout: Layout) -> Self {
        Self { layout, keep_remote: false, outputs: OUTPUTS.into(), spare: 1, map: Holes::None }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let some = proptest::sample::subsequence(&OUTPUTS[..], 1..OUTPUTS.len());
        fields!(Arranging {
            layout: any::layout(130),
            keep_remote: chance(0.4),
            outputs: prop_oneof![some, Just(OUTPUTS.to_vec())],
            spare: 0..3_usize,
            map: prop_oneof![Just(Holes::None), one_of(Holes::ALL)],
        })
    }

    pub fn layout(&self) -> Layout {
        let has_blocks = matches!(self.layout.arrangement, Arrangement::Blocks(_));
        if self.keep_remote && has_blocks { self.layout.keep_remote() } else { self.layout }
    }

    /// Adds the expert map and the outputs to a job that sorts.
    pub fn add_to(&self, mut job: Job, tokens: usize, rng: &mut Rng) -> Checked<Job> {
        let spec = job.spec;
        let layout = self.layout();
        for &name in &self.outputs {
            let len = match name {
                "positions" => tokens * spec.ids_per_token(),
                "offsets" => layout.experts(&spec) + 1,
                "counts" => layout.experts(&spec),
                "block_experts" if matches!(layout.arrangement, Arrangement::Masked(_)) => continue,
                "block_experts" => layout.blocks(&spec, tokens)?,
                "total" => 1,
                _ => layout.rows(&spec, tokens)?,
            };
            let dtype = if name == "row_weights" { DType::F32 } else { pick(rng, WORDS) };
            job = job.output(name, (dtype, 1, len + self.spare));
        }
        let map = |local| expert_map(rng, spec.computed_experts(), local, self.map);
        Ok(job.input_if("expert_map", spec.local_experts.map(map)))
    }
}

#[derive(Clone, Debug)]
pub struct Sorting {
    pub spec: Spec,
    pub tokens: usize,
    pub ids: (DType, Skew, Holes),
    pub arranging: Arranging,
    pub placement: Placement,
    pub status: bool,
    pub seed: u64,
}

impl Sorting {
    pub fn new(spec: Spec, tokens: usize, layout: Layout, seed: u64) -> Self {
        let (ids, arranging) = ((DType::I32, Skew::Uniform, Holes::None), Arranging::new(layout));
        Self { spec, tokens, ids, arranging, placement: Placement::Dense, status: true, seed }
    }

    pub fn job(&self) -> Checked<Job> {
        let rng = &mut Rng::with_seed(self.seed);
        let &Self { spec, tokens, ids: (dtype, skew, holes), .. } = self;
        let experts = spec.computed_experts() + spec.identity_experts;
        let has_weights = self.arranging.outputs.contains(&"row_weights") || rng.bool();
        let weights = Values::Bits.tensor(rng, (DType::F32, tokens, spec.ids_per_token()));
        let job = Job::new(spec, Call::Sort(self.arranging.layout()))
            .placed(self.placement)
            .with_status(self.status)
            .input("ids", skew.ids(rng, (dtype, tokens, spec.ids_per_token()), experts, holes))
            .input_if("weights", has_weights.then_some(weights));
        self.arranging.add_to(job, tokens, rng)
    }

    fn check(&self, context: &Context) -> Checked {
        context.agree(&self.job()?).map(drop)
    }
}

pub fn presets(rows: usize) -> [Layout; 5] {
    let padded = [Layout::aligned, Layout::aiter, Layout::contiguous, Layout::masked];
    let [aligned, aiter, contiguous, masked] = padded.map(|preset| preset(rows));
    [Layout::sorted(), aligned, aiter, contiguous, masked]
}

pub fn random(context: &Context) -> Checked {
    let sortings = fields!(Sorting {
        spec: any::mapped(any::spec(MAX_EXPERTS, MAX_TOP_K)),
        tokens: any::size(0, 4200),
        ids: (one_of(IDS), one_of(Skew::ALL), one_of(Holes::ALL)),
        arranging: Arranging::any(),
        placement: any::placement(),
        status: chance(0.9),
        seed: any::seed(),
    });
    let sortings = sortings.prop_map(|sorting| Sorting {
        tokens: any::within(sorting.tokens, sorting.spec.ids_per_token(), 10_000),
        ..sorting
    });
    context.random(sortings, |sorting| sorting.check(context))
}

/// Both sides of each number of ids at which a sort may take another warp, block or pass.
pub fn boundaries(context: &Context) -> Checked {
    let sizes = (4..=13).flat_map(|power| [0, 1, 2].map(|step| (1_usize << power) + step - 1));
    let sortings = sizes.enumerate().map(|(i, tokens)| {
        Sorting::new(Spec::new(37, 1), tokens, presets(24)[i % 5], context.seed)
    });
    each(sortings, |sorting| sorting.check(context))
}

pub fn many_ids(context: &Context) -> Checked {
    let most = Spec::new(MAX_EXPERTS, MAX_TOP_K).fused_shared_experts(MAX_SHARED_EXPERTS, 1.0);
    let shapes = [
        (Spec::new(256, 8), 9001, Layout::aligned(64), Skew::Uniform),
        (Spec::new(257, 9).local_experts(33), 3000, Layout::aiter(32), Skew::Hot),
        (Spec::new(8, 2), 20_000, Layout::masked(6000), Skew::Hot),
        (Spec::new(20, 4), 18_000, Layout::aligned(4), Skew::Uniform),
        (most, 400, Layout::contiguous(3), Skew::Uniform),
    ];
    let sortings = shapes.map(|(spec, tokens, layout, skew)| Sorting {
        ids: (DType::I64, skew, Holes::RareFault),
        ..Sorting::new(spec, tokens, layout, context.seed)
    });
    each(sortings, |sorting| sorting.check(context))
}

/// Few tokens with much padding, which a GPU shares among blocks that have nothing else to do.
pub fn mostly_padding(context: &Context) -> Checked {
    let plain = Spec::new(100, 3).router(Router::softmax());
    let specs = [
        plain,
        plain.local_experts(70),
        plain.fused_shared_experts(2, 0.5),
        plain.identity_experts(9),
    ];
    let sizes = [(1, 96), (16, 128), (17, 128), (700, 200)];
    let jobs = sizes.into_iter().enumerate().flat_map(|(turn, (tokens, block))| {
        let layouts = presets(block).into_iter().skip(1).enumerate();
        layouts.map(move |(index, layout)| (specs[(turn + index) % 4], tokens, layout))
    });
    each(jobs, |&(spec, tokens, layout)| {
        let job = Routing::new(spec, tokens, context.seed).sorted_job(&Arranging::new(layout))?;
        context.agree(&job).map(drop)
    })
}

/// No output may depend on another having been asked for.
pub fn each_output_alone(context: &Context) -> Checked {
    let sortings = OUTPUTS.into_iter().flat_map(|output| {
        [5, 1500].map(|tokens| {
            let mut sorting =
                Sorting::new(Spec::new(20, 3), tokens, Layout::aligned(8), context.seed);
            (sorting.arranging.outputs, sorting.arranging.spare) = (vec![output], 0);
            Sorting { ids: (DType::U32, Skew::Hot, Holes::Faulty), ..sorting }
        })
    });
    each(sortings, |sorting| sorting.check(context))
}

/// Every job is held to its launches. These are the sizes around the limit of one.
pub fn launches(context: &Context) -> Checked {
    let routers = [Router::softmax(), Router::softmax().expert_capacity(3)];
    let routings = routers.into_iter().flat_map(|router| {
        let spec = Spec::new(16, 2).router(router);
        [0, 1, 2, 15, 16, 17, 32, 33, 5000].map(|tokens| Routing::new(spec, tokens, context.seed))
    });
    let arranging = Arranging::new(Layout::aligned(16));
    each(routings, |routing| context.agree(&routing.sorted_job(&arranging)?).map(drop))
}

pub fn linear_scratch(context: &Context) -> Checked {
    let specs = [Spec::new(8, 2), Spec::new(256, 8), Spec::new(MAX_EXPERTS, MAX_TOP_K)];
    each(specs, |spec| {
        let moe = Moe::plan(context.device.backend(), spec)?;
        let mut before = moe.sort_scratch_bytes(0);
        for tokens in (0..=24).map(|power| 1 << power) {
            let bytes = moe.sort_scratch_bytes(tokens);
            ensure!(bytes >= before, "scratch falls from {before} to {bytes} at {tokens} tokens");
            // A few words for each id, and a histogram for each of some blocks or threads.
            let most = 16 * tokens * spec.ids_per_token() + 4096 * (spec.experts + 16);
            ensure!(bytes <= most, "{tokens} tokens need {bytes} bytes of scratch, above {most}");
            before = bytes;
        }
        Ok(())
    })
}

/// Layouts that end at the limit, with the outputs that need no memory for each row.
pub fn row_limit(context: &Context) -> Checked {
    let sortings = [5, 1500].into_iter().flat_map(|tokens| {
        let block = (MAX_ROWS - 2 * tokens) / 7;
        [Layout::masked(MAX_ROWS / 7), Layout::aligned(block), Layout::aiter(block)].map(|layout| {
            let mut sorting = Sorting::new(Spec::new(7, 2), tokens, layout, context.seed);
            sorting.arranging.outputs =
                vec!["positions", "offsets", "counts", "block_experts", "total"];
            sorting
        })
    });
    each(sortings, |sorting| sorting.check(context))
}
