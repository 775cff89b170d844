//! Converting, copying and summing rows.
//!
//! # Safety
//!
//! Each address holds as many elements of its type as the call says, and rows that are written
//! overlap nothing. The callers are within [`Simd::run`].
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::MaybeUninit;

use moeity_core::ops::Address;
use moeity_core::{DType, bf16, f16};

use crate::simd::{LINE, MAX_LANES, Simd};

/// A call that writes more than this would only push its own input out of the caches.
pub const STREAMING_BYTES: usize = 16 << 20;
/// Vectors that a sum keeps in registers.
const UNROLL: usize = 4;

#[inline(always)]
pub unsafe fn float(row: Address, dtype: DType, col: usize) -> f32 {
    match dtype {
        DType::BF16 => row.pointer::<bf16>().add(col).read().to_f32(),
        DType::F16 => row.pointer::<f16>().add(col).read().to_f32(),
        _ => row.pointer::<f32>().add(col).read(),
    }
}

#[inline(always)]
unsafe fn load<S: Simd>(simd: S, row: Address, dtype: DType, col: usize) -> S::Vector {
    match dtype {
        DType::BF16 => simd.load_bf16(row.pointer::<u16>().add(col)),
        DType::F16 => simd.load_f16(row.pointer::<u16>().add(col)),
        _ => simd.load_f32(row.pointer::<f32>().add(col)),
    }
}

#[inline(always)]
unsafe fn store<S: Simd>(simd: S, row: Address, dtype: DType, col: usize, x: S::Vector) {
    match dtype {
        DType::BF16 => simd.store_bf16(row.pointer::<u16>().add(col), x),
        DType::F16 => simd.store_f16(row.pointer::<u16>().add(col), x),
        _ => simd.store_f32(row.pointer::<f32>().add(col), x),
    }
}

/// Loads fewer than a vector's elements, and zeros after them.
#[inline(always)]
unsafe fn load_tail<S: Simd>(
    simd: S,
    row: Address,
    dtype: DType,
    col: usize,
    len: usize,
) -> S::Vector {
    let mut padded = [0_u32; MAX_LANES];
    row.offset(col * dtype.size())
        .pointer::<u8>()
        .copy_to_nonoverlapping(padded.as_mut_ptr().cast(), len * dtype.size());
    load(simd, Address::of(padded.as_ptr()), dtype, 0)
}

#[inline(always)]
unsafe fn store_tail<S: Simd>(
    simd: S,
    row: Address,
    dtype: DType,
    col: usize,
    len: usize,
    x: S::Vector,
) {
    let mut padded = [0_u32; MAX_LANES];
    store(simd, Address::of(padded.as_mut_ptr()), dtype, 0, x);
    row.offset(col * dtype.size())
        .pointer::<u8>()
        .copy_from_nonoverlapping(padded.as_ptr().cast(), len * dtype.size());
}

#[inline(always)]
unsafe fn convert<S: Simd>(simd: S, from: (Address, DType), to: (Address, DType), cols: usize) {
    let whole = cols - cols % S::LANES;
    for vector in 0..whole / S::LANES {
        store(simd, to.0, to.1, vector * S::LANES, load(simd, from.0, from.1, vector * S::LANES));
    }
    if whole < cols {
        store_tail(
            simd,
            to.0,
            to.1,
            whole,
            cols - whole,
            load_tail(simd, from.0, from.1, whole, cols - whole),
        );
    }
}

#[inline(always)]
pub unsafe fn widen<S: Simd>(simd: S, from: Address, dtype: DType, to: &mut [f32]) {
    let (cols, to) = (to.len(), (Address::of(to.as_mut_ptr()), DType::F32));
    // A loop for each type, which the compiler would not make within a large caller.
    match dtype {
        DType::BF16 => convert(simd, (from, DType::BF16), to, cols),
        DType::F16 => convert(simd, (from, DType::F16), to, cols),
        _ => convert(simd, (from, DType::F32), to, cols),
    }
}

#[inline(always)]
pub unsafe fn narrow<S: Simd>(simd: S, from: &[f32], to: Address, dtype: DType) {
    convert(simd, (Address::of(from.as_ptr()), DType::F32), (to, dtype), from.len());
}

/// After a copy that `streams`, the thread calls [`Simd::end_streaming`] before it publishes.
#[inline(always)]
pub unsafe fn copy<S: Simd>(simd: S, from: Address, to: Address, bytes: usize, streams: bool) {
    let (from, to) = (from.pointer::<u8>(), to.pointer::<u8>());
    if !streams || bytes < 8 * LINE {
        return from.copy_to_nonoverlapping(to, bytes);
    }
    let head = to.addr().wrapping_neg() % LINE;
    let lines = (bytes - head) / LINE;
    let tail = head + lines * LINE;
    from.copy_to_nonoverlapping(to, head);
    for line in 0..lines {
        simd.stream_line(from.add(head + line * LINE), to.add(head + line * LINE));
    }
    from.add(tail).copy_to_nonoverlapping(to.add(tail), bytes - tail);
}

/// One row of a weighted sum.
#[derive(Clone, Copy)]
pub struct Term {
    pub weight: f32,
    pub row: Address,
    pub dtype: DType,
}

impl Term {
    pub const ABSENT: Self = Self { weight: 0.0, row: Address(0), dtype: DType::F32 };
}

/// From +0, adds the terms in order by fused multiply-add, and rounds once. `streams` is as in
/// [`copy`].
#[inline(always)]
pub unsafe fn sum<S: Simd>(
    simd: S,
    terms: &[Term],
    (to, dtype): (Address, DType),
    cols: usize,
    streams: bool,
) {
    if dtype == DType::BF16 && terms.iter().all(|term| term.dtype == DType::BF16) {
        sum_of::<S, true>(simd, terms, (to, DType::BF16), cols, streams);
    } else {
        sum_of::<S, false>(simd, terms, (to, dtype), cols, streams);
    }
}

/// Where `ALL_BF16`, even and odd columns go to vectors of their own, which needs no shuffle.
#[inline(always)]
unsafe fn sum_of<S: Simd, const ALL_BF16: bool>(
    simd: S,
    terms: &[Term],
    (to, dtype): (Address, DType),
    cols: usize,
    streams: bool,
) {
    let step = UNROLL * S::LANES;
    let streams = streams && (to.0 as usize | (step * dtype.size())).is_multiple_of(LINE);
    for col in (0..cols / step).map(|block| block * step) {
        let mut sums = [simd.splat(0.0); UNROLL];
        for term in terms {
            let (weight, size) =
                (simd.splat(term.weight), if ALL_BF16 { 2 } else { term.dtype.size() });
            // The hardware's prefetcher starts afresh on each page of each row.
            let ahead = term.row.offset(col * size + 16 * LINE);
            for line in 0..(2 * step).div_ceil(LINE) {
                simd.prefetch(ahead.offset(line * LINE).pointer());
            }
            for (i, sum) in sums.iter_mut().enumerate() {
                let values = match ALL_BF16 {
                    true => simd.load_of_pairs(
                        term.row.pointer::<u16>().add(col + i / 2 * 2 * S::LANES),
                        i % 2 == 1,
                    ),
                    false => load(simd, term.row, term.dtype, col + i * S::LANES),
                };
                *sum = simd.fused(weight, values, *sum);
            }
        }
        let mut staged = MaybeUninit::<[f32; UNROLL * MAX_LANES]>::uninit();
        let (staged, to) = (Address::of(staged.as_mut_ptr()), to.offset(col * dtype.size()));
        if streams {
            store_sums::<S, ALL_BF16>(simd, sums, staged, dtype);
            for at in (0..step * dtype.size() / LINE).map(|line| line * LINE) {
                simd.stream_line(staged.offset(at).pointer(), to.offset(at).pointer());
            }
        } else {
            store_sums::<S, ALL_BF16>(simd, sums, to, dtype);
        }
    }
    for col in (cols - cols % step..cols).step_by(S::LANES) {
        let (len, mut sum) = (S::LANES.min(cols - col), simd.splat(0.0));
        for term in terms {
            sum = simd.fused(
                simd.splat(term.weight),
                load_tail(simd, term.row, term.dtype, col, len),
                sum,
            );
        }
        store_tail(simd, to, dtype, col, len, sum);
    }
}

#[inline(always)]
unsafe fn store_sums<S: Simd, const ALL_BF16: bool>(
    simd: S,
    sums: [S::Vector; UNROLL],
    to: Address,
    dtype: DType,
) {
    for i in (0..UNROLL).step_by(2) {
        if ALL_BF16 {
            simd.store_pairs(to.pointer::<u16>().add(i * S::LANES), [sums[i], sums[i + 1]]);
        } else {
            store(simd, to, dtype, i * S::LANES, sums[i]);
            store(simd, to, dtype, (i + 1) * S::LANES, sums[i + 1]);
        }
    }
}
