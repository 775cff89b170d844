//! Products with quantised weights, and with bf16 dot products.
//!
//! A *tile* is eight weight rows, and a *chunk* 256 columns: a group of 32 for each lane of a row. A
//! kernel decodes part of a chunk into registers, a *slab*, and every input row passes that before
//! the next. So each weight is read and decoded once, and a product has the same eight partial sums
//! whether its input comes alone or in a batch.
//!
//! # Safety
//!
//! The machine has the instruction set. A [`Strip`] is valid, and its inputs are packed as
//! [`TileKernels::packing`] says.

#[cfg(target_arch = "x86_64")]
mod bf16;
mod floats;
mod formats;
mod fp8;
mod int8;
mod passing;
mod scales;
mod walk;

pub use formats::Coding;
use moeity_core::ops::Product;
use moeity_core::{DType, Precision, WeightFormat};

use super::packing::{CHUNK, Packing};
use super::{STRIP, Strip};
use crate::lanes::Lanes;
use crate::lanes::portable::Portable;

/// Weight rows that are multiplied together.
const TILE: usize = 8;

type Kernel = unsafe fn(&Strip<'_>, &mut [[f32; STRIP]]);

/// The kernels of an instruction set that the machine has.
#[derive(Clone, Copy)]
pub struct TileKernels {
    floats: Kernel,
    fp8: Kernel,
    int8: Kernel,
    bf16: Option<Kernel>,
}

impl TileKernels {
    pub unsafe fn of<L: Lanes>() -> Self {
        Self {
            floats: floats::multiply::<L>,
            fp8: fp8::multiply::<L>,
            int8: int8::multiply::<L>,
            bf16: None,
        }
    }

    pub fn portable() -> Self {
        // SAFETY: plain arrays need no instruction set.
        unsafe { Self::plain::<Portable>() }
    }

    /// The same products, from less code.
    pub unsafe fn plain<L: Lanes>() -> Self {
        let int8 = int8::multiply_plainly::<L>;
        Self { floats: floats::multiply::<L>, fp8: fp8::multiply::<L>, int8, bf16: None }
    }

    #[cfg(target_arch = "x86_64")]
    pub unsafe fn with_bf16() -> Self {
        // SAFETY: the caller's promise, for a set that includes VNNI.
        Self { bf16: Some(bf16::multiply), ..unsafe { Self::of::<crate::lanes::x86::Zmm>() } }
    }

    /// How the inputs of a product are laid out, which also says what multiplies them.
    pub fn packing(&self, (kind, precision): Product, cols: usize) -> Packing {
        let has_pairs = precision == Precision::BF16 && self.bf16.is_some();
        let has_wide_blocks = kind.format == WeightFormat::Fp8
            && (kind.block[1] == cols || kind.block[1].is_multiple_of(CHUNK / 2));
        match (kind.format.float_type(), precision) {
            _ if kind.is_transposed => Packing::Plain,
            (Some(DType::BF16), _) if has_pairs => Packing::Pairs { is_unpacked: false },
            (Some(dtype), _) => Packing::Dots(dtype),
            (None, Precision::Int8) => Packing::Bytes(coding(kind.format)),
            (None, _) if has_pairs && has_wide_blocks => Packing::Pairs { is_unpacked: true },
            (None, _) if has_pairs => Packing::GroupPairs(coding(kind.format)),
            (None, _) if kind.format == WeightFormat::Fp8 => Packing::Words,
            (None, _) => Packing::Groups(coding(kind.format)),
        }
    }

    /// Writes the product of each input row with each weight row of the strip.
    pub unsafe fn multiply(&self, strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
        let kernel = match (strip.packing, self.bf16) {
            (Packing::Bytes(_), _) => self.int8,
            (Packing::Words, _) => self.fp8,
            (Packing::Pairs { .. } | Packing::GroupPairs(_), Some(bf16)) => bf16,
            _ => self.floats,
        };
        // SAFETY: the caller's promise, and only a machine that has a set gets its kernels.
        unsafe { kernel(strip, products) }
    }
}

fn coding(format: WeightFormat) -> Coding {
    formats::with_format!(format, F => <F as formats::Format>::CODING)
}
