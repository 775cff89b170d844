//! Random matrices in every weight format, as operands.

use fastrand::Rng;
use moeity_core::{DType, Weight, WeightFormat, f16};

use crate::calls::Optional;
use crate::device::Views;
use crate::job::Job;
use crate::tensor::Tensor;
use crate::values::{FLOATS, normal, pick};

/// The operands of one projection: its codes, scales, zero points and bias.
pub type Names = [&'static str; 4];
pub const GATE: Names = ["gate", "gate_scales", "gate_zero_points", "gate_bias"];
pub const UP: Names = ["up", "up_scales", "up_zero_points", "up_bias"];
pub const DOWN: Names = ["down", "down_scales", "down_zero_points", "down_bias"];

/// What the weights are like. In either way they are about 1 in size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Any codes, and scales with all their bits.
    Random,
    /// Multiples of 1/128 that are exact in bf16 and f16.
    Exact,
}

/// How one projection is stored.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    pub format: WeightFormat,
    pub is_transposed: bool,
    /// What shares a scale in FP8 and INT4.
    pub block: [usize; 2],
    pub scale_type: DType,
    pub has_zero_points: bool,
    /// Whether NVFP4's global scale divides.
    pub divides: bool,
    pub bias: Option<DType>,
    pub content: Content,
}

impl Storage {
    /// With whatever options the format has for rows of `cols`.
    pub fn draw(rng: &mut Rng, format: WeightFormat, content: Content, cols: usize) -> Self {
        let groups = [32, 64, 96, 128, cols]
            .map(|group| if cols.is_multiple_of(group) { group } else { cols });
        let (block, scale_type) = match format {
            WeightFormat::Fp8 => (
                pick(rng, &[[128, 128], [128, 128], [1, 32], [1, cols], [12, 96], [usize::MAX; 2]]),
                pick(rng, &[DType::F32, DType::BF16, DType::F16, DType::U8]),
            ),
            WeightFormat::Int4 => ([1, pick(rng, &groups)], pick(rng, FLOATS)),
            WeightFormat::Nvfp4 => ([1, 16], DType::F8E4M3Fn),
            _ => ([1, 32], DType::U8),
        };
        Self {
            format,
            is_transposed: format.float_type().is_some() && rng.bool(),
            block,
            scale_type,
            has_zero_points: format == WeightFormat::Int4 && rng.bool(),
            divides: rng.bool(),
            bias: rng.bool().then(|| pick(rng, FLOATS)),
            content,
        }
    }

    /// As [N, K], with no bias.
    pub fn plain(self) -> Self {
        Self { is_transposed: false, bias: None, ..self }
    }

    /// Adds the stacked operands of `experts` matrices of `[rows, cols]`.
    pub fn add(
        &self,
        job: Job,
        rng: &mut Rng,
        names: Names,
        experts: usize,
        shape: [usize; 2],
    ) -> Job {
        let ([codes, scales, zero_points, bias], [rows, cols]) = (names, shape);
        let groups = cols.div_ceil(self.block[1]);
        let mut job = job.input_rows(codes, self.codes(rng, experts, shape));
        if let Some(unit) = self.scale_apart() {
            let shape = (self.scale_type, experts * rows.div_ceil(self.block[0]), groups);
            job = job.input_rows(scales, self.scales(rng, shape, unit));
        }
        if self.has_zero_points {
            let shape = (DType::I32, experts * rows.div_ceil(8), groups);
            job = job
                .input_rows(zero_points, Tensor::from_integers(shape, |_, _| rng.i32(..).into()));
        }
        let eighths = |dtype| {
            Tensor::from_floats((dtype, experts, rows), |_, _| f32::from(rng.i8(-8..=8)) / 8.0)
        };
        job.input_if(bias, self.bias.map(eighths))
    }

    pub fn weight<'a>(
        &self,
        views: &Views<'a>,
        [codes, scales, zero_points, bias]: Names,
    ) -> Weight<'a> {
        let (codes, scales) = (views.input(codes), || views.input(scales));
        let global = if self.content == Content::Exact { 0.25 } else { 0.3 };
        let weight = match self.format {
            _ if self.is_transposed => Weight::transposed(codes),
            format if format.float_type().is_some() => Weight::float(codes),
            WeightFormat::Fp8 => Weight::fp8(codes, scales(), self.block),
            WeightFormat::Mxfp4 => Weight::mxfp4(codes, scales()),
            WeightFormat::Nvfp4 if self.divides => {
                Weight::nvfp4_divided(codes, scales(), 1.0 / global)
            }
            WeightFormat::Nvfp4 => Weight::nvfp4(codes, scales(), global),
            WeightFormat::Int4 => Weight::int4(codes, scales(), views.input_if(zero_points)),
            format => Weight::gguf(format, codes),
        };
        weight.with(views.input_if(bias), Weight::bias)
    }

    /// The size of the scales, if the format stores them apart.
    fn scale_apart(&self) -> Option<f32> {
        match self.format {
            WeightFormat::Fp8 if self.content == Content::Random => Some(1.0 / 128.0),
            WeightFormat::Fp8 | WeightFormat::Mxfp4 => Some(0.25),
            WeightFormat::Nvfp4 => Some(1.0),
            WeightFormat::Int4 => Some(0.125),
            _ => None,
        }
    }

    /// From `unit` to twice that.
    fn scale(&self, rng: &mut Rng, unit: f32) -> f32 {
        unit * (1.0
            + if self.content == Content::Exact { f32::from(rng.bool()) } else { rng.f32() })
    }

    fn scales(&self, rng: &mut Rng, shape: moeity_core::Shape, unit: f32) -> Tensor {
        let mut scale = || self.scale(rng, unit);
        let e4m3 = |scale| moeity_core::fp8::Format::Fn.encode(scale).into();
        match self.scale_type {
            DType::U8 => {
                Tensor::from_integers(shape, |_, _| ((1.4 * scale()).to_bits() >> 23).into())
            }
            DType::F8E4M3Fn => Tensor::from_integers(shape, |_, _| e4m3(scale())),
            _ => Tensor::from_floats(shape, |_, _| scale()),
        }
    }

    fn codes(&self, rng: &mut Rng, experts: usize, [rows, cols]: [usize; 2]) -> Tensor {
        let (format, is_exact) = (self.format, self.content == Content::Exact);
        if let Some(dtype) = format.float_type() {
            let [rows, cols] = if self.is_transposed { [cols, rows] } else { [rows, cols] };
            let value = |_, _| if is_exact { f32::from(rng.i8(..)) / 64.0 } else { normal(rng) };
            return Tensor::from_floats((dtype, experts * rows, cols), value);
        }
        let row_bytes = cols / format.block_values() * format.block_bytes();
        let mut bytes = vec![0; experts * rows * row_bytes];
        rng.fill(&mut bytes);
        bytes.chunks_mut(format.block_bytes()).for_each(|block| self.tame(rng, block));
        let dtype = match format {
            WeightFormat::Fp8 => DType::F8E4M3Fn,
            WeightFormat::Int4 => DType::I32,
            _ => DType::U8,
        };
        Tensor { dtype, rows: experts * rows, cols: row_bytes / dtype.size(), bytes }
    }

    /// Gives a block of random bytes finite scales of the right size.
    fn tame(&self, rng: &mut Rng, block: &mut [u8]) {
        let is_exact = self.content == Content::Exact;
        // Where a block has its f16 scales, and the size of what they multiply if exact and if random.
        let (places, sizes): (&[usize], [f32; 2]) = match self.format {
            WeightFormat::Q4_0 => (&[0], [8.0; 2]),
            WeightFormat::Q8_0 | WeightFormat::Iq4Nl => (&[0], [128.0; 2]),
            WeightFormat::Q4K | WeightFormat::Q5K => (&[0, 2], [32.0, 512.0]),
            WeightFormat::Q6K => (&[208], [64.0, 2048.0]),
            WeightFormat::Iq4Xs => (&[0], [128.0, 2048.0]),
            _ => (&[], [0.0; 2]),
        };
        for &at in places {
            let sign = if at == 2 { 1.0 } else { pick(rng, &[-1.0, 1.0]) };
            let scale = self.scale(rng, sign / sizes[usize::from(!is_exact)]);
            block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        }
        match self.format {
            WeightFormat::Fp8 if is_exact => block[0] = block[0] & 0x8f | 0x40,
            WeightFormat::Fp8 if block[0] & 0x7f == 0x7f => block[0] = 0,
            WeightFormat::GgufMxfp4 => block[0] = rng.u8(125..=126),
            WeightFormat::Q4K | WeightFormat::Q5K if is_exact => {
                block[4..16].iter_mut().for_each(|byte| *byte &= 3);
            }
            WeightFormat::Q6K if is_exact => block[192..208].fill_with(|| rng.i8(-3..=3) as u8),
            WeightFormat::Iq4Xs if is_exact => {
                block[2..4].fill(0xaa);
                block[4..8].fill_with(|| pick(rng, &[0x11, 0x12, 0x21]));
            }
            _ => {}
        }
    }
}

/// Where an expert has its gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    Apart,
    Concatenated,
    Interleaved,
    Ungated,
}
