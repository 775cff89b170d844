//! The bundled experts.

use moeity::MlpWeights;
use pyo3::prelude::*;

use crate::call::{Call, Object};
use crate::device::Device;
use crate::dlpack::Array;
use crate::error::{Result, invalid};

/// Experts of the form down · (silu(gate · x) ∘ (up · x)), over weights that are not copied.
///
/// `gate`, `up` and `down` have a matrix for each expert: a sequence of them, or an array of three
/// dimensions. A `sibling`, such as another layer's experts, shares its scratch with these.
#[pyclass(module = "moeity")]
pub struct GatedMlp {
    /// First, so that its work ends before the weights go.
    pub mlp: moeity::GatedMlp<'static>,
    pub device: Device,
    _weights: Vec<Array>,
}

#[pymethods]
impl GatedMlp {
    #[new]
    #[pyo3(signature = (gate, up, down, *, sibling = None))]
    fn new(
        gate: Object<'_>,
        up: Object<'_>,
        down: Object<'_>,
        sibling: Option<PyRef<'_, Self>>,
    ) -> Result<Self> {
        let mut lists = Vec::new();
        for (argument, all) in [("gate", gate), ("up", up), ("down", down)] {
            let arrays = all.try_iter()?.map(|matrix| Array::new(argument, &matrix?));
            lists.push((argument, arrays.collect::<Result<Vec<_>>>()?));
        }
        let device = lists[0].1.first().ok_or_else(|| invalid("gate", "has no expert"))?.device;
        for (argument, arrays) in &lists {
            if arrays.len() != lists[0].1.len() || arrays.iter().any(|it| it.dimensions.len() != 2)
            {
                return Err(invalid(argument, "must have one matrix for each expert"));
            } else if let Some(other) = arrays.iter().find(|it| it.device != device) {
                return Err(invalid(
                    argument,
                    format!("is on {}, but the first `gate` is on {device}", other.device),
                ));
            }
        }
        let expert = |index: usize| {
            // SAFETY: the arrays are on the stream's device, and are kept as long as the experts.
            let [gate, up, down] = [0, 1, 2].map(|list| unsafe { lists[list].1[index].view() });
            MlpWeights::new(gate, up, down)
        };
        let experts: Vec<_> = (0..lists[0].1.len()).map(expert).collect();
        let mlp = match sibling {
            Some(other) if other.device != device => {
                return Err(invalid("sibling", format!("is on {}, not {device}", other.device)));
            }
            Some(other) => other.mlp.sibling(&experts)?,
            None => moeity::GatedMlp::new(&Python::attach(|py| device.stream(py))?, &experts, 0)?,
        };
        Ok(Self { mlp, device, _weights: lists.into_iter().flat_map(|list| list.1).collect() })
    }

    /// Runs rows that a sort has grouped by expert. Without `counts` and `offsets` there is one expert.
    #[pyo3(signature = (rows, counts = None, offsets = None, *, out = None))]
    fn __call__<'py>(
        &mut self,
        rows: Object<'py>,
        counts: Option<Object<'py>>,
        offsets: Option<Object<'py>>,
        out: Option<Object<'py>>,
    ) -> Result<Object<'py>> {
        let call = Call::new("rows", &rows)?;
        call.admit("experts", self.device)?;
        let (rows, index) = (
            call.first(),
            (call.optional("counts", &counts)?, call.optional("offsets", &offsets)?),
        );
        let (out, view) = call.output("out", out, rows.dtype(), &call.dimensions(rows.cols()))?;
        call.run(|stream| {
            self.mlp.reserve(rows.rows())?;
            match index {
                (None, None) => self.mlp.run_dense(stream, rows, view),
                (Some(counts), Some(offsets)) => {
                    let index = moeity::RowIndex::new(moeity::Layout::sorted(), counts, offsets);
                    moeity::Experts::run(
                        &mut self.mlp,
                        stream,
                        moeity::ExpertBatch::new(rows, view, index),
                    )
                }
                _ => Err(moeity::Error::invalid("counts", "and `offsets` go together")),
            }
        })?;
        Ok(out)
    }
}
