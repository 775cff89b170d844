//! The inputs of a product, rounded and laid out as its kernel reads them.
//!
//! # Safety
//!
//! The rows that a call names exist. The callers are within [`Simd::run`].
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use moeity_core::math::{ROUNDER, int8_scale};
use moeity_core::ops::{Address, Matrix, SCALE_GROUP};
use moeity_core::{DType, Precision};

use super::dots;
use super::fp8_rows::Fp8Row;
use super::tiles::Coding;
use crate::lanes::LANES;
use crate::rows;
use crate::simd::{Simd, one_at_a_time};

/// Columns that are packed at a time: a group for each lane.
pub const CHUNK: usize = LANES * SCALE_GROUP;
/// One input row's part of a slab of floats: eight steps of a word for each lane.
pub const SLAB_BYTES: usize = size_of::<Steps>();

type Steps = [[u32; LANES]; 8];

/// One input row's chunk, quantised.
#[repr(C)]
pub struct ByteSlab {
    codes: Steps,
    pub scales: [f32; LANES],
    /// What the weights' offset adds to each group's sum, negated; by half if the weights' scales
    /// are. If they have minimums, the second is the negated sum of the group's values, as f32.
    pub corrections: [[u32; LANES]; 2],
}

/// In the forms that have slabs, all of a panel's rows have their first slab, then their second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// f32 in the order of [`dots`], for weights of this type.
    Dots(DType),
    /// f32 in their own order, for transposed weights.
    Plain,
    /// Slabs of bf16 in their own order; or as x86 unpacks bytes, which swaps the middle eights of each 32.
    Pairs { is_unpacked: bool },
    /// Slabs of f32, with a group in each lane.
    Groups(Coding),
    /// Slabs of f32, with four neighbours of every group in each lane.
    Words,
    /// Slabs of bf16, with a group in each lane.
    GroupPairs(Coding),
    /// [`ByteSlab`]s.
    Bytes(Coding),
}

impl Packing {
    /// The bytes of one row.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self {
            Self::Dots(_) | Self::Plain => 4 * dots::packed_stride(cols),
            Self::Pairs { .. } | Self::GroupPairs(_) => 2 * cols.next_multiple_of(CHUNK),
            Self::Groups(_) | Self::Words => 4 * cols.next_multiple_of(CHUNK),
            Self::Bytes(_) => cols.div_ceil(CHUNK) * size_of::<ByteSlab>(),
        }
    }
}

/// A row to be packed.
#[derive(Clone, Copy)]
pub struct Row {
    /// `None` for a row of zeros.
    pub address: Option<Address>,
    pub dtype: DType,
    /// It multiplies each value, and the product is rounded to `dtype`.
    pub weight: Option<f32>,
    /// What decodes the row, unless it is floats.
    pub fp8: Option<Fp8Row>,
}

/// A panel's packed rows.
#[derive(Clone, Copy)]
pub struct Packed {
    pub packing: Packing,
    pub precision: Precision,
    pub address: Address,
    pub rows: usize,
    pub cols: usize,
}

impl Packed {
    /// The rows, in the forms that have no slabs.
    pub fn matrix(&self) -> Matrix {
        let dense = Matrix::dense(self.address, DType::F32, self.rows, self.cols);
        Matrix { stride: dots::packed_stride(self.cols), ..dense }
    }

    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, row: usize, from: Row) {
        let rounding = match self.precision {
            Precision::BF16 => Some(DType::BF16),
            Precision::F16 => Some(DType::F16),
            _ => None,
        };
        let has_pairs = matches!(self.packing, Packing::Pairs { .. } | Packing::GroupPairs(_));
        let rounding = rounding.filter(|&dtype| dtype != from.dtype && !has_pairs);
        if let (Packing::Dots(weights), Some(address), None, None, None) =
            (self.packing, from.address, from.weight, from.fp8, rounding)
        {
            let to = (&self.matrix(), row);
            return dots::pack(simd, (address, from.dtype), to, 0..self.cols, weights);
        }
        for start in (0..self.cols).step_by(CHUNK) {
            let len = CHUNK.min(self.cols - start);
            if let (Packing::Pairs { is_unpacked }, Some(address), DType::BF16, None, CHUNK) =
                (self.packing, from.address, from.dtype, from.weight, len)
            {
                self.write_pairs(row, start / CHUNK, address.offset(2 * start), is_unpacked);
                continue;
            }
            let mut values = [0.0; CHUNK];
            if let Some(address) = from.address {
                let address = address.offset(start * from.dtype.size());
                match &from.fp8 {
                    Some(fp8) => fp8.decode(address.slice(len), start, &mut values[..len]),
                    None => rows::widen(simd, address, from.dtype, &mut values[..len]),
                }
            }
            if let Some(weight) = from.weight {
                values[..len].iter_mut().for_each(|value| *value *= weight);
            }
            for dtype in [from.weight.map(|_| from.dtype), rounding].into_iter().flatten() {
                let mut narrow = [0_u32; CHUNK];
                rows::narrow(simd, &values, Address::of(narrow.as_mut_ptr()), dtype);
                rows::widen(simd, Address::of(narrow.as_ptr()), dtype, &mut values);
            }
            self.write_chunk(simd, row, start..start + len, &values);
        }
    }

    #[inline(always)]
    fn slab(&self, row: usize, index: usize, bytes: usize) -> Address {
        self.address.offset((index * self.rows + row) * bytes)
    }

    /// From a chunk of bf16.
    #[inline(always)]
    unsafe fn write_pairs(&self, row: usize, chunk: usize, from: Address, is_unpacked: bool) {
        type Slab = [[[u16; 8]; 4]; 4];
        for half in 0..2 {
            let mut slab = from.pointer::<Slab>().add(half).read();
            if is_unpacked {
                slab.iter_mut().for_each(|eights| eights.swap(1, 2));
            }
            self.slab(row, 2 * chunk + half, SLAB_BYTES).pointer::<Slab>().write(slab);
        }
    }

    #[inline(always)]
    unsafe fn write_chunk<S: Simd>(
        &self,
        simd: S,
        row: usize,
        cols: std::ops::Range<usize>,
        values: &[f32; CHUNK],
    ) {
        let chunk = cols.start / CHUNK;
        let steps = |index| &mut *self.slab(row, index, SLAB_BYTES).pointer::<Steps>();
        let groups = values.as_chunks::<SCALE_GROUP>().0;
        match self.packing {
            Packing::Dots(weights) => {
                let from = (Address::of(values.as_ptr()), DType::F32);
                dots::pack(simd, from, (&self.matrix(), row), cols, weights);
            }
            Packing::Plain => {
                let to = self.matrix().row(row).offset(4 * cols.start);
                to.slice_mut(cols.len()).copy_from_slice(&values[..cols.len()]);
            }
            Packing::Pairs { is_unpacked } => {
                let mut narrow = [0_u16; CHUNK];
                rows::narrow(simd, values, Address::of(narrow.as_mut_ptr()), DType::BF16);
                self.write_pairs(row, chunk, Address::of(narrow.as_ptr()), is_unpacked);
            }
            Packing::Groups(coding) => {
                for (lane, group) in groups.iter().enumerate() {
                    one_at_a_time();
                    for (index, value) in ordered(coding, *group).into_iter().enumerate() {
                        steps(4 * chunk + index / 8)[index % 8][lane] = value.to_bits();
                    }
                }
            }
            Packing::Words => {
                for (index, group) in groups.iter().enumerate() {
                    one_at_a_time();
                    let steps = &mut steps(4 * chunk + index / 2)[index % 2 * 4..][..4];
                    for (byte, step) in steps.iter_mut().enumerate() {
                        *step = std::array::from_fn(|lane| group[4 * lane + byte].to_bits());
                    }
                }
            }
            Packing::GroupPairs(coding) => {
                let mut narrow = [[0_u16; SCALE_GROUP]; LANES];
                rows::narrow(simd, values, Address::of(narrow.as_mut_ptr()), DType::BF16);
                for (lane, &group) in narrow.iter().enumerate() {
                    one_at_a_time();
                    let group = ordered(coding, group);
                    for index in 0..16 {
                        let [low, high] = [group[2 * index], group[2 * index + 1]];
                        steps(2 * chunk + index / 8)[index % 8][lane] =
                            u32::from(high) << 16 | u32::from(low);
                    }
                }
            }
            Packing::Bytes(coding) => {
                let to = self.slab(row, chunk, size_of::<ByteSlab>());
                quantize(coding, groups, &mut *to.pointer());
            }
        }
    }
}

/// A group's values, in the order of the weights' codes.
#[inline(always)]
fn ordered<T: Copy>(coding: Coding, group: [T; SCALE_GROUP]) -> [T; SCALE_GROUP] {
    let mut ordered = group;
    if coding.is_shuffled {
        for (index, value) in ordered.iter_mut().enumerate() {
            *value = group[index / 8 * 8 + index % 4 * 2 + index / 4 % 2];
        }
    }
    ordered
}

#[inline(always)]
fn quantize(coding: Coding, groups: &[[f32; SCALE_GROUP]], to: &mut ByteSlab) {
    // As integers, so that a NaN is the largest.
    let mut largest = [0; LANES];
    for (largest, group) in largest.iter_mut().zip(groups) {
        one_at_a_time();
        *largest = group.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    }
    let mut inverses = [0.0; LANES];
    for lane in 0..LANES {
        (to.scales[lane], inverses[lane]) = int8_scale(f32::from_bits(largest[lane]));
    }

    let mut codes = [[0_u8; SCALE_GROUP]; LANES];
    for ((codes, group), inverse) in codes.iter_mut().zip(groups).zip(inverses) {
        one_at_a_time();
        for (code, value) in codes.iter_mut().zip(group) {
            *code = (value * inverse + ROUNDER).to_bits() as u8;
        }
    }
    if coding.is_shuffled {
        codes.iter_mut().for_each(|codes| *codes = ordered(coding, *codes));
    }
    for (lane, codes) in codes.iter().enumerate() {
        for (step, codes) in to.codes.iter_mut().zip(codes.as_chunks().0) {
            one_at_a_time();
            step[lane] = u32::from_le_bytes(*codes);
        }
    }

    let mut sums = [[0_i32; LANES]; 2];
    for (index, step) in to.codes.iter().enumerate() {
        for (sum, &word) in sums[index / 4].iter_mut().zip(step) {
            let byte = |index: u32| (word << (8 * index)) as i32 >> 24;
            *sum += byte(0) + byte(1) + byte(2) + byte(3);
        }
    }
    let correction = |sum: i32| (-i32::from(coding.offset) * sum) as u32;
    for (lane, (first, second)) in sums[0].into_iter().zip(sums[1]).enumerate() {
        let total = first + second;
        [to.corrections[0][lane], to.corrections[1][lane]] = match coding.has_halves {
            true => [correction(first), correction(second)],
            false => [correction(total), (-total as f32 * to.scales[lane]).to_bits()],
        };
    }
}
