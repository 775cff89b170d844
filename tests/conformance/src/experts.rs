//! Random bundled experts in any form, held to the reference.
//!
//! On [`Content::Exact`] the first products are exact in any order, so every backend has the
//! reference's inner row however it is rounded. Only the last sum's order then differs, by far less
//! than one lost, repeated or misplaced term would.

use fastrand::Rng;
use moeity_core::{Activation, DType, MlpSpec, Precision, Spec, WeightFormat};
use proptest::prelude::*;

use crate::calls::{Call, Mlp};
use crate::context::{Checked, Context, ensure};
use crate::job::{Job, Placement, Role, same};
use crate::storage::{Content, DOWN, GATE, Gating, Storage, UP};
use crate::strategies::{self as any, chance, fields, one_of};
use crate::tensor::Tensor;
use crate::values::{FLOATS, normal, pick};

const PRECISIONS: [Precision; 4] =
    [Precision::F32, Precision::BF16, Precision::F16, Precision::Int8];
const GATINGS: [Gating; 4] =
    [Gating::Apart, Gating::Concatenated, Gating::Interleaved, Gating::Ungated];
const ACTIVATIONS: [Activation; 9] = [
    Activation::Silu,
    Activation::GeluTanh,
    Activation::Relu,
    Activation::ReluSquared,
    Activation::ClampedSilu { limit: 0.75 },
    Activation::CappedSilu { limit: 0.75 },
    Activation::SwigluOai { alpha: 1.702, limit: 0.75 },
    Activation::Situ { gate_cap: 2.0, up_cap: Some(1.5) },
    Activation::Situ { gate_cap: 2.0, up_cap: None },
];

#[derive(Clone, Debug)]
pub struct Experts {
    /// Each one's rows. A row of padding follows each.
    pub counts: Vec<usize>,
    /// Further rows of padding at the end, by which a GPU chooses larger tiles.
    pub spare_rows: usize,
    /// The hidden and the intermediate size, before they are rounded up to whole blocks.
    pub sizes: [usize; 2],
    pub formats: [WeightFormat; 3],
    pub gating: Gating,
    pub activation: Activation,
    pub precision: Precision,
    pub gathers: bool,
    pub placement: Placement,
    pub seed: u64,
}

impl Experts {
    pub fn new(
        format: WeightFormat,
        precision: Precision,
        counts: &[usize],
        sizes: [usize; 2],
        seed: u64,
    ) -> Self {
        let rng = &mut Rng::with_seed(seed + format as u64 * 4 + precision as u64);
        Self {
            counts: counts.into(),
            spare_rows: 0,
            sizes,
            formats: [format; 3],
            gating: pick(rng, &GATINGS),
            activation: pick(rng, &ACTIVATIONS),
            precision,
            gathers: false,
            placement: Placement::Dense,
            seed: rng.u32(..).into(),
        }
    }

    pub fn any() -> impl Strategy<Value = Self> {
        let format = || one_of(WeightFormat::ALL);
        fields!(Experts {
            counts: proptest::collection::vec(prop_oneof![0..3_usize, 0..10_usize], 1..4),
            spare_rows: Just(0),
            sizes: [any::size(1, 400), any::size(1, 150)],
            formats: prop_oneof![format().prop_map(|it| [it; 3]), [format(), format(), format()]],
            gating: one_of(&GATINGS),
            activation: one_of(&ACTIVATIONS),
            precision: one_of(&PRECISIONS),
            gathers: chance(0.4),
            placement: any::placement(),
            seed: any::seed(),
        })
    }

    /// The formats, with one type for those that are floats, and the sizes that they allow.
    fn shape(&self) -> ([WeightFormat; 3], [usize; 2]) {
        let float = self.formats.into_iter().find(|it| it.float_type().is_some());
        let formats = self.formats.map(|it| it.float_type().and(float).unwrap_or(it));
        let [gate, up, down] = formats.map(WeightFormat::block_values);
        let [hidden, intermediate] = self.sizes;
        (formats, [hidden.next_multiple_of(gate.max(up)), intermediate.next_multiple_of(down)])
    }

    /// Each row's expert.
    fn owners(&self) -> Vec<Option<usize>> {
        let rows = |(expert, &count)| std::iter::repeat_n(Some(expert), count).chain([None]);
        self.counts.iter().enumerate().flat_map(rows).chain(vec![None; self.spare_rows]).collect()
    }

    /// The nearest that the target runs.
    fn nearest(&self, context: &Context) -> Self {
        let mut nearest = self.clone();
        if !context.is_host() && !context.has_matrix_cores() {
            nearest.formats = self
                .formats
                .map(|it| if it.float_type().is_some() { it } else { WeightFormat::BF16 });
            nearest.precision = Precision::F32;
        } else if !self.formats.iter().all(|&format| context.multiplies(format, self.precision))
            && !context.is_host()
        {
            nearest.precision = Precision::BF16;
        }
        nearest.gathers &= context.is_host() || nearest.precision != Precision::F32;
        nearest
    }

    pub fn job_for(&self, context: &Context, content: Content) -> Job {
        self.nearest(context).job(content)
    }

    pub fn job(&self, content: Content) -> Job {
        let (rng, (formats, [hidden, intermediate])) =
            (&mut Rng::with_seed(self.seed), self.shape());
        let (experts, owners) = (self.counts.len(), self.owners());
        let cols = [hidden, hidden, intermediate];
        let storage =
            [0, 1, 2].map(|index| Storage::draw(rng, formats[index], content, cols[index]));
        let spec = MlpSpec::new().activation(self.activation).precision(self.precision);
        let top_k = rng.usize(1..=experts.min(8));
        let mut job = Job::new(
            Spec::new(experts, top_k),
            Call::Mlp(Mlp { spec, gating: self.gating, storage }),
        );
        if self.gating == Gating::Apart {
            job = storage[0].add(job, rng, GATE, experts, [intermediate, hidden]);
        }
        let is_fused = matches!(self.gating, Gating::Concatenated | Gating::Interleaved);
        job = storage[1].add(job, rng, UP, experts, [intermediate << u8::from(is_fused), hidden]);
        job = storage[2].add(job, rng, DOWN, experts, [hidden, intermediate]);

        let words = |len| (DType::I32, 1, len);
        if self.gathers {
            // Now and then an index is of no token.
            let index = |_, _| rng.usize(..=owners.len() * top_k) as i64;
            job = job.input("indices", Tensor::from_integers(words(owners.len()), index));
            let choices = if content == Content::Exact { [0.5, 1.0] } else { [0.3, 0.7] };
            let weights =
                Tensor::from_floats((DType::F32, 1, owners.len()), |_, _| pick(rng, &choices));
            job = job.input_if("row_weights", rng.bool().then_some(weights));
        }
        // With 127 units in each group, int8 keeps an exact input as it is.
        let (unit, dtype) =
            (1.0 / (64 * hidden.isqrt().next_power_of_two()) as f32, pick(rng, FLOATS));
        let input = Tensor::from_floats((dtype, owners.len(), hidden), |row, col| match content {
            _ if owners[row].is_none() && !self.gathers => f32::NAN,
            Content::Exact if col % 32 == 0 => unit * pick(rng, &[-127.0, 127.0]),
            Content::Exact => unit * f32::from(rng.i8(-40..=40)),
            Content::Random => 64.0 * unit * normal(rng),
        });
        let start =
            |_, expert: usize| (self.counts[..expert].iter().sum::<usize>() + expert) as i64;
        job.placed(self.placement)
            .input_rows("input", input)
            .input("offsets", Tensor::from_integers(words(experts + 1), start))
            .input(
                "counts",
                Tensor::from_integers(words(experts), |_, expert| self.counts[expert] as i64),
            )
            .output_rows("output", (DType::F32, owners.len(), hidden), Role::Computed)
    }

    pub fn check(&self, context: &Context, content: Content) -> Checked {
        let job = self.job_for(context, content);
        let (found, expected) = (context.device.run(&job)?, context.reference.run(&job)?);
        let (found, expected) = (found.get("output"), expected.get("output"));
        let tolerance = match (content, self.nearest(context).precision) {
            (Content::Exact, _) => 1e-5,
            (_, Precision::F32) => 1e-4,
            _ => 3e-2,
        };
        // An output is about as large as the root of the inner size. Some are smaller by cancellation.
        let floor = (found.cols * self.shape().1[1]) as f64 / 16.0;
        let owners = self.owners();
        let (rows, padding): (Vec<_>, Vec<_>) =
            (0..owners.len()).partition(|&row| owners[row].is_some());
        let [kept, before] = [found, expected].map(|all| all.select(padding.iter().copied()));
        same("the rows of padding", &kept, &before, "the reference")?;
        for row in rows {
            let [found, expected] = [found, expected].map(|all| all.select([row]));
            let (mut error, mut norm) = (0.0, 0.0);
            for (found, expected) in found.floats().into_iter().zip(expected.floats()) {
                error += f64::from(found - expected).powi(2);
                norm += f64::from(expected).powi(2);
            }
            let error = (error / norm.max(floor)).sqrt();
            ensure!(error <= tolerance, "row {row} is {error:.1e} from what the reference has");
        }
        Ok(())
    }
}

/// Each format in each precision that the target runs.
pub fn all_products(context: &Context) -> impl Iterator<Item = (WeightFormat, Precision)> {
    let all = WeightFormat::ALL.iter().flat_map(|&format| PRECISIONS.map(|it| (format, it)));
    // A GPU decodes the same way for f16 as for bf16, but for the last step, of which there are these two.
    let differs =
        |format| context.is_host() || [WeightFormat::Fp8, WeightFormat::Q4K].contains(&format);
    all.filter(move |&(format, precision)| {
        context.multiplies(format, precision) && (precision != Precision::F16 || differs(format))
    })
}
