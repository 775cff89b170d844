//! What a backend can give a profiler.

use std::fmt;

use moeity_core::Backend;

use crate::annotate::Annotator;

/// Something that a trace can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// NVTX or ROCTx ranges, for a vendor's profiler. It needs one of those libraries.
    Annotations = 0,
    /// Times from the device's clock. Without it, spans launch nothing and time only the queueing.
    DeviceTiming = 1,
    /// Shapes, rows, experts used and bytes.
    Shapes = 2,
    /// Spans inside replayed graphs.
    GraphTiming = 3,
}

impl Capability {
    pub(crate) const ALL: [Self; 4] =
        [Self::Annotations, Self::DeviceTiming, Self::Shapes, Self::GraphTiming];

    /// All that `backend` can do in this process.
    pub fn of(backend: &Backend) -> Vec<Self> {
        let has = |capability: &Self| match capability {
            Self::Annotations => Annotator::get().is_some(),
            Self::DeviceTiming | Self::Shapes => true,
            Self::GraphTiming => !backend.info().is_host,
        };
        Self::ALL.into_iter().filter(has).collect()
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Annotations => "annotations",
            Self::DeviceTiming => "device timing",
            Self::Shapes => "shapes",
            Self::GraphTiming => "timing in graphs",
        })
    }
}
