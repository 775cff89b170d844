//! From named operands to the calls of the API. An optional argument is passed if the job has it.

use std::ops::RangeInclusive;

use moeity_core::{
    Combine, ExpertBatch, Experts, GatedMlp, Gather, Layout, MlpSpec, MlpWeights, Moe, Permute,
    Projection, Result, RouteInput, RowIndex, ScaleLayout, Shared, Sort, Status, Stream, ViewMut,
};

use crate::device::{Queue, Views};
use crate::job::Job;
use crate::storage::{DOWN, GATE, Gating, Storage, UP};

/// Up to this many tokens, routing and sorting share one launch.
const FUSED_TOKENS: usize = 16;

/// What a job runs, with the arguments that are not memory.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Route {
        sequence_length: Option<usize>,
    },
    Sort(Layout),
    RouteAndSort {
        sequence_length: Option<usize>,
        layout: Layout,
    },
    Permute(Scaling),
    Combine {
        weights_applied: bool,
    },
    Project {
        on_matrix_cores: bool,
    },
    /// The bundled experts: in place without an `input`, and dense without `counts`.
    Experts(Layout),
    /// The bundled experts in any form, which gather their input if there are `indices`.
    Mlp(Mlp),
    /// Every local stage in turn, with the experts in place unless there are `results`.
    Chain(Layout),
}

/// What the bundled experts compute, and how their gate, up and down are stored.
#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub spec: MlpSpec,
    pub gating: Gating,
    pub storage: [Storage; 3],
}

impl Mlp {
    fn run(&self, moe: &Moe, views: &mut Views<'_>, queue: &mut Queue<'_>) -> Result<()> {
        let (up, down) = (self.storage[1].weight(views, UP), self.storage[2].weight(views, DOWN));
        let stacked = match self.gating {
            Gating::Apart => MlpWeights::gated(self.storage[0].weight(views, GATE), up, down),
            Gating::Concatenated => MlpWeights::concatenated(up, down),
            Gating::Interleaved => MlpWeights::interleaved(up, down),
            Gating::Ungated => MlpWeights::ungated(up, down),
        };
        let (weights, output) = (stacked.unstack(moe.spec().experts)?, views.output("output"));
        let rows = output.as_view().rows();
        let mut mlp = GatedMlp::with_spec(queue.stream(), &weights, self.spec, rows)?;
        let index = RowIndex::new(Layout::sorted(), views.input("counts"), views.input("offsets"));
        let batch = match views.input_if("indices") {
            None => ExpertBatch::new(views.input("input"), output, index),
            Some(indices) => {
                let mut gather = Gather::new(indices, moe.spec().top_k);
                gather.weights = views.input_if("row_weights");
                ExpertBatch::gathered(views.input("input"), gather, output, index)
            }
        };
        let batch = batch
            .with(views.input_if("row_scales"), ExpertBatch::with_scales)
            .with(views.input_if("column_scales"), ExpertBatch::with_scales_column_major);
        queue.submit(|stream| mlp.run(stream, batch))
    }
}

/// What a permute does about scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    None,
    Quantize(ScaleLayout),
    Carry { column_major: bool },
}

/// Applies a builder's method if there is an argument for it.
pub trait Optional: Sized {
    fn with<T>(self, argument: Option<T>, method: impl FnOnce(Self, T) -> Self) -> Self {
        match argument {
            Some(argument) => method(self, argument),
            None => self,
        }
    }
}

impl<B> Optional for B {}

impl Call {
    /// The tokens that the job sorts, and so needs scratch for.
    pub fn sorted_tokens(self, job: &Job) -> Option<usize> {
        let sorts = matches!(self, Self::Sort(_) | Self::RouteAndSort { .. } | Self::Chain(_));
        sorts.then(|| job.get("ids").rows)
    }

    /// The launches that the job may take on a device.
    pub fn launches(self, job: &Job) -> Option<RangeInclusive<u64>> {
        let rows = |name| job.get(name).rows;
        Some(match self {
            Self::Route { .. } | Self::Combine { .. } if rows("ids") == 0 => 0..=0,
            Self::Permute(_) | Self::Project { .. } if rows("input") == 0 => 0..=0,
            Self::Experts(_) if rows("output") == 0 => 0..=0,
            Self::Permute(_) | Self::Combine { .. } => 1..=1,
            // An empty sort still has its counts and offsets to clear.
            Self::Sort(_) | Self::RouteAndSort { .. } if rows("ids") == 0 => 0..=1,
            Self::RouteAndSort { .. } if rows("ids") <= FUSED_TOKENS => 1..=1,
            Self::Route { .. } | Self::Sort(_) | Self::RouteAndSort { .. } => 1..=3,
            Self::Mlp(_) => 0..=2,
            Self::Project { .. } | Self::Experts(_) | Self::Chain(_) => return None,
        })
    }

    pub fn run<'a>(
        self,
        moe: &Moe,
        views: &mut Views<'a>,
        status: Option<&'a Status>,
        queue: &mut Queue<'_>,
    ) -> Result<()> {
        match self {
            Self::Route { sequence_length } => {
                let input = route_input(views, sequence_length, status);
                queue.submit(|s| moe.route(s, &input, views.output("ids"), views.output("weights")))
            }
            Self::Sort(layout) => {
                let sort = sort(views, layout, status);
                queue.submit(|s| moe.sort(s, views.input("ids"), views.input_if("weights"), sort))
            }
            Self::RouteAndSort { sequence_length, layout } => {
                let input = route_input(views, sequence_length, status);
                let (ids, weights) = (views.output("ids"), views.output("weights"));
                let sort = sort(views, layout, status);
                queue.submit(|stream| moe.route_and_sort(stream, &input, ids, weights, sort))
            }
            Self::Permute(scaling) => {
                queue.submit(|stream| moe.permute(stream, permute(views, scaling, status)))
            }
            Self::Combine { weights_applied } => {
                queue.submit(|stream| moe.combine(stream, combine(views, weights_applied, status)))
            }
            Self::Project { on_matrix_cores } => {
                let projection = Projection::new(moe.backend(), views.input("weight"))?
                    .with(views.input_if("bias"), Projection::bias);
                let projection =
                    if on_matrix_cores { projection.on_matrix_cores()? } else { projection };
                queue.submit(|s| projection.run(s, views.input("input"), views.output("output")))
            }
            Self::Experts(layout) => experts(moe, views, layout, queue),
            Self::Mlp(mlp) => mlp.run(moe, views, queue),
            Self::Chain(layout) => chain(moe, views, layout, queue),
        }
    }
}

fn route_input<'a>(
    views: &Views<'a>,
    sequence_length: Option<usize>,
    status: Option<&'a Status>,
) -> RouteInput<'a> {
    RouteInput::new(views.input("logits"))
        .with(views.input_if("bias"), RouteInput::bias)
        .with(views.input_if("expert_scales"), RouteInput::expert_scales)
        .with(views.input_if("given_ids"), RouteInput::given_ids)
        .with(views.input_if("table"), |input, table| input.hashed(table, views.input("input_ids")))
        .with(views.input_if("token_count"), RouteInput::token_count)
        .with(views.input_if("mask"), RouteInput::mask)
        .with(sequence_length, RouteInput::sequence_length)
        .with(status, RouteInput::status)
}

fn sort<'a>(views: &mut Views<'a>, layout: Layout, status: Option<&'a Status>) -> Sort<'a> {
    Sort::new(layout)
        .with(views.input_if("expert_map"), Sort::expert_map)
        .with(views.output_if("indices"), Sort::indices)
        .with(views.output_if("positions"), Sort::positions)
        .with(views.output_if("offsets"), Sort::offsets)
        .with(views.output_if("counts"), Sort::counts)
        .with(views.output_if("row_experts"), Sort::row_experts)
        .with(views.output_if("block_experts"), Sort::block_experts)
        .with(views.output_if("row_weights"), Sort::row_weights)
        .with(views.output_if("total"), Sort::total)
        .with(status, Sort::status)
        .scratch(views.output("scratch"))
}

fn permute<'a>(views: &mut Views<'a>, scaling: Scaling, status: Option<&'a Status>) -> Permute<'a> {
    let permute =
        Permute::new(views.input("input"), views.input("positions"), views.output("output"))
            .with(views.input_if("weights"), Permute::weights)
            .with(status, Permute::status);
    match scaling {
        Scaling::None => permute,
        Scaling::Quantize(layout) => permute.quantize(views.output("scales"), layout),
        Scaling::Carry { column_major: false } => {
            permute.carry_scales(views.input("input_scales"), views.output("scales"))
        }
        Scaling::Carry { column_major: true } => {
            permute.carry_scales_column_major(views.input("input_scales"), views.output("scales"))
        }
    }
}

fn combine<'a>(views: &mut Views<'a>, applied: bool, status: Option<&'a Status>) -> Combine<'a> {
    let [rows, ids, weights] = ["rows", "ids", "weights"].map(|name| views.input(name));
    let combine = match views.input_if("positions") {
        Some(positions) => Combine::permuted(rows, positions, ids, weights, views.output("output")),
        None => Combine::by_assignment(rows, ids, weights, views.output("output")),
    };
    let shared = views.input_if("shared").map(Shared::new);
    let shared = shared.map(|shared| shared.with(views.input_if("shared_gate"), Shared::gate));
    (if applied { combine.weights_applied() } else { combine })
        .with(views.input_if("expert_map"), Combine::expert_map)
        .with(views.input_if("identity_input"), Combine::identity_input)
        .with(shared, Combine::shared)
        .with(status, Combine::status)
}

/// The experts whose matrices are stacked in `gate`, `up` and `down`.
fn gated_mlp<'a>(
    moe: &Moe,
    views: &Views<'a>,
    stream: &Stream,
    rows: usize,
) -> Result<GatedMlp<'a>> {
    let count = moe.spec().computed_experts();
    let matrix = |name, expert: usize| {
        let each = views.input(name).rows() / count;
        views.input(name).slice_rows(expert * each..(expert + 1) * each)
    };
    let weights = |e| Ok(MlpWeights::new(matrix("gate", e)?, matrix("up", e)?, matrix("down", e)?));
    GatedMlp::new(stream, &(0..count).map(weights).collect::<Result<Vec<_>>>()?, rows)
}

fn experts(moe: &Moe, views: &mut Views<'_>, layout: Layout, queue: &mut Queue<'_>) -> Result<()> {
    let output = views.output("output");
    let mut mlp = gated_mlp(moe, views, queue.stream(), output.as_view().rows())?;
    queue.submit(|stream| {
        let Some(counts) = views.input_if("counts") else {
            return mlp.run_dense(stream, views.input("input"), output);
        };
        let index = RowIndex::new(layout, counts, views.input("offsets"));
        match views.input_if("input") {
            Some(input) => mlp.run(stream, ExpertBatch::new(input, output, index)),
            None => mlp.run(stream, ExpertBatch::in_place(output, index)),
        }
    })
}

fn chain(moe: &Moe, views: &mut Views<'_>, layout: Layout, queue: &mut Queue<'_>) -> Result<()> {
    let input = views.input("input");
    let [mut logits, mut ids, mut weights, mut positions, mut counts, mut offsets, mut rows] =
        ["logits", "ids", "weights", "positions", "counts", "offsets", "rows"]
            .map(|name| views.output(name));
    let mut results = views.output_if("results");
    let projection = Projection::new(moe.backend(), views.input("weight"))?;
    let mut mlp = gated_mlp(moe, views, queue.stream(), rows.as_view().rows())?;
    queue.submit(|stream| {
        projection.run(stream, input, logits.reborrow())?;
        let sort = Sort::new(layout)
            .positions(positions.reborrow())
            .counts(counts.reborrow())
            .offsets(offsets.reborrow())
            .scratch(views.output("scratch"));
        let route = RouteInput::new(logits.as_view());
        moe.route_and_sort(stream, &route, ids.reborrow(), weights.reborrow(), sort)?;
        let [ids, weights, positions] = [&ids, &weights, &positions].map(ViewMut::as_view);
        moe.permute(stream, Permute::new(input, positions, rows.reborrow()).weights(weights))?;
        let index = RowIndex::new(layout, counts.as_view(), offsets.as_view());
        let batch = match &mut results {
            Some(results) => ExpertBatch::new(rows.as_view(), results.reborrow(), index),
            None => ExpertBatch::in_place(rows.reborrow(), index),
        };
        mlp.run(stream, batch)?;
        let results = results.as_ref().unwrap_or(&rows).as_view();
        let combine = Combine::permuted(results, positions, ids, weights, views.output("output"));
        moe.combine(stream, combine.identity_input(input))
    })
}
