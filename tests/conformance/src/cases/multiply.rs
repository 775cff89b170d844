//! The bundled matrix products. Each backend sums in its own order, so they are held to f64 by the
//! error bound of an f32 sum in any order. That bound would hide one lost term of a long row, so
//! each product also has a case on small integers, whose sums are exact.

use fastrand::Rng;
use moeity_core::limits::MAX_HIDDEN;
use moeity_core::{DType, Layout, Shape, Spec};
use proptest::prelude::*;

use crate::calls::Call;
use crate::context::{Checked, Context, each, ensure};
use crate::job::{Job, Operand, Placement, Role};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::tensor::Tensor;
use crate::values::{FLOATS, Values, WORDS, normal, pick};

/// The relative error of one rounding to f32.
const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// The largest slope of SiLU.
const SILU_SLOPE: f64 = 1.1;

/// An exact value, and how far an f32 computation of it can be off.
#[derive(Clone, Copy)]
struct Bounded {
    value: f64,
    error: f64,
}

impl Bounded {
    fn exact(value: f32) -> Self {
        Self { value: value.into(), error: 0.0 }
    }

    /// Whatever the order, no term goes through more roundings than there are terms.
    fn dot(inputs: &[Self], weights: &[f32]) -> Self {
        let roundings = (inputs.len() + 1) as f64 * ROUNDING;
        let growth = roundings / (1.0 - roundings);
        let (mut value, mut error) = (0.0, 0.0);
        for (input, &weight) in inputs.iter().zip(weights) {
            value += input.value * f64::from(weight);
            error += (input.error + growth * (input.value.abs() + input.error))
                * f64::from(weight.abs());
        }
        Self { value, error }
    }

    /// `silu(self) · up`, allowing 16 roundings for the exponential, a division and two products.
    fn gating(self, up: Self) -> Self {
        let silu = self.value / (1.0 + (-self.value).exp());
        let (value, largest_up) = (silu * up.value, up.value.abs() + up.error);
        let carried = SILU_SLOPE * self.error * largest_up + silu.abs() * up.error;
        Self { value, error: carried + 16.0 * ROUNDING * (value.abs() + carried) }
    }

    fn check(self, output: &Tensor, row: usize, col: usize) -> Checked {
        let (relative, subnormal) = match output.dtype {
            DType::BF16 => (2_f64.powi(-8), 1e-37),
            DType::F16 => (2_f64.powi(-11), 2_f64.powi(-25)),
            _ => (ROUNDING, 1e-37),
        };
        let Self { value, error } = self;
        let bound = error + relative * (value.abs() + error) + subnormal;
        let found = output.float(row * output.cols + col);
        ensure!(
            (f64::from(found) - value).abs() <= bound,
            "`output`[{row}, {col}] is {found:e}, but f64 gives {value:e} ± {bound:e}"
        );
        Ok(())
    }
}

fn exact_row(tensor: &Tensor, row: usize) -> Vec<Bounded> {
    tensor.select([row]).floats().into_iter().map(Bounded::exact).collect()
}

/// Weights that keep a product's magnitude near its input's.
pub fn weights(rng: &mut Rng, shape: Shape) -> Tensor {
    let scale = (shape.2 as f32).sqrt().recip();
    Tensor::from_floats(shape, |_, _| scale * normal(rng))
}

#[derive(Clone, Debug)]
pub struct Projecting {
    pub tokens: usize,
    hidden: usize,
    outputs: usize,
    input: DType,
    weight: DType,
    bias: Option<DType>,
    on_matrix_cores: bool,
    placement: Placement,
    seed: u64,
}

impl Projecting {
    fn new(tokens: usize, hidden: usize, outputs: usize, seed: u64) -> Self {
        let (input, weight, placement) = (DType::BF16, DType::BF16, Placement::Dense);
        Self {
            tokens,
            hidden,
            outputs,
            input,
            weight,
            bias: None,
            on_matrix_cores: false,
            placement,
            seed,
        }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let projectings = fields!(Projecting {
            tokens: any::size(0, 70),
            hidden: any::hidden(),
            outputs: any::size(1, 260),
            input: one_of(FLOATS),
            weight: one_of(FLOATS),
            bias: proptest::option::of(one_of(FLOATS)),
            on_matrix_cores: chance(0.4),
            placement: any::placement(),
            seed: any::seed(),
        });
        projectings.prop_map(|projecting| {
            let outputs = any::within(projecting.outputs, projecting.hidden, 70_000);
            let tokens =
                any::within(projecting.tokens, outputs * (projecting.hidden + 300), 700_000);
            // Matrix cores take only an input of the weight's type.
            let is_alike = projecting.on_matrix_cores && projecting.seed % 4 != 0;
            let input = if is_alike { projecting.weight } else { projecting.input };
            Self { tokens, outputs, input, ..projecting }
        })
    }

    pub fn job(&self) -> Job {
        self.job_of(|rng, shape| Values::Normal.tensor(rng, shape))
    }

    fn job_of(&self, tensor: impl Fn(&mut Rng, Shape) -> Tensor) -> Job {
        let rng = &mut Rng::with_seed(self.seed);
        Job::new(Spec::new(1, 1), Call::Project { on_matrix_cores: self.on_matrix_cores })
            .placed(self.placement)
            .input_rows("input", tensor(rng, (self.input, self.tokens, self.hidden)))
            .input_rows("weight", tensor(rng, (self.weight, self.outputs, self.hidden)))
            .input_if("bias", self.bias.map(|dtype| tensor(rng, (dtype, 1, self.outputs))))
            .output_rows("output", (DType::F32, self.tokens, self.outputs), Role::Computed)
    }

    fn check(&self, context: &Context) -> Checked {
        let job = self.job();
        let outcome = context.device.run(&job)?;
        let weights = job.get("weight").floats();
        for token in 0..self.tokens {
            let input = exact_row(job.get("input"), token);
            for (col, weights) in weights.chunks(self.hidden).enumerate() {
                let Bounded { value, error } = Bounded::dot(&input, weights);
                let bias = job.find("bias").map_or(0.0, |bias| bias.float(col).into());
                // The bias may be the sum's first term as well as its last.
                let error = error + (self.hidden + 1) as f64 * ROUNDING * f64::abs(bias);
                Bounded { value: value + bias, error }.check(outcome.get("output"), token, col)?;
            }
        }
        Ok(())
    }

    /// Sums of small positive and negative integers are exact in any order, so that one lost
    /// term shows however long the row is.
    fn check_exactly(&self, context: &Context) -> Checked {
        let integers = [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0];
        let job = self.job_of(|rng, shape| Tensor::from_floats(shape, |_, _| pick(rng, &integers)));
        context.agree(&job).map(drop)
    }
}

pub fn projection(context: &Context) -> Checked {
    context.random_share(2, Projecting::any(), |projecting| projecting.check(context))
}

pub fn exact_projection(context: &Context) -> Checked {
    context.random_share(2, Projecting::any(), |projecting| projecting.check_exactly(context))?;
    let shapes = [(2, MAX_HIDDEN, 3), (1, 7168, 256), (13, 7168, 9), (67, 1030, 60)];
    let projectings = shapes
        .map(|(tokens, hidden, outputs)| Projecting::new(tokens, hidden, outputs, context.seed));
    let tiled = projectings.clone().map(|it| Projecting { on_matrix_cores: true, ..it });
    each(projectings.into_iter().chain(tiled), |projecting| projecting.check_exactly(context))
}

#[derive(Clone, Debug)]
struct Multiplying {
    /// Each expert's rows, and the padding after them.
    segments: Vec<(usize, usize)>,
    hidden: usize,
    intermediate: usize,
    /// The types of the input, the weights and the output.
    dtypes: [DType; 3],
    in_place: bool,
    /// Whether one expert that has every row runs without an index.
    dense: bool,
    placement: Placement,
    seed: u64,
}

/// Adds the stacked matrices of `job.spec`'s experts.
pub fn with_experts(job: Job, rng: &mut Rng, (dtype, intermediate, hidden): Shape) -> Job {
    let experts = job.spec.computed_experts();
    job.input_rows("gate", weights(rng, (dtype, experts * intermediate, hidden)))
        .input_rows("up", weights(rng, (dtype, experts * intermediate, hidden)))
        .input_rows("down", weights(rng, (dtype, experts * hidden, intermediate)))
}

fn sign(rng: &mut Rng) -> f32 {
    pick(rng, &[-1.0, 1.0])
}

/// Adds matrices of ±1, for inputs of ±1 whose first column is 1. The weights of that column keep
/// each gate above 32, where SiLU changes no f32, and make each up product odd, and so not zero.
fn with_integer_experts(job: Job, rng: &mut Rng, (dtype, intermediate, hidden): Shape) -> Job {
    let experts = job.spec.computed_experts();
    let mut matrix = |rows, cols, first: usize| {
        let value = |_, col| if col == 0 { first as f32 } else { sign(rng) };
        Tensor::from_floats((dtype, experts * rows, cols), value)
    };
    // Eight standard deviations of the other columns' sum.
    let lift = (32 + 8 * hidden.isqrt()).next_power_of_two();
    job.input_rows("gate", matrix(intermediate, hidden, lift))
        .input_rows("up", matrix(intermediate, hidden, 2 - hidden % 2))
        .input_rows("down", matrix(hidden, intermediate, 1))
}

impl Multiplying {
    fn new(segments: &[(usize, usize)], hidden: usize, intermediate: usize, seed: u64) -> Self {
        let (segments, dtypes, placement) = (segments.into(), [DType::BF16; 3], Placement::Dense);
        Self {
            segments,
            hidden,
            intermediate,
            dtypes,
            in_place: true,
            dense: false,
            placement,
            seed,
        }
    }

    /// Each row's expert.
    fn owners(&self) -> Vec<Option<usize>> {
        let rows = self.segments.iter().enumerate().flat_map(|(expert, &(rows, padding))| {
            (0..rows + padding).map(move |row| (row < rows).then_some(expert))
        });
        rows.collect()
    }

    fn job(&self) -> Job {
        self.job_of(|rng, _| normal(rng), with_experts)
    }

    /// `value` gives the input in a column.
    fn job_of(
        &self,
        value: impl Fn(&mut Rng, usize) -> f32,
        with_experts: fn(Job, &mut Rng, Shape) -> Job,
    ) -> Job {
        let rng = &mut Rng::with_seed(self.seed);
        let (owners, experts) = (self.owners(), self.segments.len());
        let [input, weight, output] = self.dtypes;
        let value =
            |row: usize, col| if owners[row].is_some() { value(rng, col) } else { f32::NAN };
        let tensor = Tensor::from_floats((input, owners.len(), self.hidden), value);
        let job = Job::new(Spec::new(experts, 1), Call::Experts(Layout::sorted()));
        let job = with_experts(job, rng, (weight, self.intermediate, self.hidden));
        let job = match self.in_place && !self.dense {
            true => {
                job.operand(Operand { name: "output", tensor, role: Role::Computed, strided: true })
            }
            false => job.input_rows("input", tensor).output_rows(
                "output",
                (output, owners.len(), self.hidden),
                Role::Computed,
            ),
        };
        let start = |expert| self.segments[..expert].iter().map(|s| (s.0 + s.1) as i64).sum();
        let offsets = Tensor::from_integers((pick(rng, WORDS), 1, experts + 1), |_, e| start(e));
        let count = |_, expert: usize| self.segments[expert].0 as i64;
        let counts = Tensor::from_integers((pick(rng, WORDS), 1, experts), count);
        job.placed(self.placement)
            .input("offsets", offsets)
            .input_if("counts", (!self.dense).then_some(counts))
    }

    fn check(&self, context: &Context) -> Checked {
        let job = self.job();
        let outcome = context.device.run(&job)?;
        let (before, output) = (job.get("output"), outcome.get("output"));
        let [gate, up, down] = ["gate", "up", "down"].map(|name| job.get(name).floats());
        let size = self.hidden * self.intermediate;
        for (row, owner) in self.owners().into_iter().enumerate() {
            let Some(expert) = owner else {
                ensure!(output.row(row) == before.row(row), "padding row {row} was written");
                continue;
            };
            let input = exact_row(job.find("input").unwrap_or(before), row);
            let [gate, up, down] = [&gate, &up, &down].map(|all| &all[expert * size..][..size]);
            let inner = gate.chunks(self.hidden).zip(up.chunks(self.hidden));
            let inner =
                inner.map(|(gate, up)| Bounded::dot(&input, gate).gating(Bounded::dot(&input, up)));
            let inner: Vec<_> = inner.collect();
            for (col, down) in down.chunks(self.intermediate).enumerate() {
                Bounded::dot(&inner, down).check(output, row, col)?;
            }
        }
        Ok(())
    }

    /// All three products are sums of integers, none of them zero, that stay below 2²⁴.
    fn check_exactly(&self, context: &Context) -> Checked {
        // A narrower output would round a lost term away.
        let [input, weight, _] = self.dtypes;
        let (dtypes, in_place) =
            ([input, weight, DType::F32], self.in_place && input == DType::F32);
        let value = |rng: &mut Rng, col| if col == 0 { 1.0 } else { sign(rng) };
        let job = Self { dtypes, in_place, ..self.clone() }.job_of(value, with_integer_experts);
        context.agree(&job).map(drop)
    }
}

/// A projection and a run of experts, with at least nine rows in every matrix.
pub(super) fn small_jobs(seed: u64) -> [Job; 2] {
    let experts = Multiplying { in_place: false, ..Multiplying::new(&[(9, 0)], 64, 16, seed) };
    [Projecting::new(9, 64, 9, seed).job(), experts.job()]
}

fn any_multiplying() -> impl Strategy<Value = Multiplying> {
    let segment = (prop_oneof![0..3_usize, any::size(0, 34)], 0..3_usize);
    let multiplyings = fields!(Multiplying {
        segments: proptest::collection::vec(segment, 1..7),
        hidden: any::size(1, 520),
        intermediate: any::size(1, 260),
        dtypes: [one_of(FLOATS), one_of(FLOATS), one_of(FLOATS)],
        in_place: chance(0.5),
        dense: chance(0.2),
        placement: any::placement(),
        seed: any::seed(),
    });
    multiplyings.prop_map(|mut multiplying| {
        if multiplying.dense {
            multiplying.segments = vec![(multiplying.segments[0].0, 0)];
        }
        let each = multiplying.owners().len() * (multiplying.hidden + 300);
        Multiplying {
            intermediate: any::within(multiplying.intermediate, each, 500_000),
            ..multiplying
        }
    })
}

pub fn experts(context: &Context) -> Checked {
    context.random_share(2, any_multiplying(), |multiplying| multiplying.check(context))
}

pub fn exact_experts(context: &Context) -> Checked {
    context.random_share(4, any_multiplying(), |multiplying| multiplying.check_exactly(context))?;
    // Long rows in each product, whole and ragged, for one token and for a batch.
    let multiplyings =
        [(7168, 8), (7165, 3), (8, 7168), (3, 7165)].map(|(hidden, intermediate)| {
            Multiplying::new(&[(1, 1), (13, 0)], hidden, intermediate, context.seed)
        });
    each(multiplyings, |multiplying| multiplying.check_exactly(context))
}

/// Wide enough for several threads and tiles: one token, a batch, many experts, and long rows.
pub fn model_shapes(context: &Context) -> Checked {
    let sparse: Vec<_> = (0..300).map(|expert| (usize::from(expert % 97 == 8), 0)).collect();
    let multiplyings = [
        Multiplying::new(&[(1, 0), (0, 0), (1, 3)], 1024, 384, context.seed),
        Multiplying::new(&[(70, 2), (9, 0)], 264, 136, context.seed),
        Multiplying::new(&sparse, 24, 16, context.seed),
        Multiplying::new(&[(2, 1)], 7168, 3, context.seed),
        Multiplying::new(&[(2, 1)], 3, 7168, context.seed),
    ];
    each(multiplyings, |multiplying| multiplying.check(context))
}

/// Three experts' offsets and counts that overlap, descend or pass the last of 20 rows.
pub(super) const BAD_SEGMENTS: [([i64; 3], [i64; 3]); 5] = {
    let most = i32::MAX as i64;
    [
        ([0, 0, 0], [20, 20, 20]),
        ([15, 8, 0], [5, 9, 10]),
        ([0, 19, 21], [1, 5, 5]),
        ([-1, most, 3], [2, most, -1]),
        ([most + 1, 0, -2], [most + 1, most, 4]),
    ]
};

/// They give anything, but only in the output.
pub fn bad_segments(context: &Context) -> Checked {
    let inputs =
        BAD_SEGMENTS.into_iter().flat_map(|segments| [true, false].map(|flag| (segments, flag)));
    each(inputs, |&((offsets, counts), in_place)| {
        let base = Multiplying::new(&[(5, 0), (5, 0), (10, 0)], 136, 72, context.seed);
        let words = |words: [i64; 3]| Tensor::from_integers((DType::I32, 1, 3), |_, i| words[i]);
        let job = Multiplying { in_place, ..base }.job();
        let job = job.input("offsets", words(offsets)).input("counts", words(counts));
        context.device.run(&job).map(drop)
    })
}
