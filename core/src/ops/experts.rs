//! The validated arguments of the bundled experts. H is the hidden size, and I the intermediate size.

use bytemuck::{Pod, Zeroable};

use super::{Address, Matrix};
pub use crate::experts::format::{DOUBLED_E2M1, IQ4_VALUES};
use crate::{Activation, DType, Precision, WeightFormat};

/// The values that share a scale in [`Precision::Int8`]. Scales of FP8 and INT4 change only between such groups.
pub const SCALE_GROUP: usize = 32;

/// How one projection is stored, which is the same for all experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightKind {
    /// The format.
    pub format: WeightFormat,
    /// Whether a stored row is a column of the codes. Only floats can be.
    pub is_transposed: bool,
    /// The stored row of output 0. Codes, scales, zero points and biases go by stored row.
    pub first_row: usize,
    /// Stored rows from one output to the next: 1 or 2.
    pub row_step: usize,
    /// The stored rows and the columns that share one of the scales that are stored apart.
    pub block: [usize; 2],
    /// The type of those scales. u8 is UE8M0.
    pub scale_type: Option<DType>,
    /// Whether INT4 is asymmetric.
    pub has_zero_points: bool,
    /// The type of the bias.
    pub bias_type: Option<DType>,
}

impl WeightKind {
    /// The stored row of an output.
    #[inline(always)]
    pub fn stored_row(&self, output: usize) -> usize {
        self.first_row + output * self.row_step
    }
}

/// Rows of bytes.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Strided {
    /// The first row.
    pub address: u64,
    /// Bytes from one row to the next.
    pub stride: u64,
}

impl Strided {
    /// The start of a row.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Address {
        Address(self.address.wrapping_add(self.stride.wrapping_mul(row as u64)))
    }
}

impl From<Matrix> for Strided {
    fn from(matrix: Matrix) -> Self {
        Self { address: matrix.address.0, stride: (matrix.stride * matrix.dtype.size()) as u64 }
    }
}

/// Where one expert has a projection. What its [`WeightKind`] lacks is zero.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WeightEntry {
    /// The floats, codes or blocks.
    pub codes: Strided,
    /// The scales that are stored apart.
    pub scales: Strided,
    /// A word for each eight stored rows, the first in the low nibble.
    pub zero_points: Strided,
    /// A float for each stored row.
    pub bias: u64,
    /// What multiplies a scale of NVFP4.
    pub factor: f32,
    /// What divides that product.
    pub divisor: f32,
}

/// One expert's gate [I, H], up [I, H] and down [H, I], in that order.
pub type MlpEntry = [WeightEntry; 3];

/// How a projection is stored, and what its input is rounded to.
pub type Product = (WeightKind, Precision);

/// What all experts of an MLP have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpShape {
    /// How many there are.
    pub experts: usize,
    /// H.
    pub hidden: usize,
    /// I.
    pub intermediate: usize,
    /// What lies between the products.
    pub activation: Activation,
    /// The gate, if there is one.
    pub gate: Option<Product>,
    /// The up projection.
    pub up: Product,
    /// The down projection.
    pub down: Product,
}

impl MlpShape {
    /// Each product that there is.
    pub fn products(&self) -> impl Iterator<Item = Product> {
        self.gate.into_iter().chain([self.up, self.down])
    }
}

/// `output = down · activation(gate · input, up · input)`, each product with its bias.
#[derive(Clone, Copy, Debug)]
pub struct MlpCall {
    /// The experts' common shape.
    pub shape: MlpShape,
    /// One [`MlpEntry`] for each expert. The table is ours, so it is trusted.
    pub table: Address,
    /// Each expert's rows. Without it there is one expert, which takes them all.
    pub segments: Option<Segments>,
    /// Each row's token. Without it, `input` has the rows themselves.
    pub gather: Option<GatherCall>,
    /// Float or FP8 [M, H], or at least one token of H.
    pub input: Matrix,
    /// The scales of `input`, if and only if that is FP8. There is then no `gather`.
    pub scales: Option<InputScales>,
    /// Output: float [M, H]. Without `gather` it may be `input`. Rows of no expert stay as they are.
    pub output: Matrix,
    /// `mlp_scratch_bytes` of any content, on a multiple of 64.
    pub scratch: Address,
}

/// A scale for each [`GROUP`](crate::fp8::GROUP) values of an FP8 row. A value is its code times its scale, in f32.
#[derive(Clone, Copy, Debug)]
pub struct InputScales {
    /// Words of 32 bits.
    pub address: Address,
    /// Words from one row to the next.
    pub row_stride: usize,
    /// Words from one of a row's words to the next.
    pub word_stride: usize,
    /// Whether a word holds four exponents, the low byte first, rather than one f32.
    pub is_ue8m0: bool,
}

impl InputScales {
    /// The scale of one of a row's groups.
    ///
    /// # Safety
    ///
    /// The scales are host memory, and the input has that row and group.
    #[inline(always)]
    pub unsafe fn get(&self, row: usize, group: usize) -> f32 {
        let word = if self.is_ue8m0 { group / 4 } else { group };
        let index = row * self.row_stride + word * self.word_stride;
        // SAFETY: the caller's promise.
        let word = unsafe { self.address.pointer::<u32>().add(index).read() };
        match self.is_ue8m0 {
            true => crate::fp8::from_ue8m0(word.to_le_bytes()[group % 4]),
            false => f32::from_bits(word),
        }
    }
}

/// A [`Gather`](crate::Gather).
#[derive(Clone, Copy, Debug)]
pub struct GatherCall {
    /// u32 \[M\].
    pub indices: Address,
    /// What divides an index.
    pub ids_per_token: usize,
    /// f32 \[M\].
    pub weights: Option<Address>,
}

/// Runs of rows, as u32. If they overlap, descend or pass the last row, the output is unspecified.
#[derive(Clone, Copy, Debug)]
pub struct Segments {
    /// Each expert's first row.
    pub offsets: Address,
    /// Each expert's number of rows.
    pub counts: Address,
}
