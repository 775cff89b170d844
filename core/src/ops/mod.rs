//! What a backend implements. Internal to the workspace: it may change in any release.
//!
//! # Safety
//!
//! Every unsafe method here has one contract. The stream is live and of this backend. Each matrix
//! and address in the call is this backend's memory, aligned to its element type, as large as the
//! call's documentation says, and valid until the work has run. Outputs overlap nothing, unless the
//! call says so. The sizes are within [`limits`](crate::limits).
//!
//! The *contents* are never trusted: a backend checks every index that it loads, and stays free
//! of data races on the host whatever they hold. After [`Operations::prepare`] it does not
//! allocate, compile or wait for the device.
#![expect(clippy::missing_safety_doc, reason = "the module states the one contract")]

mod calls;
mod collective;
mod exchange;
mod experts;
mod memory;
pub mod record;
mod runtime;
pub mod timeline;

pub use calls::*;
pub use collective::{Collective, Span, Transfer, Wait};
pub use exchange::*;
pub use experts::*;
pub use memory::{ALIGNMENT, Address, Matrix};
pub use runtime::{MemoryKind, RawEvent, RawGraph, RawStream, Runtime};

use crate::Result;

/// Everything that a backend offers.
pub trait Operations:
    Routing + Sorting + Permuting + Multiplying + AllToAll + LowLatency + Send + Sync + 'static
{
    /// Memory and streams.
    fn runtime(&self) -> &dyn Runtime;

    /// Loads whatever the stages can launch.
    fn prepare(&self, _set: KernelSet<'_>) -> Result<()> {
        Ok(())
    }

    /// Kernels launched so far, if the backend has any.
    fn launches(&self) -> Option<u64> {
        None
    }

    /// Writes the clock into a ring, in ticks of [`AllToAll::ticks_per_second`]. A backend whose
    /// memory is not the host's must override it.
    unsafe fn mark(&self, _stream: RawStream, call: &timeline::MarkCall) -> Result<()> {
        // SAFETY: the caller's promise, for a backend that works on the host.
        unsafe { timeline::mark_on_host(call) };
        Ok(())
    }
}

/// What a plan will run.
#[derive(Clone, Copy, Debug)]
pub enum KernelSet<'a> {
    /// Sort, permute and combine, and routing among this many logits if there is a router.
    Tokens {
        /// Logits of one token.
        logits: Option<usize>,
        /// The [`Assignments::experts`] of its sorts.
        experts: usize,
    },
    /// [`Multiplying::project`].
    Projection,
    /// The same with [`ProjectCall::may_use_matrix_cores`].
    TiledProjection,
    /// [`Multiplying::gated_mlp`]. A backend refuses a shape that it cannot run.
    GatedMlp(&'a MlpShape),
    /// [`LowLatency`], and what it needs of the all-to-all.
    LowLatency,
    /// The all-to-all.
    Exchange,
    /// [`Operations::mark`].
    Timeline,
}

/// From logits to ids and weights.
pub trait Routing: Sorting {
    /// Routes at least one token.
    unsafe fn route(&self, stream: RawStream, call: &RouteCall) -> Result<()>;

    /// Routes at least one token, and sorts the ids and weights that it wrote.
    unsafe fn route_and_sort(
        &self,
        stream: RawStream,
        route: &RouteCall,
        sort: &SortCall,
    ) -> Result<()> {
        // SAFETY: the caller's promise covers both calls.
        unsafe { self.route(stream, route).and_then(|()| self.sort(stream, sort)) }
    }
}

/// Counting, and a stable sort by expert.
pub trait Sorting {
    /// Scratch for `assignments` ids over `experts` buckets. It never falls as either grows.
    fn sort_scratch_bytes(&self, _assignments: usize, _experts: usize) -> usize {
        0
    }

    /// Sorts any number of assignments, none included.
    unsafe fn sort(&self, stream: RawStream, call: &SortCall) -> Result<()>;
}

/// Moving rows into a layout and back.
pub trait Permuting {
    /// Copies at least one token to its rows.
    unsafe fn permute(&self, stream: RawStream, call: &PermuteCall) -> Result<()>;

    /// Sums the rows of at least one token.
    unsafe fn combine(&self, stream: RawStream, call: &CombineCall) -> Result<()>;
}

/// The bundled matrix products, accumulated in f32.
///
/// The order of a sum is the backend's own, but depends only on the length of the row and on the
/// types: never on the other rows, the threads, an address or a stride.
pub trait Multiplying {
    /// Projects at least one row.
    unsafe fn project(&self, stream: RawStream, call: &ProjectCall) -> Result<()>;

    /// Scratch for a batch of `rows` rows. It never falls as `rows` grows.
    fn mlp_scratch_bytes(&self, shape: &MlpShape, rows: usize) -> usize;

    /// Whether a call of this shape may have a [`GatherCall`].
    fn mlp_can_gather(&self, _shape: &MlpShape) -> bool {
        true
    }

    /// Runs at least one expert over a batch of at least one row.
    unsafe fn gated_mlp(&self, stream: RawStream, call: &MlpCall) -> Result<()>;
}
