//! The operations of a Mixture-of-Experts token path, and their specification.
//!
//! Engines depend on the crate `moeity`, which re-exports what they need from here.
//!
//! - Arguments are checked once, in [`Moe`] and its neighbours. Backends implement the unsafe
//!   traits in [`ops`] and trust the shapes, but never an index that lives in a caller's memory.
//! - Backends are trait objects, so that an engine picks one at run time and compiles its own
//!   code once.
//! - [`reference`](mod@reference) is the specification: every backend gives its bits.

mod backend;
mod buffer;
mod dtype;
mod error;
mod event;
mod exchange;
mod experts;
pub mod fork;
pub mod fp8;
pub mod host;
pub mod interrupt;
mod layout;
pub mod limits;
pub mod math;
pub mod ops;
mod placement;
mod record;
pub mod reference;
mod replicas;
mod router;
pub mod sizes;
mod spec;
mod stage;
mod status;
mod stream;
pub mod timeline;
mod view;

pub use backend::{Backend, DeviceInfo};
pub use buffer::{Buffer, Shape};
pub use dtype::{DType, Element};
pub use error::{Error, Phase, Result};
pub use event::Event;
pub use exchange::{
    ADDRESS_BYTES, CombineInto, Communicator, Dispatch, Endpoint, Exchange, ExchangeSize,
    ExchangeSpec, Round, Routes, Step, TokenBatch, Transport,
};
pub use experts::{
    Activation, ExpertBatch, Experts, GatedMlp, Gather, MlpSpec, MlpWeights, Precision, Projection,
    RowIndex, Weight, WeightFormat,
};
pub use half::{bf16, f16};
pub use layout::{Arrangement, Layout};
pub use placement::{Placement, Topology};
pub use record::{Counts, Pass, PassKind, Record, Recorder, RecorderSpec, Recording, TokenRoutes};
pub use replicas::Replicas;
pub use router::{Groups, Renormalize, Router, Score};
pub use spec::Spec;
pub use stage::{Combine, Moe, Permute, RouteInput, ScaleLayout, Shared, Sort};
pub use status::{Faults, Status};
pub use stream::{Graph, Stream};
pub use view::{View, ViewMut};

/// Locks, whatever became of an earlier holder: no panic leaves our state half changed.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
