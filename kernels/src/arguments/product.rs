//! The argument of the matrix products.

use moeity_core::math::GELU_SLOPE;
use moeity_core::ops::{
    self, GatherCall, IQ4_VALUES, InputScales, Matrix, SCALE_GROUP, WeightKind,
};
use moeity_core::{DType, WeightFormat};

use super::Rows;
use crate::constants::{NONE, type_code};
use crate::twin::{Pointer, Twin, twins};

twins! {
    struct Strided {
        address: u64,
        stride: u64,
    }

    /// An entry of the experts' table.
    struct WeightEntry {
        codes: Strided,
        scales: Strided,
        zero_points: Strided,
        bias: u64,
        factor: f32,
        divisor: f32,
    }

    /// How a matrix is stored.
    struct Storage {
        format: u32,
        /// `NONE` if it is quantised.
        float_type: u32,
        first_row: u32,
        row_bytes: u32,
        /// The rows that share a scale.
        block_rows: u32,
        /// The scales for each 32 values of a row, in units of 2⁻³¹.
        scales_a_group: u32,
        scale_type: u32,
        bias_type: u32,
        is_transposed: bool,
    }

    /// A product's input.
    struct Tokens {
        rows: Rows,
        indices: Pointer<u32>,
        weights: Pointer<f32>,
        scales: Pointer<u32>,
        scale_row_stride: u64,
        scale_word_stride: u64,
        ids_per_token: u32,
        is_ue8m0: bool,
        /// Whether the rows are aligned eights that the kernel takes as they are.
        is_plain: bool,
    }

    /// What `gemm/activation.h` computes. A cap of 0 is none.
    struct Activation {
        kind: u32,
        slope: f32,
        gate_limit: f32,
        product_limit: f32,
        gate_cap: f32,
        up_limit: f32,
        up_offset: f32,
        up_cap: f32,
    }

    /// `output = activation(tokens · weightsᵀ + bias)`, for each expert's rows.
    struct ProductArgs {
        tokens: Tokens,
        output: Rows,
        /// Three entries for each expert, of which the product takes `first_entry` and perhaps the next.
        table: Pointer<WeightEntry>,
        /// The weights, if there is no table.
        only_entry: WeightEntry,
        /// Without these there is one expert, which has all rows.
        offsets: Pointer<u32>,
        counts: Pointer<u32>,
        first: Storage,
        second: Storage,
        activation: Activation,
        experts: u32,
        first_entry: u32,
        pairing: u32,
        /// The length of a sum, K.
        depth: u32,
        outputs: u32,
        /// The rows that the product takes of each matrix.
        weight_rows: u32,
        /// What the matrix cores multiply.
        operand_type: u32,
        weight_tiles: u32,
        /// The most that the counts can come to, unless experts' rows overlap.
        most_token_tiles: u32,
        has_bias: bool,
    }
}

const _: () = assert!(size_of::<WeightEntry>() == size_of::<ops::WeightEntry>());

/// Where an output's gate row and up row are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pairing {
    /// It has one row.
    Unpaired,
    /// In the first and the second matrix, which may be halves of one.
    Halves,
    /// Next to each other.
    Alternate,
}

/// The gate's function. `Sigmoid` is the input, or its cap, times a sigmoid.
#[derive(Clone, Copy)]
enum Kind {
    Linear,
    Sigmoid,
    Gelu,
    Relu,
    ReluSquared,
}

pub(super) fn constants() -> String {
    let words = [
        ("UNPAIRED", Pairing::Unpaired as u32),
        ("HALVES", Pairing::Halves as u32),
        ("ALTERNATE", Pairing::Alternate as u32),
        ("LINEAR", Kind::Linear as u32),
        ("GELU", Kind::Gelu as u32),
        ("RELU", Kind::Relu as u32),
        ("RELU_SQUARED", Kind::ReluSquared as u32),
        ("FP8", WeightFormat::Fp8 as u32),
        ("MXFP4", WeightFormat::Mxfp4 as u32),
        ("NVFP4", WeightFormat::Nvfp4 as u32),
        ("INT4", WeightFormat::Int4 as u32),
        ("Q4_0", WeightFormat::Q4_0 as u32),
        ("Q8_0", WeightFormat::Q8_0 as u32),
        ("Q4_K", WeightFormat::Q4K as u32),
        ("Q5_K", WeightFormat::Q5K as u32),
        ("Q6_K", WeightFormat::Q6K as u32),
        ("IQ4_XS", WeightFormat::Iq4Xs as u32),
        ("GGUF_MXFP4", WeightFormat::GgufMxfp4 as u32),
    ];
    let words =
        words.map(|(name, value)| format!("[[maybe_unused]] constexpr u32 {name} = {value}u;\n"));
    let bytes = u128::from_le_bytes(IQ4_VALUES.map(|value| value as u8 ^ 0x80));
    let (low, high) = (bytes as u64, bytes >> 64);
    words.concat()
        + &format!(
            "[[maybe_unused]] constexpr u64 IQ4_LOW = {low:#x}ull, IQ4_HIGH = {high:#x}ull;\n"
        )
}

impl Storage {
    /// For rows of `depth` values.
    pub fn new(kind: WeightKind, depth: usize) -> Self {
        let code = |dtype: Option<DType>| dtype.map_or(NONE, type_code);
        Self {
            format: kind.format as u32,
            float_type: code(kind.format.float_type()),
            first_row: kind.first_row as u32,
            row_bytes: (depth / kind.format.block_values() * kind.format.block_bytes()) as u32,
            block_rows: kind.block[0] as u32,
            // Rounded up, this divides exactly: a row has at most 2¹¹ groups.
            scales_a_group: (1_u32 << 31).div_ceil(kind.block[1].div_ceil(SCALE_GROUP) as u32),
            scale_type: code(kind.scale_type),
            bias_type: code(kind.bias_type),
            is_transposed: kind.is_transposed,
        }
    }

    /// Rows of floats.
    pub fn floats(dtype: DType, bias_type: Option<DType>) -> Self {
        let bias_type = bias_type.map_or(NONE, type_code);
        Self { float_type: type_code(dtype), block_rows: 1, bias_type, ..Self::default() }
    }
}

impl WeightEntry {
    pub fn floats(weight: Matrix, bias: Option<Matrix>) -> Self {
        let ops::Strided { address, stride } = weight.into();
        Self {
            codes: Strided { address, stride },
            bias: bias.map_or(0, |it| it.address.0),
            ..Self::default()
        }
    }
}

impl Tokens {
    /// For a kernel that multiplies in `operand_type`. One that does so in f32 takes any float as it is.
    pub fn new(
        rows: Matrix,
        gather: Option<GatherCall>,
        scales: Option<InputScales>,
        operand_type: DType,
    ) -> Self {
        let ops::Strided { address, stride } = rows.into();
        let weights = gather.and_then(|gather| gather.weights);
        let is_aligned = (address | stride).is_multiple_of(16) && rows.cols.is_multiple_of(8);
        let is_typed = scales.is_none() && [rows.dtype, DType::F32].contains(&operand_type);
        Self {
            rows: rows.into(),
            indices: gather.map(|gather| gather.indices).into(),
            weights: weights.into(),
            scales: scales.map(|scales| scales.address).into(),
            scale_row_stride: scales.map_or(0, |scales| scales.row_stride as u64),
            scale_word_stride: scales.map_or(0, |scales| scales.word_stride as u64),
            ids_per_token: gather.map_or(1, |gather| gather.ids_per_token as u32),
            is_ue8m0: scales.is_some_and(|scales| scales.is_ue8m0),
            is_plain: is_aligned && is_typed && weights.is_none(),
        }
    }
}

impl From<moeity_core::Activation> for Activation {
    fn from(activation: moeity_core::Activation) -> Self {
        use moeity_core::Activation::*;
        let silu = Self {
            kind: Kind::Sigmoid as u32,
            slope: 1.0,
            gate_limit: f32::INFINITY,
            product_limit: f32::INFINITY,
            gate_cap: 0.0,
            up_limit: f32::INFINITY,
            // Adding −0 changes nothing, not even a zero.
            up_offset: -0.0,
            up_cap: 0.0,
        };
        match activation {
            Silu => silu,
            GeluTanh => Self { kind: Kind::Gelu as u32, slope: GELU_SLOPE, ..silu },
            Relu => Self { kind: Kind::Relu as u32, ..silu },
            ReluSquared => Self { kind: Kind::ReluSquared as u32, ..silu },
            ClampedSilu { limit } => Self { gate_limit: limit, up_limit: limit, ..silu },
            CappedSilu { limit } => Self { product_limit: limit, up_limit: limit, ..silu },
            SwigluOai { alpha, limit } => {
                Self { slope: alpha, gate_limit: limit, up_limit: limit, up_offset: 1.0, ..silu }
            }
            Situ { gate_cap, up_cap } => Self { gate_cap, up_cap: up_cap.unwrap_or(0.0), ..silu },
            _ => unreachable!("the kernels are released with the activations"),
        }
    }
}
