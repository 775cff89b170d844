//! The bundled experts in every weight format, activation and precision.
//!
//! On [`Content::Exact`] the first products are exact in any order, so every backend has the
//! reference's inner row however it is rounded. Only the last sum's order then differs, by far less
//! than one lost, repeated or misplaced term would.

use fastrand::Rng;
use moeity_core::{Activation, Backend, DType, MlpSpec, Precision, Spec, WeightFormat};
use proptest::prelude::*;

use crate::calls::{Call, Mlp};
use crate::context::{Checked, Context, each, ensure};
use crate::device::Device;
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
struct Experts {
    /// Each one's rows. A row of padding follows each.
    counts: Vec<usize>,
    /// The hidden and the intermediate size, before they are rounded up to whole blocks.
    sizes: [usize; 2],
    formats: [WeightFormat; 3],
    gating: Gating,
    activation: Activation,
    precision: Precision,
    gathers: bool,
    placement: Placement,
    seed: u64,
}

impl Experts {
    fn new(
        format: WeightFormat,
        precision: Precision,
        counts: &[usize],
        sizes: [usize; 2],
        seed: u64,
    ) -> Self {
        let rng = &mut Rng::with_seed(seed + format as u64 * 4 + precision as u64);
        Self {
            counts: counts.into(),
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

    fn any() -> impl Strategy<Value = Self> {
        let format = || one_of(WeightFormat::ALL);
        fields!(Experts {
            counts: proptest::collection::vec(prop_oneof![0..3_usize, 0..10_usize], 1..4),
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
        self.counts.iter().enumerate().flat_map(rows).collect()
    }

    /// The nearest job that the target runs: a GPU has only plain SwiGLU.
    fn job_for(&self, context: &Context, content: Content) -> Job {
        if is_host(context) {
            return self.job(content, false);
        }
        let format = self.formats.into_iter().find(|it| it.float_type().is_some());
        let plain = Self {
            formats: [format.unwrap_or(WeightFormat::BF16); 3],
            gating: if self.gating == Gating::Ungated { Gating::Apart } else { self.gating },
            activation: Activation::Silu,
            precision: Precision::F32,
            gathers: false,
            ..self.clone()
        };
        plain.job(content, true)
    }

    fn job(&self, content: Content, is_plain: bool) -> Job {
        let (rng, (formats, [hidden, intermediate])) =
            (&mut Rng::with_seed(self.seed), self.shape());
        let (experts, owners) = (self.counts.len(), self.owners());
        let cols = [hidden, hidden, intermediate];
        let storage =
            [0, 1, 2].map(|index| Storage::draw(rng, formats[index], content, cols[index]));
        let storage = if is_plain { storage.map(Storage::plain) } else { storage };
        let spec = MlpSpec::new().activation(self.activation).precision(self.precision);
        let top_k = rng.usize(1..=experts);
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

    fn check(&self, context: &Context, content: Content) -> Checked {
        let job = self.job_for(context, content);
        let (found, expected) = (context.device.run(&job)?, context.reference.run(&job)?);
        let (found, expected) = (found.get("output"), expected.get("output"));
        let tolerance = match (content, self.precision) {
            (Content::Exact, _) => 1e-5,
            (_, Precision::F32) => 1e-4,
            _ => 3e-2,
        };
        // An output is about as large as the root of the inner size. Some are smaller by cancellation.
        let floor = (found.cols * self.shape().1[1]) as f64 / 16.0;
        for (row, owner) in self.owners().into_iter().enumerate() {
            let [found, expected] = [found, expected].map(|all| all.select([row]));
            if owner.is_none() {
                same("a row of padding", &found, &expected, "the reference")?;
                continue;
            }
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
fn all_products(context: &Context) -> impl Iterator<Item = (WeightFormat, Precision)> {
    let runs = |&(format, precision): &(WeightFormat, _)| match is_host(context) {
        true => precision != Precision::Int8 || format.takes_int8(),
        false => precision == Precision::F32 && format.float_type().is_some(),
    };
    WeightFormat::ALL.iter().flat_map(|&format| PRECISIONS.map(|it| (format, it))).filter(runs)
}

fn is_host(context: &Context) -> bool {
    context.device.backend().info().is_host
}

pub fn random(context: &Context) -> Checked {
    context.random_share(2, Experts::any(), |experts| experts.check(context, Content::Random))
}

pub fn exact(context: &Context) -> Checked {
    context.random_share(2, Experts::any(), |experts| experts.check(context, Content::Exact))
}

/// One-hot inputs through a gate of 64, which SiLU keeps, and an identity show each weight, with the reference's bits.
pub fn every_code(context: &Context) -> Checked {
    const HIDDEN: usize = 256;
    const ROWS: usize = 11;
    each(all_products(context).filter(|it| it.1 == Precision::F32), |&(format, _)| {
        let rng = &mut context.rng();
        let up = Storage { bias: None, ..Storage::draw(rng, format, Content::Random, HIDDEN) };
        let up = if is_host(context) { up } else { up.plain() };
        let float = if format.float_type().is_some() { format } else { WeightFormat::F32 };
        let dtype = float.float_type().unwrap_or(DType::F32);
        let float = Storage::draw(rng, float, Content::Exact, HIDDEN).plain();
        let spec = MlpSpec::new();
        let call = Call::Mlp(Mlp { spec, gating: Gating::Apart, storage: [float, up, float] });
        let identity = |shape| Tensor::from_floats(shape, |row, col| f32::from(row == col));
        let word = |value: usize| Tensor::from_integers((DType::I32, 1, 1), |_, _| value as i64);
        let job = up
            .add(Job::new(Spec::new(1, 1), call), rng, UP, 1, [ROWS, HIDDEN])
            .input_rows("gate", Tensor::from_floats((dtype, ROWS, HIDDEN), |_, _| 64.0))
            .input_rows("down", identity((dtype, HIDDEN, ROWS)))
            .input_rows("input", identity((DType::F32, HIDDEN, HIDDEN)))
            .input("offsets", word(0))
            .input("counts", word(HIDDEN))
            .output_rows("output", (DType::F32, HIDDEN, HIDDEN), Role::Computed);
        context.agree(&job).map(drop)
    })
}

/// gpt-oss's and Nemotron's rows, which end within a block of 128, in each product.
pub fn model_shapes(context: &Context) -> Checked {
    let cases = all_products(context).enumerate().map(|(index, (format, precision))| {
        let long = if format.block_values() > 32 { 2304 } else { [2880, 1856][index / 2 % 2] };
        let (counts, sizes) = [([0, 1, 2], [long, 9]), ([1, 0, 2], [9, long])][index % 2];
        Experts::new(format, precision, &counts, sizes, context.seed)
    });
    each(cases, |experts| experts.check(context, Content::Exact))
}

/// A row has the same bits alone, among a few, and among more than a tile or a panel takes.
pub fn any_batch(context: &Context) -> Checked {
    // The second has enough outputs for a CPU to take few rows another way.
    let cases = all_products(context).flat_map(|(format, precision)| {
        let new = |(rows, sizes)| Experts::new(format, precision, &[rows], sizes, context.seed);
        [(70, [250, 20]), (9, [1200, 8])].map(new)
    });
    each(cases, |experts| {
        let (job, rows) = (experts.job_for(context, Content::Random), experts.counts[0]);
        let all = context.device.run(&job)?;
        each([rows - 1..rows, 3..6, 1..rows / 4 + 1], |some| {
            let word =
                |value: usize| Tensor::from_integers((DType::I32, 1, 1), |_, _| value as i64);
            let job =
                job.clone().input("offsets", word(some.start)).input("counts", word(some.len()));
            let [found, expected] =
                [&context.device.run(&job)?, &all].map(|it| it.get("output").select(some.clone()));
            same("output", &found, &expected, "the whole batch")
        })
    })
}

/// An input that is not finite spoils its own row and no other. E4M3's NaN spoils all.
pub fn not_finite(context: &Context) -> Checked {
    each(all_products(context), |&(format, precision)| {
        let experts = Experts::new(format, precision, &[3], [40, 9], context.seed);
        let job =
            Experts { activation: Activation::Silu, ..experts }.job_for(context, Content::Random);
        let input = job.get("input");
        let spoilt = Tensor::from_floats(input.shape(), |row, col| match (row, col) {
            (0, 33) => f32::NAN,
            (2, 5) => f32::INFINITY,
            _ => input.float(row * input.cols + col),
        });
        let finite_rows = |job: &Job| {
            let outcome = context.device.run(job)?;
            let is_finite =
                |row| outcome.get("output").select([row]).floats().iter().all(|x| x.is_finite());
            Checked::Ok([0, 1, 2].map(is_finite))
        };
        let found = finite_rows(&job.clone().input_rows("input", spoilt))?;
        ensure!(found == [false, true, false], "the rows that are finite: {found:?}");
        if format == WeightFormat::Fp8 {
            let mut codes = job.get("up").clone();
            codes.bytes[37] = 0xff;
            let found = finite_rows(&job.input_rows("up", codes))?;
            ensure!(found == [false; 3], "with a NaN weight, the rows that are finite: {found:?}");
        }
        Ok(())
    })
}

/// A GPU refuses at set-up what it does not run.
pub fn refused_on_a_gpu(context: &Context) -> Checked {
    each([WeightFormat::Q4K, WeightFormat::BF16], |&format| {
        let experts = Experts::new(format, Precision::BF16, &[1], [32, 32], context.seed);
        let outcome = context.device.run(&experts.job(Content::Exact, false)).map(drop);
        let is_refused = format!("{outcome:?}").contains("need a CPU backend");
        ensure!(if is_host(context) { outcome.is_ok() } else { is_refused }, "{outcome:?}");
        Ok(())
    })
}

/// The output's bytes for some experts in each format, to compare instruction sets by.
pub fn sample_outputs(backend: &Backend, precision: Precision) -> Vec<(WeightFormat, Vec<u8>)> {
    let device = Device::new(backend, false).expect("it has a stream");
    let output = |&format| {
        let job =
            Experts::new(format, precision, &[1, 9], [600, 300], 1).job(Content::Random, false);
        (format, device.run(&job).expect("it runs on a CPU").get("output").bytes.clone())
    };
    WeightFormat::ALL.iter().map(output).collect()
}
