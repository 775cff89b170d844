//! Dot products of weight rows, as stored, with input rows that were packed as f32.
//!
//! A product has 16 partial sums. Each block of 32 columns adds two products to each by fused
//! multiply-add: columns 2j and 2j + 1 to sum j for bf16 weights, else j and j + 16. Then the sums
//! are folded in halves. That order is the same for any tile and any instruction set.
//!
//! # Safety
//!
//! The rows and columns that a call names exist. The callers are within [`Simd::run`].
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::ops::Range;

use moeity_core::DType;
use moeity_core::math::fold;
use moeity_core::ops::{Address, Matrix};

use crate::rows;
use crate::simd::{LINE, MAX_LANES, Simd, one_at_a_time};

pub const BLOCK: usize = 2 * MAX_LANES;
/// Bytes from a weight to the one that is prefetched with it.
const AHEAD: usize = 16 * LINE;
/// No instruction set's tile has more weight rows, or input rows.
pub const TILE_WEIGHTS: usize = 4;
pub const TILE_INPUTS: usize = 4;

/// The partial sums of a tile, by input row and weight row.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [[[f32; MAX_LANES]; TILE_WEIGHTS]; TILE_INPUTS]);

impl Sums {
    pub const ZERO: Self = Self([[[0.0; _]; _]; _]);

    #[inline(always)]
    pub fn product(&self, input: usize, weight: usize) -> f32 {
        fold(self.0[input][weight])
    }
}

/// Floats from one packed row to the next. The gap keeps rows out of each other's cache sets.
pub const fn packed_stride(cols: usize) -> usize {
    cols.next_multiple_of(2 * BLOCK) + 2 * BLOCK
}

/// Where a packed row has the inputs of [`load_weights`]. Each vector of the sums has a stretch of
/// the row to itself, so that a loop over one of them reads in order.
#[inline(always)]
pub fn place<S: Simd>(stride: usize, start: usize, part: usize, half: usize) -> usize {
    let parts = MAX_LANES / S::LANES;
    part * (stride / parts) + start / parts + half * S::LANES
}

/// Widens `columns` of a packed row, which start on a block, pads them to whole blocks, and orders
/// them for weights of `weight_type`.
#[inline(always)]
pub unsafe fn pack<S: Simd>(
    simd: S,
    (from, dtype): (Address, DType),
    (packed, row): (&Matrix, usize),
    columns: Range<usize>,
    weight_type: DType,
) {
    for start in columns.clone().step_by(BLOCK) {
        one_at_a_time();
        let from = from.offset((start - columns.start) * dtype.size());
        let len = BLOCK.min(columns.end - start);
        let to = packed.row(row).pointer::<f32>().add(place::<S>(packed.stride, start, 0, 0));
        if (dtype, weight_type, len) == (DType::BF16, DType::BF16, BLOCK) {
            pack_block(simd, from, DType::BF16, to, packed.stride);
            continue;
        }
        let mut block = [0.0; BLOCK];
        match len {
            BLOCK => rows::widen(simd, from, dtype, &mut block),
            _ => rows::widen(simd, from, dtype, &mut block[..len]),
        }
        if weight_type == DType::BF16 {
            let values = block;
            for pair in 0..MAX_LANES {
                (block[pair], block[MAX_LANES + pair]) = (values[2 * pair], values[2 * pair + 1]);
            }
        }
        pack_block(simd, Address::of(block.as_ptr()), DType::F32, to, packed.stride);
    }
}

#[inline(always)]
unsafe fn pack_block<S: Simd>(simd: S, from: Address, dtype: DType, to: *mut f32, stride: usize) {
    for part in 0..MAX_LANES / S::LANES {
        for half in 0..2 {
            let values = load_weights(simd, from, dtype, 0, part, half);
            simd.store_f32(to.add(place::<S>(stride, 0, part, half)), values);
        }
    }
}

/// The rows from `first` on, at a column. Those past the last repeat it.
#[inline(always)]
pub fn rows_from<const N: usize>(weights: &Matrix, first: usize, col: usize) -> [Address; N] {
    std::array::from_fn(|i| {
        weights.row((first + i).min(weights.rows - 1)).offset(col * weights.dtype.size())
    })
}

/// What each row of `cols` has past its whole blocks, and zeros after that.
#[inline(always)]
pub unsafe fn padded_ends<const N: usize>(
    rows: [Address; N],
    dtype: DType,
    cols: usize,
) -> [[u32; BLOCK]; N] {
    let (rest, mut padded) = (cols % BLOCK, [[0; BLOCK]; N]);
    for (padded, row) in padded.iter_mut().zip(rows) {
        let from = row.offset((cols - rest) * dtype.size()).pointer::<u8>();
        from.copy_to_nonoverlapping(padded.as_mut_ptr().cast(), rest * dtype.size());
    }
    padded
}

/// The weights that the block at `start` adds to one vector of the sums, first (`half` 0) or second.
#[inline(always)]
pub unsafe fn load_weights<S: Simd>(
    simd: S,
    row: Address,
    dtype: DType,
    start: usize,
    part: usize,
    half: usize,
) -> S::Vector {
    let col = start + half * MAX_LANES + part * S::LANES;
    match dtype {
        DType::BF16 => {
            simd.load_of_pairs(row.pointer::<u16>().add(start + 2 * part * S::LANES), half == 1)
        }
        DType::F16 => simd.load_f16(row.pointer::<u16>().add(col)),
        _ => simd.load_f32(row.pointer::<f32>().add(col)),
    }
}

/// Adds to `sums` the products over `columns`, which start on a block, of a tile of `weights` from
/// row `first` on and the packed `inputs`.
#[inline(always)]
pub unsafe fn accumulate<S: Simd>(
    simd: S,
    weights: &Matrix,
    first: usize,
    columns: Range<usize>,
    inputs: &Matrix,
    sums: &mut Sums,
) {
    let (blocks, rest) = (columns.len() / BLOCK, columns.len() % BLOCK);
    let rows = rows_from(weights, first, columns.start);
    let tile = Tile { rows, inputs: *inputs, blocks };
    tile.run(simd, weights.dtype, sums);
    if rest > 0 {
        let padded = padded_ends(rows, weights.dtype, columns.len());
        let address = inputs.address.offset(4 * place::<S>(inputs.stride, blocks * BLOCK, 0, 0));
        let inputs = Matrix { address, ..*inputs };
        let rows = std::array::from_fn(|i| Address::of(padded[i].as_ptr()));
        Tile { rows, inputs, blocks: 1 }.run(simd, weights.dtype, sums);
    }
}

struct Tile {
    rows: [Address; TILE_WEIGHTS],
    inputs: Matrix,
    blocks: usize,
}

impl Tile {
    /// Each shape and type is a loop of its own, with its sums in registers.
    #[inline(never)]
    unsafe fn run<S: Simd>(&self, simd: S, dtype: DType, sums: &mut Sums) {
        macro_rules! shapes {
            ($($inputs:literal)*) => {
                match (self.inputs.rows, dtype) {
                    $(
                        ($inputs, DType::BF16) if $inputs <= S::TILE.1 => simd.run(#[inline(always)] || self.add::<S, $inputs>(simd, DType::BF16, sums)),
                        ($inputs, DType::F16) if $inputs <= S::TILE.1 => simd.run(#[inline(always)] || self.add::<S, $inputs>(simd, DType::F16, sums)),
                        ($inputs, _) if $inputs <= S::TILE.1 => simd.run(#[inline(always)] || self.add::<S, $inputs>(simd, DType::F32, sums)),
                    )*
                    _ => unreachable!("a tile has as many input rows as the instruction set takes"),
                }
            };
        }
        shapes!(1 2 3 4);
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds keep the arrays in registers")]
    unsafe fn add<S: Simd, const INPUTS: usize>(&self, simd: S, dtype: DType, sums: &mut Sums) {
        let (weights, parts) = (S::TILE.0, MAX_LANES / S::LANES);
        let mut held = [[[simd.splat(0.0); MAX_LANES / 4]; TILE_WEIGHTS]; INPUTS];
        for input in 0..INPUTS {
            for weight in 0..weights {
                for part in 0..parts {
                    held[input][weight][part] =
                        simd.load_f32(sums.0[input][weight][part * S::LANES..].as_ptr());
                }
            }
        }
        let (rows, inputs) = (
            self.rows,
            std::array::from_fn::<_, INPUTS, _>(|i| self.inputs.row(i).pointer::<f32>()),
        );
        for start in (0..self.blocks).map(|block| block * BLOCK) {
            for weight in 0..weights {
                for line in 0..BLOCK * dtype.size() / LINE {
                    simd.prefetch(
                        rows[weight].offset(start * dtype.size() + AHEAD + line * LINE).pointer(),
                    );
                }
            }
            for part in 0..parts {
                for half in 0..2 {
                    let col = place::<S>(self.inputs.stride, start, part, half);
                    let mut x = [simd.splat(0.0); INPUTS];
                    for input in 0..INPUTS {
                        x[input] = simd.load_f32(inputs[input].add(col));
                    }
                    for weight in 0..weights {
                        let w = load_weights(simd, rows[weight], dtype, start, part, half);
                        for input in 0..INPUTS {
                            held[input][weight][part] =
                                simd.fused(w, x[input], held[input][weight][part]);
                        }
                    }
                }
            }
        }
        for input in 0..INPUTS {
            for weight in 0..weights {
                for part in 0..parts {
                    simd.store_f32(
                        sums.0[input][weight][part * S::LANES..].as_mut_ptr(),
                        held[input][weight][part],
                    );
                }
            }
        }
    }
}
