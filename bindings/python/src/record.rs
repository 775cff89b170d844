//! The recorder, its recordings, and a placement's tables.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, TryLockError};

use moeity::balance::Statistics;
use moeity::{PassKind, RecorderSpec};
use moeity_formats::OutputFile;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::call::{Object, With};
use crate::device::{Device, arrays};
use crate::error::{Result, invalid};
use crate::exchange::Exchange;
use crate::plan::Placement;
use crate::spec::Spec;

/// A NumPy copy of a table with rows of `cols`.
pub fn table<'py, T: bytemuck::Pod>(
    py: Python<'py>,
    values: &[T],
    dtype: &str,
    cols: usize,
) -> PyResult<Object<'py>> {
    arrays(py)?.call_method1("table", (PyBytes::new(py, bytemuck::cast_slice(values)), dtype, cols))
}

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

/// Expert load on the host: one rank's, or several merged.
#[pyclass(frozen, eq, module = "moeity")]
#[derive(PartialEq)]
pub struct Recording(moeity::Recording);

#[pymethods]
impl Recording {
    /// From the bytes of a file.
    #[new]
    fn new(data: Vec<u8>) -> Result<Self> {
        Ok(Self(moeity_formats::recording_from_bytes(data)?))
    }

    fn __getnewargs__(&self) -> Result<(Vec<u8>,)> {
        Ok((moeity_formats::recording_to_bytes(&self.0)?,))
    }

    #[staticmethod]
    fn load(path: PathBuf) -> Result<Self> {
        Ok(Self(moeity_formats::read_recording(path)?))
    }

    /// Writes the file that `moeity load`, `plan` and `report` read.
    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| OutputFile::new(path)?.write_recording(&self.0))?)
    }

    /// This and another rank's recording of the same passes together.
    fn merge(&self, other: &Self) -> Result<Self> {
        let mut both = self.0.clone();
        Ok(both.merge(&other.0).map(|()| Self(both))?)
    }

    /// The ranks' mean load over the largest, in the last `passes` passes; None if they have no load.
    fn balancedness(&self, passes: usize) -> Result<Option<f64>> {
        Ok(Statistics::of(&self.0)?.balancedness(passes))
    }

    /// Rows by expert, [layers, experts].
    #[getter]
    fn logical<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        table(py, &self.0.totals.logical, "int64", self.0.experts)
    }

    /// Rows by slot, [layers, slots].
    #[getter]
    fn physical<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        table(py, &self.0.totals.physical, "int64", self.0.slots)
    }

    /// Rows by the rank that computed them, [layers, ranks].
    #[getter]
    fn by_rank<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        table(py, &self.0.totals.by_rank, "int64", self.0.ranks)
    }

    /// Rows from each rank to each rank.
    #[getter]
    fn traffic<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        table(py, &self.0.traffic, "int64", self.0.ranks)
    }

    /// The latest passes: number, kind, and logical, physical and by_rank as above.
    #[getter]
    fn passes<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let describe = |pass: &moeity::Pass| {
            let (fields, counts) = (PyDict::new(py), &pass.counts);
            fields.set_item("number", pass.number)?;
            fields.set_item(
                "kind",
                [Some("prefill"), Some("decode")]
                    .into_iter()
                    .find(|&name| pass_kind(name).is_ok_and(|kind| kind == pass.kind)),
            )?;
            for (name, values) in [
                ("logical", &counts.logical),
                ("physical", &counts.physical),
                ("by_rank", &counts.by_rank),
            ] {
                fields
                    .set_item(name, table(py, values, "uint32", values.len() / self.0.layers)?)?;
            }
            Ok(fields)
        };
        self.0.passes.iter().map(describe).collect()
    }

    /// The earliest tokens' routes: rank, pass, layer, and the logical and physical ids.
    #[getter]
    fn tokens<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let describe = |routes: &moeity::TokenRoutes| {
            let fields = PyDict::new(py);
            for (name, number) in [
                ("rank", routes.rank as u64),
                ("pass", routes.pass),
                ("layer", routes.layer as u64),
            ] {
                fields.set_item(name, number)?;
            }
            for (name, ids) in [("logical", &routes.logical), ("physical", &routes.physical)] {
                fields.set_item(name, table(py, ids, "int16", self.0.ids_per_token)?)?;
            }
            Ok(fields)
        };
        self.0.tokens.iter().map(describe).collect()
    }

    #[getter]
    fn overwritten_passes(&self) -> u64 {
        self.0.overwritten_passes
    }

    #[getter]
    fn dropped_tokens(&self) -> u64 {
        self.0.dropped_tokens
    }
}

/// One rank's copy of a placement on its device, by which calls share an expert's rows among its slots.
#[pyclass(module = "moeity")]
pub struct Replicas(pub moeity::Replicas);

#[pymethods]
impl Replicas {
    #[new]
    #[pyo3(signature = (placement, rank, device = None))]
    fn new(
        py: Python<'_>,
        placement: &Placement,
        rank: usize,
        device: Option<Object<'_>>,
    ) -> Result<Self> {
        Ok(Self(moeity::Replicas::new(
            &Device::named(device.as_ref())?.stream(py)?,
            &placement.0,
            rank,
        )?))
    }

    /// Changes the tables in place. Every rank does so between the same two steps.
    fn update(&mut self, py: Python<'_>, placement: &Placement) -> Result<()> {
        Ok(py.detach(|| self.0.update(&placement.0))?)
    }

    #[getter]
    fn placement(&self) -> Placement {
        Placement(self.0.placement().clone())
    }
}
