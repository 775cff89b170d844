//! The all-to-all of a backend on the host, which brings only its way to move rows.

use std::ops::Range;

use super::handshake::Rank;
use super::{inbox, low_latency, send};
use crate::ops::{
    Address, AllToAll, CollectCall, CombineCall, Handshake, LowLatency, Permuting, PostCall,
    RankSetup, RanksCall, RawStream, Scales, SendCall, Tokens,
};
use crate::reference::Cells;
use crate::{DType, Result};

/// How a backend on the host shares out the moving of rows. The default is the reference's.
pub trait HostRows: Permuting + Sync {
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

/// The tokens as they travel. If they are quantised on the way, the step's first send does it.
unsafe fn staged(
    host: &impl HostRows,
    stream: RawStream,
    tokens: &Tokens,
    is_first: bool,
) -> Result<Tokens> {
    let Some(call) = &tokens.quantizer else { return Ok(*tokens) };
    let Scales::Quantize { output: scales, .. } = call.scales else { return Ok(*tokens) };
    if is_first && call.input.rows > 0 {
        // SAFETY: the caller vouches for the call.
        unsafe { host.permute(stream, call) }?;
    }
    Ok(Tokens { rows: call.output, scales: Some(scales), quantizer: None, ..*tokens })
}

unsafe fn meet(setup: &RankSetup, call: Option<&Handshake>) {
    // SAFETY: the caller vouches for the set-up.
    call.inspect(|call| unsafe { Rank::of(setup) }.handshake(call));
}

#[expect(unsafe_op_in_unsafe_fn, reason = "each method only passes on its caller's promise")]
impl<T: HostRows> AllToAll for T {
    fn ticks_per_second(&self) -> u64 {
        1_000_000_000
    }

    fn caches_peer_memory(&self) -> bool {
        true
    }

    unsafe fn find_ranks(&self, _: RawStream, setup: &RankSetup, call: &RanksCall) -> Result<()> {
        send::find_ranks(setup, call);
        Ok(())
    }

    unsafe fn handshake(&self, _: RawStream, setup: &RankSetup, call: &Handshake) -> Result<()> {
        meet(setup, Some(call));
        Ok(())
    }

    unsafe fn send(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &SendCall,
    ) -> Result<()> {
        let tokens = staged(self, stream, &call.tokens, call.round == 0)?;
        meet(setup, before);
        send::send(self, setup, call.round, &tokens);
        Rank::of(setup).signal_round(call.round);
        Ok(())
    }

    unsafe fn receive(
        &self,
        _: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        arrived: Option<usize>,
    ) -> Result<()> {
        meet(setup, before);
        inbox::receive(self, setup, arrived, None);
        Ok(())
    }

    unsafe fn send_back(
        &self,
        _: RawStream,
        setup: &RankSetup,
        round: usize,
        arrived: Option<usize>,
    ) -> Result<()> {
        inbox::send_back(self, setup, arrived);
        Rank::of(setup).signal_round(round);
        Ok(())
    }

    unsafe fn combine_returns(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CombineCall,
    ) -> Result<()> {
        meet(setup, before);
        if call.output.rows > 0 { self.combine(stream, call) } else { Ok(()) }
    }
}

#[expect(unsafe_op_in_unsafe_fn, reason = "each method only passes on its caller's promise")]
impl<T: HostRows> LowLatency for T {
    unsafe fn post(&self, stream: RawStream, setup: &RankSetup, call: &PostCall) -> Result<()> {
        let tokens = staged(self, stream, &call.tokens, true)?;
        low_latency::post(self, setup, &PostCall { tokens, ..*call });
        Ok(())
    }

    unsafe fn collect(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CollectCall,
    ) -> Result<()> {
        meet(setup, before);
        if call.round == 0 {
            low_latency::settle_own_tokens(setup, &call.tokens);
        }
        inbox::receive(self, setup, None, Some(&staged(self, stream, &call.tokens, false)?));
        Ok(())
    }

    unsafe fn answer(&self, _: RawStream, setup: &RankSetup, round: usize) -> Result<()> {
        inbox::send_back(self, setup, None);
        let mut rank = Rank::of(setup);
        if round + 1 == rank.state.rounds as usize {
            rank.signal_next();
        }
        Ok(())
    }
}
