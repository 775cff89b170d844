//! Recorded load, as NumPy tables and as files.

use std::path::PathBuf;

use moeity::balance::Statistics;
use moeity_formats::OutputFile;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::call::Object;
use crate::device::arrays;
use crate::error::Result;
use crate::spec::pass_kind;

/// A NumPy copy of a table with rows of `cols`.
pub fn table<'py, T: bytemuck::Pod>(
    py: Python<'py>,
    values: &[T],
    dtype: &str,
    cols: usize,
) -> PyResult<Object<'py>> {
    arrays(py)?.call_method1("table", (PyBytes::new(py, bytemuck::cast_slice(values)), dtype, cols))
}

/// Expert load on the host: one rank's, or several merged. `data` is the bytes of a file.
#[pyclass(frozen, eq, module = "moeity")]
#[derive(PartialEq)]
pub struct Recording(pub moeity::Recording);

#[pymethods]
impl Recording {
    #[new]
    fn new(data: Vec<u8>) -> Result<Self> {
        Ok(Self(moeity_formats::recording_from_bytes(data)?))
    }

    fn __getnewargs__(&self) -> Result<(Vec<u8>,)> {
        Ok((moeity_formats::recording_to_bytes(&self.0)?,))
    }

    /// Reads a file that `save` or `moeity run --record` wrote.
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

    /// Passes that are in the totals but not in `passes`.
    #[getter]
    fn overwritten_passes(&self) -> u64 {
        self.0.overwritten_passes
    }

    /// Tokens that found the token buffer full, once for each layer.
    #[getter]
    fn dropped_tokens(&self) -> u64 {
        self.0.dropped_tokens
    }
}
