//! The recorder, its recordings, and a placement's tables.

use std::path::PathBuf;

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
#[pyclass(module = "moeity")]
pub struct Recorder(moeity::Recorder);

/// Where a call's rows are counted.
#[pyclass(frozen, module = "moeity")]
pub struct Record {
    recorder: Py<Recorder>,
    layer: usize,
    kind: PassKind,
    same_pass: bool,
}

/// A [`Record`] for the length of a call.
pub struct Lent<'a, 'py>(&'a Record, PyRef<'py, Recorder>);

impl Record {
    pub fn lend<'py>(&self, py: Python<'py>) -> PyResult<Lent<'_, 'py>> {
        Ok(Lent(self, self.recorder.bind(py).try_borrow()?))
    }
}

impl Lent<'_, '_> {
    pub fn record(&self) -> moeity::Record<'_> {
        self.1
            .0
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
        Ok(Self(moeity::Recorder::new(
            &Device::named(device.as_ref())?.stream(py)?,
            &sizes.passes(passes).tokens(tokens),
        )?))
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
        Ok(Self(moeity::Recorder::new(&exchange.device.stream(py)?, &sizes)?))
    }

    /// Counts a call under `layer`, as its argument `record`.
    #[pyo3(signature = (layer, kind = None, *, same_pass = false))]
    fn layer(this: Py<Self>, layer: usize, kind: Option<&str>, same_pass: bool) -> Result<Record> {
        Ok(Record { recorder: this, layer, kind: pass_kind(kind)?, same_pass })
    }

    /// Turns it on. It adds to what it has.
    fn start(&mut self) -> Result<()> {
        Ok(self.0.start()?)
    }

    /// Turns it off. It keeps what it has.
    fn stop(&mut self) -> Result<()> {
        Ok(self.0.stop()?)
    }

    /// Forgets everything.
    fn reset(&mut self) -> Result<()> {
        Ok(self.0.reset()?)
    }

    /// Waits, and copies all that it has; or with `passes` only the totals and that many passes.
    #[pyo3(signature = (passes = None))]
    fn snapshot(&mut self, py: Python<'_>, passes: Option<usize>) -> Result<Recording> {
        Ok(Recording(py.detach(|| match passes {
            Some(passes) => self.0.snapshot_latest(passes),
            None => self.0.snapshot(),
        })?))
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
