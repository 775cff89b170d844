//! The input rows on their way past a tile, and the next weights on their way from memory.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use moeity_core::ops::Address;

use super::TILE;
use super::walk::{Chunk, Source};
use crate::lanes::{LANES, Lanes, ROW_BYTES};
use crate::multiply::packing::SLAB_BYTES;
use crate::simd::{LINE, Simd, one_at_a_time};

/// Bytes ahead in a stream at which the first-level cache gets a line, and the second.
const NEAR: usize = 4 * LINE;
const FAR: usize = 32 * LINE;
/// The slabs of f32 in a chunk.
const SLABS: usize = 4;
/// The weight rows that take each step together when there are few input rows.
const TOGETHER: usize = TILE / 2;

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

    /// Takes every input row, in f32, past a whole chunk of `bytes` a row, by fused multiply-add.
    /// `weights` has a step of a vector of the tile for each byte of eight words.
    #[inline(always)]
    pub unsafe fn pass_floats<L: Lanes>(
        &mut self,
        (chunk, bytes): (&Chunk, usize),
        weights: impl Fn(usize, usize, u32) -> L,
    ) {
        if const { L::HELD == 1 } && self.tokens <= 2 {
            for first in (0..self.height / L::ROWS).step_by(TOGETHER) {
                for vector in first..first + TOGETHER {
                    self.prefetch::<L>(chunk.source(vector * L::ROWS), 0, bytes);
                }
                match self.tokens {
                    1 => self.pass_few::<L, 1>(chunk.index, first, &weights),
                    _ => self.pass_few::<L, 2>(chunk.index, first, &weights),
                }
            }
            return;
        }
        for slab in 0..SLABS {
            for first in self.parts::<L>() {
                let mut steps = [[L::splat(0); 8]; 2];
                for (vector, steps) in (first / L::ROWS..).zip(&mut steps[..L::HELD]) {
                    self.prefetch::<L>(chunk.source(vector * L::ROWS), slab, bytes.div_ceil(SLABS));
                    for (index, step) in steps.iter_mut().enumerate() {
                        *step = weights(vector, 2 * slab + index / 4, index as u32 % 4);
                    }
                }
                self.pass::<L, 4>(
                    (chunk.index * SLABS + slab, SLAB_BYTES),
                    first,
                    #[inline(always)]
                    |inputs, sums| add_steps(&steps, inputs, sums, L::float_fused),
                );
            }
        }
    }

    /// The same sums for so few input rows that one vector's would leave the processor waiting.
    #[inline(always)]
    unsafe fn pass_few<L: Lanes, const TOKENS: usize>(
        &mut self,
        chunk: usize,
        first: usize,
        weights: &impl Fn(usize, usize, u32) -> L,
    ) {
        let place = |token| self.sums.add(token).cast::<L>().add(first).cast::<[L; TOGETHER]>();
        let mut sums: [_; TOKENS] = std::array::from_fn(|token| place(token).read());
        for word in 0..8 {
            let slab = self.inputs.offset((chunk * SLABS + word / 2) * TOKENS * SLAB_BYTES);
            for vector in 0..TOGETHER {
                one_at_a_time();
                for byte in 0..4 {
                    let weights = weights(first + vector, word, byte as u32);
                    for (token, sums) in sums.iter_mut().enumerate() {
                        let input =
                            slab.offset(token * SLAB_BYTES + (word % 2 * 4 + byte) * ROW_BYTES);
                        sums[vector] =
                            weights.float_fused(L::repeated(input.pointer()), sums[vector]);
                    }
                }
            }
        }
        for (token, sums) in sums.into_iter().enumerate() {
            place(token).write(sums);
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
