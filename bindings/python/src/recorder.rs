//! The recorder.

use std::sync::Arc;

use moeity::RecorderSpec;
use pyo3::prelude::*;

use crate::call::{Object, With};
use crate::device::Device;
use crate::error::Result;
use crate::exchange::Exchange;
use crate::record::{Record, SharedRecorder};
use crate::recording::Recording;
use crate::spec::{Spec, pass_kind};
use crate::wait::interruptible;

/// One rank's expert load, kept on its device by the kernels that count anyway. It starts stopped.
#[pyclass(frozen, module = "moeity")]
pub struct Recorder {
    pub shared: Arc<SharedRecorder>,
    pub device: Device,
}

impl Recorder {
    fn on(py: Python<'_>, device: Device, sizes: &RecorderSpec) -> Result<Self> {
        let stream = device.stream(py)?;
        let recorder = interruptible(py, || moeity::Recorder::new(&stream, sizes))?;
        Ok(Self { shared: Arc::new(SharedRecorder::new(recorder)), device })
    }
}

#[pymethods]
impl Recorder {
    #[new]
    #[pyo3(signature = (spec, layers, *, passes = 1000, tokens = 0, rank = 0, ranks = 1, expert_slots = None, device = None))]
    fn new(
        py: Python<'_>,
        spec: &Spec,
        layers: usize,
        passes: usize,
        tokens: usize,
        rank: usize,
        ranks: usize,
        expert_slots: Option<usize>,
        device: Option<Object<'_>>,
    ) -> Result<Self> {
        let sizes = RecorderSpec::new(&spec.0, layers)
            .rank(rank, ranks)
            .with(expert_slots, RecorderSpec::expert_slots);
        Self::on(py, Device::named(device.as_ref())?, &sizes.passes(passes).tokens(tokens))
    }

    /// A recorder with the model, the rank, the slots and the device of `exchange`.
    #[staticmethod]
    #[pyo3(signature = (exchange, layers, *, passes = 1000, tokens = 0))]
    fn for_exchange(
        py: Python<'_>,
        exchange: &Exchange,
        layers: usize,
        passes: usize,
        tokens: usize,
    ) -> Result<Self> {
        let sizes = RecorderSpec::for_exchange(exchange.state()?.holder.exchange(), layers)
            .passes(passes)
            .tokens(tokens);
        Self::on(py, exchange.device, &sizes)
    }

    /// Counts a call under `layer`, as its argument `record`.
    #[pyo3(signature = (layer, kind = None, *, same_pass = false))]
    fn layer(&self, layer: usize, kind: Option<&str>, same_pass: bool) -> Result<Record> {
        Ok(Record { recorder: self.shared.clone(), layer, kind: pass_kind(kind)?, same_pass })
    }

    /// Turns it on. It adds to what it has.
    fn start(&self, py: Python<'_>) -> Result<()> {
        self.shared.change(py, moeity::Recorder::start)
    }

    /// Turns it off. It keeps what it has.
    fn stop(&self, py: Python<'_>) -> Result<()> {
        self.shared.change(py, moeity::Recorder::stop)
    }

    /// Forgets everything.
    fn reset(&self, py: Python<'_>) -> Result<()> {
        self.shared.change(py, moeity::Recorder::reset)
    }

    /// Waits for the current stream, and copies all that it has; or with `passes` only the totals and that many passes.
    #[pyo3(signature = (passes = None))]
    fn snapshot(&self, py: Python<'_>, passes: Option<usize>) -> Result<Recording> {
        let current = self.device.stream(py)?;
        let copy = |recorder: &mut moeity::Recorder| {
            current.synchronize()?;
            match passes {
                Some(passes) => recorder.snapshot_latest(passes),
                None => recorder.snapshot(),
            }
        };
        self.shared.change(py, copy).map(Recording)
    }
}
