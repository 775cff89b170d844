//! One matrix of an expert, as a checkpoint stores it.

use super::WeightFormat;
use crate::limits::{MAX_HIDDEN, at_most};
use crate::ops::{Matrix, SCALE_GROUP, WeightEntry, WeightKind};
use crate::{DType, Error, Result, Stream, View};

/// A matrix of N outputs by K inputs, in any [`WeightFormat`]. It is read in place, never copied.
///
/// In a quantised matrix, the *codes* are the stored values, which the *scales* multiply.
///
/// Its types and shapes are checked when a [`GatedMlp`](crate::GatedMlp) is made of it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Weight<'w> {
    format: WeightFormat,
    codes: View<'w>,
    scales: Option<View<'w>>,
    zero_points: Option<View<'w>>,
    bias: Option<View<'w>>,
    /// The rows and columns that share a scale in FP8.
    block: [usize; 2],
    /// What multiplies each scale of NVFP4, and what then divides it.
    global_scale: [f32; 2],
    is_transposed: bool,
}

/// Which of a matrix's stored outputs a projection has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outputs {
    All,
    /// The first half, or the second.
    Half(usize),
    /// The even ones, or the odd ones.
    Alternate(usize),
}

impl<'w> Weight<'w> {
    /// A float matrix: `[N, K]` of f32, f16 or bf16, as PyTorch's linear layers have it.
    pub fn float(values: View<'w>) -> Self {
        let format = match values.dtype() {
            DType::F16 => WeightFormat::F16,
            DType::BF16 => WeightFormat::BF16,
            _ => WeightFormat::F32,
        };
        Self::of(format, values, None)
    }

    /// A transposed float matrix: `[K, N]` of f32, f16 or bf16, as gpt-oss and Llama 4 have it.
    pub fn transposed(values: View<'w>) -> Self {
        Self { is_transposed: true, ..Self::float(values) }
    }

    /// An FP8 matrix: `codes` are E4M3 `[N, K]`, with a scale for each `block` of `[rows, columns]`.
    /// The last blocks may be partial. Per-channel scales have the block `[1, K]`, and a per-tensor
    /// scale has `[N, K]`.
    ///
    /// `scales` are f32, f16, bf16, or u8 for UE8M0. A block is as wide as the matrix, or a multiple of 32.
    pub fn fp8(codes: View<'w>, scales: View<'w>, block: [usize; 2]) -> Self {
        Self { block, ..Self::of(WeightFormat::Fp8, codes, Some(scales)) }
    }

    /// An MXFP4 matrix: `codes` are u8 `[N, K/2]` with the low nibble first, and `scales` are u8
    /// exponents `[N, K/32]`.
    pub fn mxfp4(codes: View<'w>, scales: View<'w>) -> Self {
        Self::of(WeightFormat::Mxfp4, codes, Some(scales))
    }

    /// An NVFP4 matrix: `codes` are u8 `[N, K/2]`, and `scales` are E4M3 `[N, K/16]`. `factor`, which
    /// is ModelOpt's `weight_scale_2`, multiplies every scale.
    pub fn nvfp4(codes: View<'w>, scales: View<'w>, factor: f32) -> Self {
        Self { global_scale: [factor, 1.0], ..Self::of(WeightFormat::Nvfp4, codes, Some(scales)) }
    }

    /// Like [`Self::nvfp4`], but the scales are divided by compressed-tensors' `weight_global_scale`.
    pub fn nvfp4_divided(codes: View<'w>, scales: View<'w>, divisor: f32) -> Self {
        Self { global_scale: [1.0, divisor], ..Self::nvfp4(codes, scales, 1.0) }
    }

    /// A matrix in compressed-tensors' INT4: `codes` are i32 `[N, K/8]` with the low nibble first, and
    /// `scales` are floats `[N, K/G]`. The group size G is K or a multiple of 32. `zero_points` are
    /// i32 `[N/8, K/G]`; without them, every zero point is 8.
    pub fn int4(codes: View<'w>, scales: View<'w>, zero_points: Option<View<'w>>) -> Self {
        Self { zero_points, ..Self::of(WeightFormat::Int4, codes, Some(scales)) }
    }

    /// A quantised GGUF matrix: `blocks` has N rows of u8, each a run of ggml's blocks in `format`.
    pub fn gguf(format: WeightFormat, blocks: View<'w>) -> Self {
        Self::of(format, blocks, None)
    }

    /// Adds a bias of N floats, one for each output.
    pub fn bias(self, bias: View<'w>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// How it is stored.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    fn of(format: WeightFormat, codes: View<'w>, scales: Option<View<'w>>) -> Self {
        let (zero_points, bias, is_transposed) = Default::default();
        let (block, global_scale) = ([1, 1], [1.0, 1.0]);
        Self { format, codes, scales, zero_points, bias, block, global_scale, is_transposed }
    }

    /// One of `count` matrices that are stacked in each view.
    pub(super) fn part(self, argument: &'static str, index: usize, count: usize) -> Result<Self> {
        let part = |view: View<'w>| {
            if !view.rows().is_multiple_of(count) {
                return Err(view.wrong_shape(argument, format!("equal rows for {count} experts")));
            }
            let rows = view.rows() / count;
            view.slice_rows(index * rows..(index + 1) * rows)
        };
        let optional = |view: Option<View<'w>>| view.map(part).transpose();
        Ok(Self {
            codes: part(self.codes)?,
            scales: optional(self.scales)?,
            zero_points: optional(self.zero_points)?,
            bias: optional(self.bias)?,
            ..self
        })
    }

    /// N and K, as far as the codes tell.
    pub(crate) fn shape(&self, argument: &'static str) -> Result<[usize; 2]> {
        let (format, codes) = (self.format, self.codes);
        codes.check_dtype(argument, self.code_types())?;
        let (bytes, block) = (codes.matrix.row_bytes(), format.block_bytes());
        if !bytes.is_multiple_of(block) {
            let expected = format!("rows of whole {format} blocks, which have {block} bytes");
            return Err(codes.wrong_shape(argument, expected));
        }
        let values = (bytes / block).saturating_mul(format.block_values());
        Ok(if self.is_transposed { [values, codes.rows()] } else { [codes.rows(), values] })
    }

    fn code_types(&self) -> &'static [DType] {
        match self.format {
            WeightFormat::F32 | WeightFormat::F16 | WeightFormat::BF16 => DType::FLOATS,
            WeightFormat::Fp8 => &[DType::F8E4M3Fn],
            WeightFormat::Int4 => DType::WORDS,
            _ => &[DType::U8],
        }
    }

    /// Checks that `outputs` are a matrix of `[rows, cols]`, and says where it is.
    pub(crate) fn locate(
        &self,
        stream: &Stream,
        argument: &'static str,
        outputs: Outputs,
        [rows, cols]: [usize; 2],
    ) -> Result<(WeightKind, WeightEntry)> {
        let (stored, first_row, row_step) = match outputs {
            Outputs::All => (rows, 0, 1),
            Outputs::Half(half) => (2 * rows, half * rows, 1),
            Outputs::Alternate(first) => (2 * rows, first, 2),
        };
        let codes = self.checked_codes(stream, argument, [stored, cols])?;
        let block = self.scale_block(argument, [stored, cols])?;
        let groups = cols.div_ceil(block[1]);
        let scales = self.scales.map(|scales| {
            stream.matrix("scales", scales, self.scale_types(), [stored.div_ceil(block[0]), groups])
        });
        let zero_points = self.zero_points.map(|zero_points| {
            stream.matrix("zero_points", zero_points, DType::WORDS, [stored.div_ceil(8), groups])
        });
        let bias = self.bias.map(|bias| stream.vector("bias", bias, DType::FLOATS, stored));
        let (scales, zero_points, bias) =
            (scales.transpose()?, zero_points.transpose()?, bias.transpose()?);
        if let Some(bad) = self.global_scale.iter().find(|it| !it.is_finite() || **it == 0.0) {
            return Err(Error::invalid(argument, format!("has the global scale {bad}")));
        }

        let kind = WeightKind {
            format: self.format,
            is_transposed: self.is_transposed,
            first_row,
            row_step,
            block,
            scale_type: scales.map(|it| it.dtype),
            has_zero_points: zero_points.is_some(),
            bias_type: bias.map(|it| it.dtype),
        };
        let [factor, divisor] = self.global_scale;
        let entry = WeightEntry {
            codes: codes.into(),
            scales: scales.map(Into::into).unwrap_or_default(),
            zero_points: zero_points.map(Into::into).unwrap_or_default(),
            bias: bias.map_or(0, |it| it.address.0),
            factor,
            divisor,
        };
        Ok((kind, entry))
    }

    fn checked_codes(
        &self,
        stream: &Stream,
        argument: &'static str,
        shape: [usize; 2],
    ) -> Result<Matrix> {
        let (format, [rows, cols]) = (self.format, shape);
        stream.admit(argument, self.codes.place)?;
        let is_float = format.float_type().is_some();
        if self.scales.is_none() && !format.is_in_gguf() {
            return Err(Error::invalid(argument, format!("is {format}, which is no GGUF type")));
        }
        self.codes.check_dtype(argument, self.code_types())?;
        if let Some(dtype) = format.float_type() {
            self.codes.check_dtype(argument, &[dtype])?;
        }
        if self.shape(argument)? != shape {
            let expected = match (is_float, self.is_transposed) {
                (true, true) => format!("[{cols}, {rows}]"),
                (true, false) => format!("[{rows}, {cols}]"),
                (false, _) => format!("{rows} rows of {cols} values in {format}"),
            };
            return Err(self.codes.wrong_shape(argument, expected));
        }
        Ok(self.codes.matrix)
    }

    /// The rows and columns that share one of the scales that are stored apart.
    fn scale_block(&self, argument: &'static str, [rows, cols]: [usize; 2]) -> Result<[usize; 2]> {
        at_most("the length of a row of weights", cols, MAX_HIDDEN)?;
        let [high, wide] = match (self.format, self.scales) {
            (WeightFormat::Fp8, _) => [self.block[0].min(rows), self.block[1].min(cols)],
            (WeightFormat::Int4, Some(scales)) if cols.is_multiple_of(scales.cols()) => {
                [1, cols / scales.cols().max(1)]
            }
            (WeightFormat::Int4, Some(scales)) => {
                return Err(scales.wrong_shape("scales", format!("columns that divide {cols}")));
            }
            (format, _) => return Ok([1, format.block_values()]),
        };
        if high > 0 && wide > 0 && (wide == cols || wide.is_multiple_of(SCALE_GROUP)) {
            return Ok([high, wide]);
        }
        let reason = format!(
            "has a scale for each [{high}, {wide}] values, but one must serve whole rows or a \
             multiple of {SCALE_GROUP} columns"
        );
        Err(Error::invalid(argument, reason))
    }

    fn scale_types(&self) -> &'static [DType] {
        match self.format {
            WeightFormat::Fp8 => &[DType::F32, DType::F16, DType::BF16, DType::U8],
            WeightFormat::Mxfp4 => &[DType::U8],
            WeightFormat::Nvfp4 => &[DType::F8E4M3Fn],
            _ => DType::FLOATS,
        }
    }
}
