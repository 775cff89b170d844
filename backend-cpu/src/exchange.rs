//! How the all-to-all moves rows here. Its protocol is the core's.

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::DType;
use moeity_core::host::{HostRows, Mover};
use moeity_core::ops::Address;

use crate::rows::{self, STREAMING_BYTES, Term};
use crate::simd::Simd;
use crate::{MAX_SLOTS, Tuned, filled};

struct Vectors<S> {
    simd: S,
    streams: bool,
}

impl<S: Simd> HostRows for Tuned<S> {
    fn share(&self, count: usize, bytes: usize, work: &(dyn Fn(Range<usize>, &dyn Mover) + Sync)) {
        self.pool.share(count, bytes, &|range| {
            work(range, &Vectors { simd: self.simd, streams: count * bytes > STREAMING_BYTES });
            self.simd.end_streaming();
        });
    }
}

impl<S: Simd> Mover for Vectors<S> {
    unsafe fn copy_row(&self, from: Address, to: &[Address], bytes: usize) {
        self.simd.run(
            #[inline(always)]
            || {
                for &to in to {
                    // SAFETY: the caller's promise, and `share` ends the streaming.
                    unsafe { rows::copy(self.simd, from, to, bytes, self.streams) };
                }
            },
        );
    }

    unsafe fn sum_rows(&self, rows: &[(f32, Address)], to: Address, dtype: DType, cols: usize) {
        let mut memory = [MaybeUninit::uninit(); MAX_SLOTS];
        let terms = filled(&mut memory, rows.len(), Term::ABSENT);
        terms
            .iter_mut()
            .zip(rows)
            .for_each(|(term, &(weight, row))| *term = Term { weight, row, dtype });
        // SAFETY: the caller's promise, and `share` ends the streaming.
        self.simd.run(
            #[inline(always)]
            || unsafe { rows::sum(self.simd, terms, (to, dtype), cols, self.streams) },
        );
    }
}
