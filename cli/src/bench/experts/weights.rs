//! Experts that are quick to make: one of random codes with sane scales, copied on the backend.

use fastrand::Rng;
use moeity::DType::{BF16, F8E4M3Fn, F32, U8};
use moeity::{Buffer, MlpWeights, Result, Shape, Stream, View, Weight, WeightFormat, bf16, f16};
use serde::Serialize;

const FP8_BLOCK: usize = 128;
/// Each matrix starts as an allocation of its own would.
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Bf16,
    /// FP8, with one scale for each block of 128 x 128 weights
    Fp8,
    Mxfp4,
    #[value(name = "q4_k")]
    #[serde(rename = "q4_k")]
    Q4K,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Mxfp4 => "mxfp4",
            Self::Q4K => "q4_k",
        }
    }

    /// The codes and the scales of a matrix.
    fn shapes(self, [rows, cols]: [usize; 2]) -> [Shape; 2] {
        match self {
            Self::Bf16 => [(BF16, rows, cols), (U8, 0, 0)],
            Self::Fp8 => [(F8E4M3Fn, rows, cols), (F32, rows / FP8_BLOCK, cols / FP8_BLOCK)],
            Self::Mxfp4 => [(U8, rows, cols / 2), (U8, rows, cols / 32)],
            Self::Q4K => [(U8, rows, cols / 256 * WeightFormat::Q4K.block_bytes()), (U8, 0, 0)],
        }
    }

    /// Values around zero, of a size that keeps a product of `cols` terms near that of its input.
    fn fill(self, rng: &mut Rng, cols: usize, [codes, scales]: [&mut [u8]; 2]) {
        let size = (cols as f32).sqrt().recip();
        rng.fill(codes);
        match self {
            Self::Bf16 => codes.as_chunks_mut().0.iter_mut().for_each(|value| {
                *value = bf16::from_f32((2.0 * rng.f32() - 1.0) * 1.7 * size).to_le_bytes();
            }),
            Self::Fp8 => {
                // An even exponent is never NaN's.
                codes.iter_mut().for_each(|code| *code &= 0xf7);
                let scale = || ((1.0 + rng.f32()) * size / 100.0).to_le_bytes();
                scales.as_chunks_mut().0.fill_with(scale);
            }
            Self::Mxfp4 => {
                let exponent = moeity_core::fp8::ue8m0(size / 3.0);
                scales.fill_with(|| exponent - rng.u8(0..2));
            }
            Self::Q4K => {
                // The second scale takes away the codes' mean.
                let scales = [1.0, 7.5].map(|it| f16::from_f32(it * size / 250.0).to_le_bytes());
                for block in codes.chunks_mut(WeightFormat::Q4K.block_bytes()) {
                    block[..4].copy_from_slice(scales.as_flattened());
                }
            }
        }
    }

    fn weight<'a>(self, codes: View<'a>, scales: View<'a>) -> Weight<'a> {
        match self {
            Self::Bf16 => Weight::float(codes),
            Self::Fp8 => Weight::fp8(codes, scales, [FP8_BLOCK; 2]),
            Self::Mxfp4 => Weight::mxfp4(codes, scales),
            Self::Q4K => Weight::gguf(WeightFormat::Q4K, codes),
        }
    }
}

/// One expert on the host.
pub struct Expert {
    format: Format,
    /// The codes and the scales of gate and up, and then of down, each with its first byte.
    parts: [[(usize, Shape); 2]; 2],
    memory: Vec<u8>,
}

fn bytes((dtype, rows, cols): Shape) -> usize {
    dtype.size() * rows * cols
}

impl Expert {
    /// Both sizes are multiples of 256.
    pub fn random(format: Format, hidden: usize, inner: usize) -> Self {
        let (mut rng, mut memory) = (Rng::with_seed(1), Vec::new());
        let parts = [[2 * inner, hidden], [hidden, inner]].map(|matrix| {
            let shapes = format.shapes(matrix);
            let mut parts = shapes.map(|shape| vec![0; bytes(shape)]);
            format.fill(&mut rng, matrix[1], parts.each_mut().map(Vec::as_mut_slice));
            [0, 1].map(|index| {
                let start = memory.len();
                memory.append(&mut parts[index]);
                memory.resize(memory.len().next_multiple_of(ALIGNMENT), 0);
                (start, shapes[index])
            })
        });
        Self { format, parts, memory }
    }

    /// What a product must read: the codes and the scales.
    pub fn bytes(&self) -> usize {
        self.parts.as_flattened().iter().map(|part| bytes(part.1)).sum()
    }

    /// `count` copies, each in memory of its own.
    pub fn copies(&self, stream: &Stream, count: usize) -> Result<Buffer> {
        let (one, size) = (Buffer::from_slice(stream, &self.memory)?, self.memory.len());
        let mut all = Buffer::new(stream, count * size)?;
        for index in 0..count {
            let place = all.view_mut(U8, count, size)?.slice_rows(index..index + 1)?;
            stream.copy(one.view(U8, 1, size)?, place)?;
        }
        Ok(all)
    }

    /// The experts in a buffer of [`Self::copies`].
    pub fn weights<'a>(&self, copies: &'a Buffer) -> Result<Vec<MlpWeights<'a>>> {
        let (all, size) = (copies.view(U8, 1, copies.bytes())?, self.memory.len());
        let expert = |first: usize| {
            let part = |(start, shape): (usize, Shape)| {
                let start = first + start;
                all.slice_cols(start..start + bytes(shape))?.reshape(shape.0, shape.1, shape.2)
            };
            let weight = |[codes, scales]: [_; 2]| -> Result<_> {
                Ok(self.format.weight(part(codes)?, part(scales)?))
            };
            Ok(MlpWeights::concatenated(weight(self.parts[0])?, weight(self.parts[1])?))
        };
        (0..copies.bytes()).step_by(size).map(expert).collect()
    }
}
