//! What all tile kernels share: the way through a strip, the partial sums, and prefetching.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::array::from_fn;
use std::mem::MaybeUninit;

use moeity_core::WeightFormat;
use moeity_core::ops::{Address, SCALE_GROUP};

use super::TILE;
use super::scales::{self, GROUPS, RowScales};
use crate::lanes::{LANES, Lanes, ROW_BYTES};
use crate::multiply::packing::{CHUNK, SLAB_BYTES};
use crate::multiply::{PANEL_ROWS, STRIP, Strip};
use crate::simd::{LINE, Simd};

/// No format's chunk has more bytes.
const CHUNK_BYTES: usize = 2 * CHUNK;

/// Weight rows from those in use to those that are prefetched. With one tile, its last row comes late.
const AHEAD: usize = 2 * TILE;

/// One input row's partial sums with a tile.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Sums([[f32; LANES]; TILE]);

static ZEROS: Sums = Sums([[0.0; _]; _]);

/// A chunk of each row of a tile.
pub struct Chunk {
    rows: [*const u8; TILE],
    /// Bytes from each of `rows` to the chunk.
    offset: usize,
    scales: [*const RowScales; TILE],
    pub index: usize,
}

impl Chunk {
    /// The rows of a vector, from the tile's row `first` on.
    #[inline(always)]
    pub fn source(&self, first: usize) -> Source<'_> {
        Source { chunk: self, first }
    }
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    chunk: &'a Chunk,
    first: usize,
}

impl Source<'_> {
    #[inline(always)]
    pub unsafe fn byte(self, row: usize, at: usize) -> *const u8 {
        self.chunk.rows.get_unchecked(self.first + row).add(self.chunk.offset + at)
    }

    /// The word at a byte of the chunk, in every lane.
    #[inline(always)]
    pub unsafe fn word<L: Lanes>(self, at: usize) -> L {
        L::words(|row| self.byte(row, at))
    }

    /// [`Lanes::pieces`], from a byte of the chunk for each lane.
    #[inline(always)]
    pub unsafe fn pieces<L: Lanes>(self, at: impl Fn(usize) -> usize) -> [L; 4] {
        L::pieces(|row, lane| self.byte(row, at(lane)))
    }

    /// [`Lanes::strided`], from a byte of the chunk.
    #[inline(always)]
    pub unsafe fn strided<L: Lanes, const STRIDE: usize>(self, at: usize) -> [L; 4] {
        L::strided::<STRIDE>(|row| self.byte(row, at))
    }

    /// The scale of one group, in every lane.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub unsafe fn scale<L: Lanes>(self, group: usize) -> L {
        L::words(|row| self.apart(row).scales[0].as_ptr().add(self.group() + group).cast())
    }

    #[inline(always)]
    pub unsafe fn scales<L: Lanes>(self, half: usize) -> L {
        L::rows(|row| self.apart(row).scales[half][self.group()..].as_ptr().cast())
    }

    #[inline(always)]
    pub unsafe fn lifts<L: Lanes>(self) -> L {
        L::rows(|row| self.apart(row).lifts[self.group()..].as_ptr().cast())
    }

    #[inline(always)]
    unsafe fn apart(&self, row: usize) -> &RowScales {
        &**self.chunk.scales.get_unchecked(self.first + row)
    }

    #[inline(always)]
    fn group(self) -> usize {
        self.chunk.index * LANES % GROUPS
    }
}

/// The input rows on their way past a tile.
pub struct Passing {
    inputs: Address,
    tokens: usize,
    sums: *mut Sums,
    /// The next weights to ask memory for.
    ahead: Address,
    row_step: usize,
}

impl Passing {
    /// Prefetches as much as one vector's `bytes` of each row. The hardware finds no stream in a
    /// tile's short rows, so this runs through the matrix in order.
    #[inline(always)]
    pub unsafe fn prefetch<L: Lanes>(&mut self, bytes: usize) {
        for _ in 0..self.row_step {
            for line in 0..(L::ROWS * bytes).div_ceil(LINE) {
                L::simd().prefetch(self.ahead.offset(line * LINE).pointer());
            }
            self.ahead = self.ahead.offset(L::ROWS * bytes);
        }
    }

    /// Takes every input row's slab `index`, of `bytes`, past the tile's rows from `first` on. `add`
    /// gets the inputs of `N` rows or of one, and each one's partial sums for [`Lanes::HELD`] vectors.
    #[inline(always)]
    pub unsafe fn pass<L: Lanes, const N: usize>(
        &mut self,
        (index, bytes): (usize, usize),
        first: usize,
        add: impl Fn(*const u8, &mut [[L; 2]]),
    ) {
        let inputs = self.inputs.offset(index * self.tokens * bytes).pointer::<u8>().cast_const();
        let (from, step) =
            if index == 0 { (&raw const ZEROS, 0) } else { (self.sums.cast_const(), 1) };
        let mut token = 0;
        macro_rules! rows {
            ($count:expr) => {
                while self.tokens - token >= $count {
                    let place = |sums: *const Sums| sums.byte_add(first * ROW_BYTES).cast::<L>();
                    let mut sums = [[L::splat(0); 2]; N];
                    for (row, sums) in sums[..$count].iter_mut().enumerate() {
                        for (vector, sum) in sums[..L::HELD].iter_mut().enumerate() {
                            *sum = place(from.add((token + row) * step)).add(vector).read();
                        }
                    }
                    add(inputs.add(token * bytes), &mut sums[..$count]);
                    for (row, sums) in sums[..$count].iter().enumerate() {
                        for (vector, &sum) in sums[..L::HELD].iter().enumerate() {
                            place(self.sums.add(token + row)).cast_mut().add(vector).write(sum);
                        }
                    }
                    token += $count;
                }
            };
        }
        rows!(N);
        if N > 1 {
            rows!(1);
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

/// The bytes that a chunk of one row takes.
#[inline(always)]
pub const fn chunk_bytes(format: WeightFormat) -> usize {
    CHUNK / format.block_values() * format.block_bytes()
}

/// The first row of each part of a tile whose slab fills the registers.
#[inline(always)]
pub fn parts<L: Lanes>() -> impl Iterator<Item = usize> {
    (0..TILE / (L::ROWS * L::HELD)).map(|part| part * L::ROWS * L::HELD)
}

/// Calls `add` for each chunk of each tile, and folds the sums into `products`.
#[inline(always)]
pub unsafe fn walk<L: Lanes>(
    strip: &Strip<'_>,
    products: &mut [[f32; STRIP]],
    mut add: impl FnMut(&Chunk, &mut Passing),
) {
    let (kind, entry, format) = (strip.kind, strip.entry, strip.kind.format);
    let bytes_of = |cols: usize| cols / format.block_values() * format.block_bytes();
    let (chunk_bytes, chunks) = (chunk_bytes(format), strip.cols.div_ceil(CHUNK));
    let last_bytes = bytes_of(strip.cols % CHUNK);
    let mut sums = [MaybeUninit::<Sums>::uninit(); PANEL_ROWS];
    let mut scales = MaybeUninit::<[RowScales; TILE]>::uninit();
    let mut scales = kind.scale_type.map(|_| scales.write([RowScales::NEW; TILE]));
    let mut padded = MaybeUninit::<[[u8; CHUNK_BYTES]; TILE]>::uninit();
    let mut padded = (last_bytes > 0).then(|| padded.write([[0; _]; _]));

    let (sums, row_step) = (sums.as_mut_ptr().cast(), kind.row_step);
    let (inputs, tokens, outputs) = (strip.inputs, strip.tokens, &strip.outputs);
    let mut passing = Passing { inputs, tokens, sums, ahead: Address(0), row_step };
    let start = entry.codes.row(kind.stored_row(outputs.start));
    for line in 0..(AHEAD * row_step * bytes_of(strip.cols)).div_ceil(LINE) {
        L::simd().prefetch(start.offset(line * LINE).pointer());
    }
    for column in (0..outputs.len()).step_by(TILE) {
        let first = outputs.start + column;
        // Rows past the last repeat it.
        let rows: [_; TILE] = from_fn(|row| kind.stored_row((first + row).min(outputs.end - 1)));
        let starts = rows.map(|row| entry.codes.row(row).pointer::<u8>().cast_const());
        let mut chunk = Chunk { rows: starts, offset: 0, scales: [std::ptr::null(); _], index: 0 };
        passing.ahead = entry.codes.row(kind.stored_row(first + AHEAD));
        for index in 0..chunks {
            (chunk.index, chunk.offset) = (index, index * chunk_bytes);
            if let Some(scales) = scales.as_mut().filter(|_| (index * LANES).is_multiple_of(GROUPS))
            {
                let cols = index * CHUNK..strip.cols.min(index * CHUNK + GROUPS * SCALE_GROUP);
                chunk.scales = scales::read_tile(L::simd(), strip, &rows, cols, scales);
            }
            if let Some(padded) = padded.as_mut().filter(|_| index + 1 == chunks) {
                for (padded, start) in padded.iter_mut().zip(starts) {
                    start.add(chunk.offset).copy_to_nonoverlapping(padded.as_mut_ptr(), last_bytes);
                }
                (chunk.rows, chunk.offset) = (padded.each_ref().map(|row| row.as_ptr()), 0);
            }
            add(&chunk, &mut passing);
        }
        for (token, products) in
            products[column / STRIP * tokens..][..tokens].iter_mut().enumerate()
        {
            let totals = L::fold_rows(&(*passing.sums.add(token)).0);
            products[column % STRIP..][..TILE].copy_from_slice(&totals);
        }
    }
}
