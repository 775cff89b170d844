//! A library that moves bytes between ranks: NCCL, RCCL or MPI.

use std::time::Duration;

use super::Address;
use crate::{Phase, Result, Stream};

/// Bytes of a backend's memory. There may be none.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The first.
    pub address: Address,
    /// How many.
    pub bytes: usize,
}

/// What goes to one peer, which may be this rank, and what comes from it.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The other rank.
    pub peer: usize,
    /// Its matching transfer receives as many bytes.
    pub send: Span,
    /// Its matching transfer sends as many bytes.
    pub receive: Span,
}

/// How long to wait, and what for.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    /// The longest.
    pub deadline: Duration,
    /// For the error.
    pub phase: Phase,
}

/// One rank of a group. After a failed transfer or wait it refuses every call.
pub trait Collective: Send + 'static {
    /// Makes all transfers at once, in stream order. Those with one peer match its own in order.
    /// A stream whose memory the library cannot reach is refused.
    unsafe fn all_to_all(
        &mut self,
        stream: &Stream,
        transfers: &[Transfer],
        wait: Wait,
    ) -> Result<()>;

    /// Waits for the stream, and for the transfers on it.
    fn wait(&mut self, stream: &Stream, wait: Wait) -> Result<()>;

    /// Waits for the ranks that are threads of this process, all of which call it. On a device,
    /// allocating and freeing can wait for their transfers, so this comes between the two.
    fn meet_neighbours(&mut self, _stream: &Stream, _wait: Wait) -> Result<()> {
        Ok(())
    }

    /// Whether a failed transfer may never end. Its memory must then be leaked, and its stream must
    /// not be waited for.
    fn may_be_stuck(&self) -> bool {
        false
    }
}
