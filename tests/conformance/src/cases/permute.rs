//! Moving tokens to their rows: as they are, weighted, quantised, or with their scales.

use fastrand::Rng;
use moeity_core::limits::{MAX_HIDDEN, MAX_TOP_K};
use moeity_core::{DType, ScaleLayout, Spec};
use proptest::prelude::*;

use crate::calls::{Call, Scaling};
use crate::context::{Checked, Context, each};
use crate::job::{Job, Placement, Role};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::tensor::Tensor;
use crate::values::{FLOATS, FP8, Holes, Values, WORDS, pick, shuffled};

pub const SCALE_LAYOUTS: &[ScaleLayout] = &[
    ScaleLayout::RowMajor,
    ScaleLayout::ColumnMajor,
    ScaleLayout::Ue8m0RowMajor,
    ScaleLayout::Ue8m0ColumnMajor,
];

const OPAQUE: &[DType] =
    &[DType::U8, DType::F8E4M3Fn, DType::F8E4M3Fnuz, DType::I32, DType::U32, DType::I64];

#[derive(Clone, Debug)]
pub struct Permuting {
    pub spec: Spec,
    pub tokens: usize,
    pub hidden: usize,
    pub input: (DType, Values),
    pub weights: Option<Values>,
    pub scales: Scales,
    pub positions: Holes,
    /// Rows that no position names.
    pub spare_rows: usize,
    pub placement: Placement,
    pub status: bool,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    None,
    Quantize(DType, ScaleLayout),
    Carry { dtype: DType, columns: usize, column_major: bool },
}

impl Permuting {
    pub fn new(top_k: usize, tokens: usize, hidden: usize, seed: u64) -> Self {
        Self {
            spec: Spec::new(MAX_TOP_K, top_k),
            tokens,
            hidden,
            input: (DType::BF16, Values::Bits),
            weights: None,
            scales: Scales::None,
            positions: Holes::None,
            spare_rows: 0,
            placement: Placement::Dense,
            status: true,
            seed,
        }
    }

    fn any(
        dtypes: Vec<DType>,
        scales: impl Strategy<Value = Scales>,
    ) -> impl Strategy<Value = Self> {
        let specs = (any::spec(MAX_TOP_K, MAX_TOP_K), chance(0.4))
            .prop_map(|(spec, on_input)| if on_input { spec.weight_on_input() } else { spec });
        let permutings = fields!(Permuting {
            spec: specs,
            tokens: any::size(0, 300),
            hidden: any::hidden(),
            input: (one_of(&dtypes), one_of(Values::ALL)),
            weights: proptest::option::of(one_of(Values::ALL)),
            scales: scales,
            positions: one_of(Holes::ALL),
            spare_rows: 0..6_usize,
            placement: any::placement(),
            status: chance(0.9),
            seed: any::seed(),
        });
        permutings.prop_map(|mut permuting| {
            let Self { spec, hidden, scales, input, tokens, .. } = &mut permuting;
            spec.weight_on_input &=
                FLOATS.contains(&input.0) && !matches!(scales, Scales::Carry { .. });
            *hidden = any::within(*hidden, spec.ids_per_token(), 300_000);
            *tokens = any::within(*tokens, spec.ids_per_token() * (*hidden + 64), 100_000);
            permuting
        })
    }

    pub fn job(&self) -> Job {
        let rng = &mut Rng::with_seed(self.seed);
        let &Self { spec, tokens, hidden, input: (dtype, values), .. } = self;
        let rows = tokens * spec.ids_per_token() + self.spare_rows;
        let mut free = shuffled(rng, rows);
        let shape = (pick(rng, WORDS), tokens, spec.ids_per_token());
        let positions = self.positions.tensor(rng, shape, rows, |_| free.pop().unwrap_or(0));
        let weights = self.weights.or(spec.weight_on_input.then_some(Values::Normal));
        let weights =
            weights.map(|values| values.tensor(rng, (DType::F32, tokens, spec.ids_per_token())));
        let role = if spec.weight_on_input { Role::Computed } else { Role::Moved };
        let job = Job::new(spec, Call::Permute(Scaling::None))
            .placed(self.placement)
            .with_status(self.status)
            .input_rows("input", values.tensor(rng, (dtype, tokens, hidden)))
            .input("positions", positions)
            .input_if("weights", weights)
            .output_rows("output", (dtype, rows, hidden), role);
        match self.scales {
            Scales::None => job,
            Scales::Quantize(fp8, layout) => {
                Job { call: Call::Permute(Scaling::Quantize(layout)), ..job }
                    .output_rows("output", (fp8, rows, hidden), Role::Computed)
                    .output_rows("scales", layout.shape(rows, hidden), Role::Computed)
            }
            Scales::Carry { dtype, columns, column_major } => {
                let shape = match column_major {
                    true => (dtype, columns, rows.next_multiple_of(4)),
                    false => (dtype, rows, columns),
                };
                Job { call: Call::Permute(Scaling::Carry { column_major }), ..job }
                    .input_rows("input_scales", Values::Bits.tensor(rng, (dtype, tokens, columns)))
                    .output_rows("scales", shape, Role::Moved)
            }
        }
    }

    fn check(&self, context: &Context) -> Checked {
        context.agree(&self.job()).map(drop)
    }

    /// The same shape copied, weighted, quantised and with carried scales.
    fn variants(self) -> [Self; 4] {
        let normal = Self { input: (self.input.0, Values::Normal), ..self.clone() };
        let layout = SCALE_LAYOUTS[self.hidden % 4];
        let (columns, column_major) = (self.hidden.div_ceil(128), self.hidden % 2 == 1);
        [
            Self { spec: self.spec.weight_on_input(), ..normal.clone() },
            Self { scales: Scales::Quantize(FP8[self.hidden / 4 % 2], layout), ..normal },
            Self {
                input: (DType::U8, Values::Bits),
                scales: Scales::Carry { dtype: DType::F32, columns, column_major },
                ..self.clone()
            },
            self,
        ]
    }
}

pub fn random(context: &Context) -> Checked {
    let permutings = Permuting::any([FLOATS, FLOATS, OPAQUE].concat(), Just(Scales::None));
    context.random(permutings, |permuting| permuting.check(context))
}

pub fn quantized(context: &Context) -> Checked {
    let scales = (one_of(FP8), one_of(SCALE_LAYOUTS));
    let scales = scales.prop_map(|(dtype, layout)| Scales::Quantize(dtype, layout));
    context.random(Permuting::any(FLOATS.into(), scales), |permuting| permuting.check(context))
}

pub fn carried_scales(context: &Context) -> Checked {
    let dtypes = [DType::F32, DType::U8, DType::BF16, DType::I32, DType::I64];
    let scales = (one_of(&dtypes), any::size(0, 600), chance(0.5));
    let scales = scales.prop_map(|(dtype, columns, column_major)| Scales::Carry {
        dtype,
        columns,
        column_major,
    });
    let permutings = Permuting::any([OPAQUE, &[DType::BF16]].concat(), scales);
    context.random_share(2, permutings, |permuting| permuting.check(context))
}

/// Hidden sizes around a vector, a scale group, a word of exponents and the limit.
pub const WIDTHS: [usize; 16] =
    [1, 7, 8, 9, 127, 128, 129, 511, 512, 514, 2047, 2880, 4100, 7168, MAX_HIDDEN - 1, MAX_HIDDEN];

pub fn widths(context: &Context) -> Checked {
    let shapes = WIDTHS.into_iter().enumerate().map(|(i, hidden)| Permuting {
        input: (FLOATS[i % 3], Values::Bits),
        placement: [Placement::Dense, Placement::Padded][i % 2],
        spare_rows: 1,
        ..Permuting::new(2, 2, hidden, context.seed)
    });
    each(shapes.flat_map(Permuting::variants), |permuting| permuting.check(context))
}

/// Enough for many blocks, several threads, and stores that pass the cache.
pub fn many_rows(context: &Context) -> Checked {
    let shape = |top_k, tokens, hidden| Permuting {
        positions: Holes::RareFault,
        spare_rows: 7,
        ..Permuting::new(top_k, tokens, hidden, context.seed)
    };
    let copies =
        [shape(8, 301, 2056), Permuting { placement: Placement::Odd, ..shape(2, 1500, 250) }];
    let permutings = shape(3, 259, 1160).variants().into_iter().chain(copies);
    each(permutings, |permuting| permuting.check(context))
}

/// A row that is named twice holds anything, but nothing else may change.
pub fn repeated_positions(context: &Context) -> Checked {
    let base = Permuting::new(2, 200, 1160, context.seed);
    each(base.variants(), |permuting| {
        let shape = (DType::I32, permuting.tokens, 2);
        let mut job = permuting
            .job()
            .input("positions", Tensor::from_integers(shape, |token, _| token as i64 % 3));
        let outputs = job.operands.iter_mut().filter(|operand| operand.role != Role::Input);
        outputs.for_each(|output| output.role = Role::Unspecified);
        let (found, expected) = (context.device.run(&job)?, context.reference.run(&job)?);
        let others = |rows: &Tensor| rows.select(3..rows.rows);
        let [found, expected] = [found, expected].map(|outcome| others(outcome.get("output")));
        crate::job::same("output past the named rows", &found, &expected, "the reference")
    })
}
