//! The value of one weight in each format, as that format's own library computes it.

use half::{bf16, f16};

use crate::experts::weight::Outputs;
use crate::fp8::Format;
use crate::ops::{Address, DOUBLED_E2M1, IQ4_VALUES, WeightEntry, WeightKind};
use crate::{DType, Result, Weight, WeightFormat};

/// Every value of a weight in host memory, as N rows of K.
pub fn decode(weight: &Weight<'_>) -> Result<Vec<f32>> {
    let [rows, cols] = weight.shape("weight")?;
    let stream = super::backend().stream()?;
    let (kind, entry) = weight.locate(&stream, "weight", Outputs::All, [rows, cols])?;
    // SAFETY: the weight was checked to be host memory of that shape, and is borrowed.
    let decoder = unsafe { Decoder::new(kind, entry) };
    Ok((0..rows * cols).map(|index| decoder.value(index / cols, index % cols)).collect())
}

#[derive(Clone, Copy)]
pub(super) struct Decoder {
    kind: WeightKind,
    entry: WeightEntry,
}

impl Decoder {
    /// # Safety
    ///
    /// The entry is host memory of that kind, and only outputs and columns that it has are asked for.
    pub unsafe fn new(kind: WeightKind, entry: WeightEntry) -> Self {
        Self { kind, entry }
    }

    pub fn bias(&self, output: usize) -> Option<f32> {
        let row = self.kind.stored_row(output);
        self.kind.bias_type.map(|dtype| self.number(Address(self.entry.bias), row, dtype))
    }

    pub fn value(&self, output: usize, col: usize) -> f32 {
        let (format, row) = (self.kind.format, self.kind.stored_row(output));
        if let Some(dtype) = format.float_type() {
            let (row, col) = if self.kind.is_transposed { (col, row) } else { (row, col) };
            return self.number(self.entry.codes.row(row), col, dtype);
        }
        let (index, i) = (col / format.block_values(), col % format.block_values());
        let block = self.bytes(self.entry.codes.row(row), index, format.block_bytes());
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        // Neighbouring values share a byte, or else values that are half of `bytes` apart.
        let neighbour = || block[i / 2] >> (i % 2 * 4) & 15;
        let nibble = |bytes: &[u8], i: usize| bytes[i % bytes.len()] >> (i / bytes.len() * 4) & 15;
        let e2m1 = |code: u8| f32::from(DOUBLED_E2M1[usize::from(code)]);
        let iq4 = |code: u8| f32::from(IQ4_VALUES[usize::from(code)]);
        let halved_power = |exponent: u8| 2_f64.powi(i32::from(exponent) - 128) as f32;
        match format {
            WeightFormat::F32 | WeightFormat::F16 | WeightFormat::BF16 => unreachable!(),
            WeightFormat::Fp8 => Format::Fn.decode(block[0]) * self.scale(row, col),
            WeightFormat::Mxfp4 => {
                // Unlike ggml, the MX specification makes the last exponent a NaN.
                match self.bytes(self.entry.scales.row(row), index, 1)[0] {
                    u8::MAX => f32::NAN,
                    exponent => e2m1(neighbour()) * halved_power(exponent),
                }
            }
            WeightFormat::Nvfp4 => {
                let scale = self.scale(row, col) * self.entry.factor / self.entry.divisor;
                e2m1(neighbour()) / 2.0 * scale
            }
            WeightFormat::Int4 => {
                (f32::from(neighbour()) - f32::from(self.zero_point(row, col)))
                    * self.scale(row, col)
            }
            WeightFormat::Q4_0 => half(0) * (f32::from(nibble(&block[2..], i)) - 8.0),
            WeightFormat::Q8_0 => half(0) * f32::from(block[2 + i] as i8),
            WeightFormat::Iq4Nl => half(0) * iq4(nibble(&block[2..], i)),
            WeightFormat::GgufMxfp4 => e2m1(nibble(&block[1..], i)) * halved_power(block[0]),
            WeightFormat::Iq4Xs => {
                let group = i / 32;
                let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
                let high = block[2 + group / 4] >> (group % 4 * 2) & 3;
                let code = nibble(&block[8 + 16 * group..][..16], i % 32);
                half(0) * (f32::from(high << 4 | low) - 32.0) * iq4(code)
            }
            WeightFormat::Q4K | WeightFormat::Q5K => {
                let (group, nibbles) = (i / 32, &block[block.len() - 128..]);
                let mut code = nibble(&nibbles[i / 64 * 32..][..32], i % 64);
                if format == WeightFormat::Q5K {
                    code |= (block[16 + i % 32] >> group & 1) << 4;
                }
                let [scale, minimum] = six_bit_pair(&block[4..16], group).map(f32::from);
                half(0) * scale * f32::from(code) - half(2) * minimum
            }
            WeightFormat::Q6K => {
                let low = nibble(&block[i / 128 * 64..][..64], i % 128);
                let high = block[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3;
                let scale = f32::from(block[192 + i / 16] as i8);
                half(208) * scale * (f32::from(high << 4 | low) - 32.0)
            }
        }
    }

    fn scale(&self, row: usize, col: usize) -> f32 {
        let ([rows, cols], dtype) = (self.kind.block, self.kind.scale_type);
        dtype.map_or(1.0, |dtype| self.number(self.entry.scales.row(row / rows), col / cols, dtype))
    }

    fn zero_point(&self, row: usize, col: usize) -> u8 {
        if !self.kind.has_zero_points {
            return 8;
        }
        let word = self.bytes(self.entry.zero_points.row(row / 8), col / self.kind.block[1], 4);
        word[row % 8 / 2] >> (row % 2 * 4) & 15
    }

    fn number(&self, row: Address, index: usize, dtype: DType) -> f32 {
        match (dtype, self.bytes(row, index, dtype.size())) {
            (DType::U8, [u8::MAX]) => f32::NAN,
            (DType::U8, &[exponent]) => 2_f64.powi(i32::from(exponent) - 127) as f32,
            (DType::F8E4M3Fn, &[code]) => Format::Fn.decode(code),
            (DType::F16, bytes) => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
            (DType::BF16, bytes) => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
            (_, bytes) => bytemuck::pod_read_unaligned(bytes),
        }
    }

    /// One of a row's items of `size` bytes.
    fn bytes(&self, row: Address, index: usize, size: usize) -> &[u8] {
        // SAFETY: every caller names an item of a weight that `new` was promised.
        unsafe { row.offset(index * size).slice(size) }
    }
}

/// A group's scale and minimum in Q4_K and Q5_K.
fn six_bit_pair(bytes: &[u8], group: usize) -> [u8; 2] {
    if group < 4 {
        return [bytes[group] & 63, bytes[group + 4] & 63];
    }
    let low = bytes[group + 4];
    [bytes[group - 4] >> 6 << 4 | low & 15, bytes[group] >> 6 << 4 | low >> 4]
}
