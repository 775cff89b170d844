//! The input rows on their way past a tile, and the next weights on their way from memory.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use moeity_core::ops::Address;

use super::TILE;
use super::walk::Source;
use crate::lanes::{LANES, Lanes, ROW_BYTES};
use crate::multiply::packing::SLAB_BYTES;
use crate::simd::{LINE, Simd};

/// Bytes ahead in a stream at which the first-level cache gets a line, and the second.
const NEAR: usize = 4 * LINE;
const FAR: usize = 32 * LINE;

/// One input row's partial sums with a tile.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Sums(pub [[f32; LANES]; TILE]);

pub struct Passing {
    pub inputs: Address,
    pub tokens: usize,
    /// One for each input row.
    pub sums: *mut Sums,
    /// The rows of the tile that are in use.
    pub height: usize,
    /// The next weights to ask memory for, unless each row of the tile continues a stream.
    pub ahead: Option<Address>,
    pub row_step: usize,
}

impl Passing {
    /// The first row of each part of a tile whose slab fills the registers.
    #[inline(always)]
    pub fn parts<L: Lanes>(&self) -> impl Iterator<Item = usize> + use<L> {
        (0..self.height / (L::ROWS * L::HELD)).map(|part| part * L::ROWS * L::HELD)
    }

    /// Prefetches as much as one vector uses of `source`: the `index`th `bytes` of each row.
    #[inline(always)]
    pub unsafe fn prefetch<L: Lanes>(&mut self, source: Source<'_>, index: usize, bytes: usize) {
        let Some(ahead) = &mut self.ahead else {
            for row in 0..L::ROWS {
                for line in 0..bytes.div_ceil(LINE) {
                    let at = source.byte(row, 0).wrapping_add(index * bytes + line * LINE);
                    L::simd().prefetch_near(at.wrapping_add(NEAR));
                    // The hardware's prefetcher falls behind only on the widest format.
                    if bytes >= SLAB_BYTES {
                        L::simd().prefetch(at.wrapping_add(FAR));
                    }
                }
            }
            return;
        };
        for _ in 0..self.row_step {
            for line in 0..(L::ROWS * bytes).div_ceil(LINE) {
                L::simd().prefetch(ahead.offset(line * LINE).pointer());
            }
            *ahead = ahead.offset(L::ROWS * bytes);
        }
    }

    /// Takes every input row's slab `index`, of `bytes`, past the tile's rows from `first` on. `add`
    /// gets the inputs of up to `N` rows, and each one's partial sums for [`Lanes::HELD`] vectors.
    #[inline(always)]
    pub unsafe fn pass<L: Lanes, const N: usize>(
        &mut self,
        (index, bytes): (usize, usize),
        first: usize,
        add: impl Fn(*const u8, &mut [[L; 2]]),
    ) {
        let mut inputs = self.inputs.offset(index * self.tokens * bytes).pointer::<u8>();
        let mut stored = self.sums.byte_add(first * ROW_BYTES);
        macro_rules! rows {
            ($count:expr) => {{
                let mut sums = [[L::splat(0); 2]; N];
                for (row, sums) in sums[..$count].iter_mut().enumerate() {
                    for (vector, sum) in sums[..L::HELD].iter_mut().enumerate() {
                        *sum = stored.add(row).cast::<L>().add(vector).read();
                    }
                }
                add(inputs, &mut sums[..$count]);
                for (row, sums) in sums[..$count].iter().enumerate() {
                    for (vector, &sum) in sums[..L::HELD].iter().enumerate() {
                        stored.add(row).cast::<L>().add(vector).write(sum);
                    }
                }
            }};
        }
        for _ in 0..self.tokens / N {
            rows!(N);
            (inputs, stored) = (inputs.add(N * bytes), stored.wrapping_add(N));
        }
        match self.tokens % N {
            1 if const { N > 1 } => rows!(1),
            2 if const { N > 2 } => rows!(2.min(N)),
            3 if const { N > 3 } => rows!(3.min(N)),
            _ => {}
        }
    }
}

/// Adds to `sums` the products of a slab of eight `steps` with as many input rows, by `add`.
#[inline(always)]
pub unsafe fn add_steps<L: Lanes>(
    steps: &[[L; 8]; 2],
    inputs: *const u8,
    sums: &mut [[L; 2]],
    add: impl Fn(L, L, L) -> L,
) {
    for step in 0..8 {
        for (row, sums) in sums.iter_mut().enumerate() {
            let input = L::repeated(inputs.add(row * SLAB_BYTES + step * ROW_BYTES));
            for (sum, steps) in sums[..L::HELD].iter_mut().zip(steps) {
                *sum = add(steps[step], input, *sum);
            }
        }
    }
}
