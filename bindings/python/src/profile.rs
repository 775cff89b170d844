//! The profiler.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};

use moeity::profile::{self, Options, Scope};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{Object, With};
use crate::device::Device;
use crate::error::Result;
use crate::exclusive::Exclusive;
use crate::spec::pass_kind;
use crate::wait::interruptible;

/// Times one stream's steps and spans on the device's clock. It is off until `start` or MOEITY_PROFILE.
#[pyclass(frozen, module = "moeity")]
pub struct Profiler {
    profiler: Exclusive<profile::Profiler>,
    device: Device,
    is_in_step: AtomicBool,
}

impl Profiler {
    pub fn lend(&self) -> PyResult<MutexGuard<'_, profile::Profiler>> {
        self.profiler.take()
    }

    fn on_stream<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&profile::Profiler, &moeity::Stream) -> moeity::Result<T>,
    ) -> Result<T> {
        let stream = self.device.stream(py)?;
        Ok(work(&*self.lend()?, &stream)?)
    }

    fn waiting<T: Send>(
        &self,
        py: Python<'_>,
        work: fn(&profile::Profiler, &moeity::Stream) -> moeity::Result<T>,
    ) -> Result<T> {
        let (stream, profiler) = (self.device.stream(py)?, &mut *self.lend()?);
        interruptible(py, move || work(profiler, &stream))
    }
}

/// Ends a step or a span when its `with` block does.
#[pyclass(frozen, module = "moeity")]
struct Open {
    profiler: Py<Profiler>,
    is_step: bool,
}

#[pymethods]
impl Open {
    fn __enter__(&self) {}

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Bound<'_, pyo3::types::PyTuple>) -> Result<()> {
        let end = if self.is_step { profile::Profiler::end_step } else { profile::Profiler::end };
        self.profiler.get().is_in_step.fetch_and(!self.is_step, Ordering::Relaxed);
        self.profiler.get().on_stream(py, end)
    }
}

#[pymethods]
impl Profiler {
    #[new]
    #[pyo3(signature = (*, rank = 0, ranks = 1, capacity = None, device = None))]
    fn new(
        py: Python<'_>,
        rank: usize,
        ranks: usize,
        capacity: Option<usize>,
        device: Option<Object<'_>>,
    ) -> Result<Self> {
        let (device, options) = (
            Device::named(device.as_ref())?,
            capacity.into_iter().fold(Options::new().rank(rank, ranks), Options::capacity),
        );
        let stream = device.stream(py)?;
        let profiler = interruptible(py, || profile::Profiler::new(&stream, options))?;
        Ok(Self {
            profiler: Exclusive::new("Profiler", profiler),
            device,
            is_in_step: false.into(),
        })
    }

    /// Opens a window, written as MOEITY_PROFILE is. By default every step is kept for `collect`.
    #[pyo3(signature = (window = ""))]
    fn start(&self, window: &str) -> Result<()> {
        Ok(self.lend()?.control().start(window.parse()?)?)
    }

    /// Ends the window, and waits until its output is written.
    fn finish(&self, py: Python<'_>) -> Result<()> {
        self.waiting(py, profile::Profiler::finish)
    }

    /// Begins a step, for a `with` block.
    #[pyo3(signature = (kind = None))]
    fn step(this: Py<Self>, py: Python<'_>, kind: Option<&str>) -> Result<Open> {
        let kind = pass_kind(kind)?;
        this.get().on_stream(py, |profiler, stream| profiler.begin_step(stream, kind))?;
        this.get().is_in_step.store(true, Ordering::Relaxed);
        Ok(Open { profiler: this, is_step: true })
    }

    /// Whether the `with` block of a step is under way.
    fn _is_in_step(&self) -> bool {
        self.is_in_step.load(Ordering::Relaxed)
    }

    /// Begins a span, for a `with` block.
    #[pyo3(signature = (tag, layer = None))]
    fn span(this: Py<Self>, py: Python<'_>, tag: &str, layer: Option<usize>) -> Result<Open> {
        this.get().on_stream(py, |profiler, stream| {
            profiler.begin(stream, Scope::new(tag).with(layer, Scope::layer))
        })?;
        Ok(Open { profiler: this, is_step: false })
    }

    /// Set it around a graph's capture, so that the graph has the spans.
    fn set_capturing(&self, is_capturing: bool) -> PyResult<()> {
        self.lend().map(|profiler| profiler.set_capturing(is_capturing))
    }

    /// Waits, and takes every step that has ended since the last call.
    fn collect(&self, py: Python<'_>) -> Result<Trace> {
        self.waiting(py, profile::Profiler::collect).map(Trace)
    }
}

/// One rank's steps.
#[pyclass(frozen, module = "moeity")]
pub struct Trace(profile::Trace);

#[pymethods]
impl Trace {
    /// One line for each step, with each tag's time.
    #[getter]
    fn lines(&self) -> Vec<String> {
        self.0.steps.iter().map(ToString::to_string).collect()
    }

    /// For each tag and layer: the count, and the mean, median, p99 and max in seconds.
    #[getter]
    fn statistics<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let describe = |it: profile::SpanStatistics| {
            let fields = PyDict::new(py);
            fields.set_item("tag", &*it.tag)?;
            fields.set_item("layer", it.layer)?;
            fields.set_item("count", it.count)?;
            for (name, time) in
                [("mean", it.mean), ("median", it.median), ("p99", it.p99), ("max", it.max)]
            {
                fields.set_item(name, time.as_secs_f64())?;
            }
            Ok(fields)
        };
        self.0.statistics().into_iter().map(describe).collect()
    }

    /// Spans that found no room.
    #[getter]
    fn lost(&self) -> u64 {
        self.0.lost
    }
}
