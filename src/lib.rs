#![doc = include_str!("../README.md")]
#![warn(missing_debug_implementations)]

#[cfg(doctest)]
#[doc = concat!(include_str!("../docs/embedding.md"), include_str!("../docs/experts.md"), include_str!("../docs/routing.md"), include_str!("../docs/exchange.md"), include_str!("../docs/rebalancing.md"))]
struct Manual;

pub mod backend;
pub mod collective;
mod gpu;
mod layer;
mod rebalance;

pub use layer::{Forward, Layer, Stage};
#[doc(inline)]
pub use moeity_balance as balance;
pub use moeity_core::{
    ADDRESS_BYTES, Activation, Backend, Buffer, Combine, CombineInto, Communicator, Counts, DType,
    DeviceInfo, Dispatch, Element, Endpoint, Error, Event, Exchange, ExchangeSize, ExchangeSpec,
    ExpertBatch, Experts, Faults, GatedMlp, Gather, Graph, Groups, Layout, MlpSpec, MlpWeights,
    Moe, Pass, PassKind, Permute, Phase, Placement, Precision, Projection, Record, Recorder,
    RecorderSpec, Recording, Renormalize, Replicas, Result, Round, RouteInput, Router, Routes,
    RowIndex, ScaleLayout, Score, Shape, Shared, Sort, Spec, Status, Step, Stream, TokenBatch,
    TokenRoutes, Topology, Transport, View, ViewMut, Weight, WeightFormat, bf16, f16, limits,
};
#[doc(inline)]
pub use moeity_profile as profile;
pub use rebalance::{Rebalanced, SlotWeights, rebalance};
