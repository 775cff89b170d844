//! The native half of the Python package. `_native.pyi` has its types, and `docs/python.md` is the manual.

mod ahead;
mod batch;
mod call;
mod device;
mod dlpack;
mod element;
mod endpoint;
mod error;
mod exchange;
mod exchange_spec;
mod exclusive;
mod experts;
mod exposed;
mod halves;
mod handle;
mod layer;
mod loan;
mod payload;
mod plan;
mod profile;
mod rebalance;
mod record;
mod recorder;
mod recording;
mod sharing;
mod spec;
mod stacked;
mod stages;
mod step;
mod storage;
mod torch;
mod wait;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        device::set_num_threads,
        endpoint::Endpoint,
        error::{PeerLostError, TooManyRoundsError},
        exchange::{Exchange, nccl_id},
        exchange_spec::ExchangeSpec,
        experts::GatedMlp,
        handle::Handle,
        layer::Layer,
        plan::{Placement, Plan, Planner, Replicas, copies},
        profile::{Profiler, Trace},
        rebalance::{Rebalanced, rebalance},
        record::Record,
        recorder::Recorder,
        recording::Recording,
        spec::{Layout, Spec},
        stages::Moe,
    };

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
