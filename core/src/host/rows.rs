//! The all-to-all of a backend on the host, which brings only its way to move rows.

use std::ops::Range;

use super::{handshake, inbox, send};
use crate::ops::{Address, AllToAll, Handshake, RankSetup, RanksCall, RawStream, SendCall};
use crate::reference::Cells;
use crate::{DType, Result};

/// How a backend on the host shares out the moving of rows. The default is the reference's.
pub trait HostRows: Sync {
    /// Runs `work` on ranges that together are `0..count`, on any threads. An item moves about
    /// `bytes` bytes. On return the caller can publish all that `work` wrote by a release store.
    fn share(&self, count: usize, _bytes: usize, work: &(dyn Fn(Range<usize>, &dyn Mover) + Sync)) {
        work(0..count, &OneByOne);
    }
}

struct OneByOne;

impl Mover for OneByOne {}

/// Moves rows within [`HostRows::share`]. Nothing reads them again before that returns.
pub trait Mover {
    /// Copies a row to each of `to`.
    ///
    /// # Safety
    ///
    /// The rows are valid, and do not overlap.
    unsafe fn copy_row(&self, from: Address, to: &[Address], bytes: usize) {
        for to in to {
            // SAFETY: the caller's promise.
            unsafe { from.pointer::<u8>().copy_to_nonoverlapping(to.pointer(), bytes) };
        }
    }

    /// From +0, adds weight · row for each term by f32 fused multiply-add, and rounds once.
    ///
    /// # Safety
    ///
    /// As for [`Self::copy_row`]. Each row is `cols` elements of the float type `dtype`.
    unsafe fn sum_rows(&self, terms: &[(f32, Address)], to: Address, dtype: DType, cols: usize) {
        // SAFETY: the caller's promise.
        let row = |address| unsafe { Cells::dense(address, dtype, 1, cols) };
        for col in 0..cols {
            let add =
                |sum, &(weight, from): &(f32, _)| weight.mul_add(row(from).float(0, col), sum);
            row(to).set_float(0, col, terms.iter().fold(0.0, add));
        }
    }
}

impl<T: HostRows> AllToAll for T {
    fn ticks_per_second(&self) -> u64 {
        1_000_000_000
    }

    unsafe fn find_ranks(&self, _: RawStream, setup: &RankSetup, call: &RanksCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { send::find_ranks(setup, call) };
        Ok(())
    }

    unsafe fn handshake(&self, _: RawStream, setup: &RankSetup, call: &Handshake) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { handshake::Rank::of(setup) }.handshake(call);
        Ok(())
    }

    unsafe fn send(&self, _: RawStream, setup: &RankSetup, call: &SendCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { send::send(self, setup, call) };
        Ok(())
    }

    unsafe fn receive(
        &self,
        _: RawStream,
        setup: &RankSetup,
        arrived: Option<usize>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { inbox::receive(self, setup, arrived) };
        Ok(())
    }

    unsafe fn send_back(
        &self,
        _: RawStream,
        setup: &RankSetup,
        arrived: Option<usize>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { inbox::send_back(self, setup, arrived) };
        Ok(())
    }
}
