//! The bundled experts on the FP8 rows that a permute or an exchange delivers.
//!
//! A value is its code times its scale, and from there on an input like any other. So a backend has
//! the same bits for FP8 rows as for their values in f32, and those are held to the reference.

use fastrand::Rng;
use moeity_core::fp8::{Format, GROUP, from_ue8m0};
use moeity_core::{DType, MlpSpec, Precision, ScaleLayout, Spec, WeightFormat};

use super::permute::SCALE_LAYOUTS;
use crate::calls::{Call, Mlp};
use crate::context::{Checked, Context, each, ensure};
use crate::job::{Job, Placement, Role, same};
use crate::storage::{Content, DOWN, GATE, Gating, Storage, UP};
use crate::tensor::Tensor;

const INTERMEDIATE: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Rows {
    dtype: DType,
    layout: ScaleLayout,
    /// Each expert's rows. A row of padding follows each.
    counts: &'static [usize],
    hidden: usize,
    weights: WeightFormat,
    precision: Precision,
    placement: Placement,
}

impl Rows {
    /// Whether each row is an expert's.
    fn live(&self) -> Vec<bool> {
        self.counts.iter().flat_map(|&count| (0..=count).map(move |row| row < count)).collect()
    }

    /// Codes, their scales, and their values. Both are NaN in padding, as far as they can be.
    fn draw(&self, rng: &mut Rng) -> [Tensor; 3] {
        let (live, format) = (self.live(), Format::of(self.dtype).expect("it is FP8"));
        let shape = |dtype| (dtype, live.len(), self.hidden);
        let codes = Tensor::from_integers(shape(self.dtype), |row, _| {
            let code = Some(rng.u8(..)).filter(|&code| !format.decode(code).is_nan());
            i64::from(if live[row] { code.unwrap_or(0) } else { format.nan() })
        });
        // Each scale's bits. They differ enough that another group's or row's would show.
        let groups = self.hidden.div_ceil(GROUP);
        let bits: Vec<_> =
            (0..live.len() * groups).map(|_| rng.u32(114 << 23..119 << 23)).collect();
        let bits = |row: usize, group: usize| match live.get(row) {
            Some(true) if group < groups => bits[row * groups + group],
            _ => u32::MAX,
        };
        let exponent = |row, group| (bits(row, group) >> 23) as u8;
        let scales = Tensor::from_integers(self.layout.shape(live.len(), self.hidden), |i, j| {
            let (row, word) = if self.layout.is_column_major() { (j, i) } else { (i, j) };
            let exponents = [0, 1, 2, 3].map(|byte| exponent(row, 4 * word + byte));
            i64::from(match self.layout.is_ue8m0() {
                true => u32::from_le_bytes(exponents),
                false => bits(row, word),
            })
        });
        let values = Tensor::from_floats(shape(DType::F32), |row, col| {
            let scale = match self.layout.is_ue8m0() {
                true => from_ue8m0(exponent(row, col / GROUP)),
                false => f32::from_bits(bits(row, col / GROUP)),
            };
            codes.float(row * self.hidden + col) * scale
        });
        [codes, scales, values]
    }

    /// All but the input.
    fn job(&self, rng: &mut Rng) -> Job {
        let (experts, hidden) = (self.counts.len(), self.hidden);
        let storage = [hidden, hidden, INTERMEDIATE]
            .map(|cols| Storage::draw(rng, self.weights, Content::Exact, cols).plain());
        let spec = MlpSpec::new().precision(self.precision);
        let call = Call::Mlp(Mlp { spec, gating: Gating::Apart, storage });
        let job = Job::new(Spec::new(experts, 1), call).placed(self.placement);
        let job = storage[0].add(job, rng, GATE, experts, [INTERMEDIATE, hidden]);
        let job = storage[1].add(job, rng, UP, experts, [INTERMEDIATE, hidden]);
        let words = |value: &dyn Fn(usize) -> usize| {
            Tensor::from_integers((DType::I32, 1, experts), |_, expert| value(expert) as i64)
        };
        storage[2]
            .add(job, rng, DOWN, experts, [hidden, INTERMEDIATE])
            .input("offsets", words(&|expert| expert + self.counts[..expert].iter().sum::<usize>()))
            .input("counts", words(&|expert| self.counts[expert]))
            .output_rows("output", (DType::F32, self.live().len(), hidden), Role::Computed)
    }

    fn check(&self, context: &Context) -> Checked {
        let rng = &mut context.rng();
        let (job, [codes, scales, values]) = (self.job(rng), self.draw(rng));
        let name = if self.layout.is_column_major() { "column_scales" } else { "row_scales" };
        let quantized = job.clone().input_rows("input", codes).input_rows(name, scales);
        let found = context.device.run(&quantized)?;
        let of_values = context.device.run(&job.input_rows("input", values))?;
        found.same_as(&of_values, "the run on their values")?;

        let expected = context.reference.run(&quantized)?;
        let tolerance = if self.precision == Precision::F32 { 1e-4 } else { 3e-2 };
        for (row, is_live) in self.live().into_iter().enumerate() {
            let [found, expected] = [&found, &expected].map(|it| it.get("output").select([row]));
            if !is_live {
                same("a row of padding", &found, &expected, "the reference")?;
                continue;
            }
            let (mut error, mut norm) = (0.0, 0.0);
            for (found, expected) in found.floats().into_iter().zip(expected.floats()) {
                error += f64::from(found - expected).powi(2);
                norm += f64::from(expected).powi(2);
            }
            let error = (error / norm).sqrt();
            ensure!(error <= tolerance, "row {row} is {error:.1e} from what the reference has");
        }
        Ok(())
    }
}

/// Each layout of scales with each type, in rows that end within a group and within a word.
pub fn layouts(context: &Context) -> Checked {
    let shapes: [(&[usize], _, _); 3] = [
        (&[1, 0, 17], 672, Placement::Dense),
        (&[2, 1], 131, Placement::Odd),
        // As many rows as a row has scales, so both orders have one shape.
        (&[3], 512, Placement::Padded),
    ];
    let mut cases = Vec::new();
    for precision in [Precision::F32, Precision::BF16] {
        for (index, &layout) in SCALE_LAYOUTS.iter().enumerate() {
            for (turn, (counts, hidden, placement)) in shapes.into_iter().enumerate() {
                let dtype = [DType::F8E4M3Fn, DType::F8E4M3Fnuz][(index + turn) % 2];
                let weights = WeightFormat::BF16;
                cases.push(Rows { dtype, layout, counts, hidden, weights, precision, placement });
            }
        }
    }
    cases.retain(|rows| context.multiplies(rows.weights, rows.precision));
    each(cases, |rows| rows.check(context))
}

/// Other weights, for which a backend may round or arrange the rows in another way.
pub fn weights(context: &Context) -> Checked {
    use WeightFormat::*;
    let mut products = vec![(F32, Precision::F32)];
    products.extend([F16, Fp8, Mxfp4].map(|format| (format, Precision::BF16)));
    products.extend([Precision::F32, Precision::F16, Precision::Int8].map(|it| (Q8_0, it)));
    products.retain(|&(format, precision)| context.multiplies(format, precision));
    let cases = products.into_iter().enumerate().map(|(index, (weights, precision))| Rows {
        dtype: [DType::F8E4M3Fn, DType::F8E4M3Fnuz][index % 2],
        layout: SCALE_LAYOUTS[index % SCALE_LAYOUTS.len()],
        counts: &[2, 5],
        hidden: 672,
        weights,
        precision,
        placement: Placement::Dense,
    });
    each(cases, |rows| rows.check(context))
}
