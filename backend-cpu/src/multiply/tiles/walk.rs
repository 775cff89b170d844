//! What all tile kernels share: the way through a strip.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::array::from_fn;
use std::mem::MaybeUninit;

use moeity_core::WeightFormat;
use moeity_core::ops::SCALE_GROUP;

use super::TILE;
use super::passing::{Passing, Sums};
use super::scales::{self, GROUPS, RowScales};
use crate::lanes::{LANES, Lanes};
use crate::multiply::packing::CHUNK;
use crate::multiply::{PANEL_ROWS, STRIP, Strip};
use crate::simd::{LINE, Simd};

/// No format's chunk has more bytes.
const CHUNK_BYTES: usize = 2 * CHUNK;

/// Weight rows from those in use to those that are prefetched. With one tile, its last row comes late.
const AHEAD: usize = 2 * TILE;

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

/// The bytes that a chunk of one row takes.
#[inline(always)]
pub const fn chunk_bytes(format: WeightFormat) -> usize {
    CHUNK / format.block_values() * format.block_bytes()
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

    let (sums, row_step) = (sums.as_mut_ptr().cast::<Sums>(), kind.row_step);
    let (inputs, tokens, outputs) = (strip.inputs, strip.tokens, &strip.outputs);

    // A wide strip has few input rows. A tile's rows then lie far apart, so that each continues a
    // stream, of which the hardware keeps more lines on their way than a core's own prefetches can.
    let has_streams = outputs.len() > STRIP && kind.scale_type.is_none();
    let height = if has_streams { TILE / 2 } else { TILE };
    let tiles = outputs.len().div_ceil(height);
    let (gap, step) = if has_streams { (tiles, 1) } else { (1, TILE) };
    let mut passing = Passing { inputs, tokens, sums, height, ahead: None, row_step };
    if !has_streams {
        let start = entry.codes.row(kind.stored_row(outputs.start));
        for line in 0..(AHEAD * row_step * bytes_of(strip.cols)).div_ceil(LINE) {
            L::simd().prefetch(start.offset(line * LINE).pointer());
        }
    }
    for token in 0..tokens {
        sums.add(token).write(Sums([[0.0; _]; _]));
    }
    for column in (0..tiles).map(|tile| tile * step) {
        let first = outputs.start + column;
        // Rows past the last repeat it.
        let rows: [_; TILE] =
            from_fn(|row| kind.stored_row((first + row * gap).min(outputs.end - 1)));
        let starts = rows.map(|row| entry.codes.row(row).pointer::<u8>().cast_const());
        let mut chunk = Chunk { rows: starts, offset: 0, scales: [std::ptr::null(); _], index: 0 };
        passing.ahead = (!has_streams).then(|| entry.codes.row(kind.stored_row(first + AHEAD)));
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
        for token in 0..tokens {
            let totals = L::fold_rows(&(*sums.add(token)).0);
            sums.add(token).write(Sums([[0.0; _]; _]));
            let run = |column: usize| column / STRIP * tokens + token;
            if has_streams {
                for (row, &total) in totals[..TILE / 2].iter().enumerate() {
                    products[run(column + row * gap)][(column + row * gap) % STRIP] = total;
                }
            } else {
                products[run(column)][column % STRIP..][..TILE].copy_from_slice(&totals);
            }
        }
    }
}
