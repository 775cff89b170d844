//! The recorder, and its loans to calls.

use std::cell::Cell;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, TryLockError};

use moeity::{PassKind, RecorderSpec};
use pyo3::prelude::*;

use crate::call::{Object, With};
use crate::device::Device;
use crate::error::{Result, invalid};
use crate::exchange::Exchange;
use crate::recording::Recording;
use crate::spec::Spec;

pub fn pass_kind(kind: Option<&str>) -> Result<PassKind> {
    match kind {
        None => Ok(PassKind::Untagged),
        Some("prefill") => Ok(PassKind::Prefill),
        Some("decode") => Ok(PassKind::Decode),
        Some(other) => Err(invalid("kind", format!("is {other:?}, not prefill or decode"))),
    }
}

/// One rank's expert load, kept on its device by the kernels that count anyway. It starts stopped.
#[pyclass(frozen, module = "moeity")]
pub struct Recorder {
    /// Calls share it, and a snapshot from another thread takes its turn between them.
    recorder: RwLock<moeity::Recorder>,
    device: Device,
}

thread_local! {
    /// This thread's recording calls. One that waited for the lock inside another would wait for ever.
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

impl Recorder {
    fn on(py: Python<'_>, device: Device, sizes: &RecorderSpec) -> Result<Self> {
        let stream = device.stream(py)?;
        Ok(Self {
            recorder: RwLock::new(py.detach(|| moeity::Recorder::new(&stream, sizes))?),
            device,
        })
    }

    fn change<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut moeity::Recorder) -> moeity::Result<T> + Send,
    ) -> Result<T> {
        if CALLS.get() > 0 {
            return Err(invalid(
                "recorder",
                "cannot be read or switched inside a call that records",
            ));
        }
        Ok(py.detach(|| work(&mut self.recorder.write().unwrap_or_else(PoisonError::into_inner)))?)
    }
}

/// Where a call's rows are counted.
#[pyclass(frozen, module = "moeity")]
pub struct Record {
    recorder: Py<Recorder>,
    layer: usize,
    kind: PassKind,
    same_pass: bool,
}

/// A [`Record`] for the length of a call.
pub struct Lent<'a>(&'a Record, RwLockReadGuard<'a, moeity::Recorder>);

impl Record {
    pub fn lend(&self, py: Python<'_>) -> Result<Lent<'_>> {
        let lock = &self.recorder.get().recorder;
        // A guard cannot cross `detach`, so that only waits for the lock to be free.
        loop {
            match lock.try_read() {
                Err(TryLockError::WouldBlock) if CALLS.get() > 0 => {
                    return Err(invalid(
                        "record",
                        "is of a recorder that another thread waits for",
                    ));
                }
                Err(TryLockError::WouldBlock) => py.detach(|| drop(lock.read())),
                Err(TryLockError::Poisoned(guard)) => {
                    return Ok(self.with_guard(guard.into_inner()));
                }
                Ok(guard) => return Ok(self.with_guard(guard)),
            }
        }
    }

    fn with_guard<'a>(&'a self, guard: RwLockReadGuard<'a, moeity::Recorder>) -> Lent<'a> {
        CALLS.set(CALLS.get() + 1);
        Lent(self, guard)
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        CALLS.set(CALLS.get() - 1);
    }
}

impl Lent<'_> {
    pub fn record(&self) -> moeity::Record<'_> {
        self.1
            .layer(self.0.layer)
            .kind(self.0.kind)
            .when(self.0.same_pass, moeity::Record::same_pass)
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
        let sizes = RecorderSpec::for_exchange(exchange.state()?.holder.exchange()?, layers)
            .passes(passes)
            .tokens(tokens);
        Self::on(py, exchange.device, &sizes)
    }

    /// Counts a call under `layer`, as its argument `record`.
    #[pyo3(signature = (layer, kind = None, *, same_pass = false))]
    fn layer(this: Py<Self>, layer: usize, kind: Option<&str>, same_pass: bool) -> Result<Record> {
        Ok(Record { recorder: this, layer, kind: pass_kind(kind)?, same_pass })
    }

    /// Turns it on. It adds to what it has.
    fn start(&self, py: Python<'_>) -> Result<()> {
        self.change(py, moeity::Recorder::start)
    }

    /// Turns it off. It keeps what it has.
    fn stop(&self, py: Python<'_>) -> Result<()> {
        self.change(py, moeity::Recorder::stop)
    }

    /// Forgets everything.
    fn reset(&self, py: Python<'_>) -> Result<()> {
        self.change(py, moeity::Recorder::reset)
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
        self.change(py, copy).map(Recording)
    }
}
