//! A batch's memory as arrays that Python can adopt.

use std::ops::Range;

use moeity::{ExpertBatch, TokenBatch, View};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::Call;
use crate::device::Device;
use crate::dlpack::{Exported, hull, span_of};
use crate::element::Element;
use crate::error::{Result, invalid};
use crate::payload::Payload;

/// The memory of a layer or an exchange that Python has been given.
#[derive(Default)]
pub struct Exposed {
    /// By the name of its array.
    spans: Vec<(&'static str, Range<u64>)>,
    payload: Payload,
}

impl Exposed {
    pub fn carrying(payload: Payload) -> Self {
        Self { spans: Vec::new(), payload }
    }

    /// All arrays of one name lie in one allocation.
    fn add(&mut self, name: &'static str, span: Range<u64>) {
        match self.spans.iter_mut().find(|known| known.0 == name) {
            _ if span.is_empty() => {}
            Some((_, known)) => *known = hull(known.clone(), span),
            None => self.spans.push((name, span)),
        }
    }

    pub fn refuse_in(&self, call: &Call<'_>) -> Result<()> {
        self.spans.iter().try_for_each(|(name, span)| {
            let Some(argument) = call.clash(span.clone(), true) else { return Ok(()) };
            let reason =
                format!("overlaps an earlier `batch.{name}`, which this call overwrites; copy it");
            Err(invalid(argument, reason))
        })
    }
}

/// Gives the fields of a `Batch`, by name.
pub struct Exporter<'a> {
    /// What keeps the batch's memory for as long as any of its arrays lives.
    pub owner: Py<PyAny>,
    pub device: Device,
    pub exposed: &'a mut Exposed,
}

pub type Fields = PyResult<Py<PyDict>>;
type Named<'a> = (&'static str, Option<View<'a>>);

impl Exporter<'_> {
    pub fn by_expert(&mut self, mut batch: ExpertBatch<'_>) -> Fields {
        let (index, fields) = (batch.index(), self.with_output(batch.output().as_view())?);
        let vectors = [
            ("counts", Some(index.counts)),
            ("offsets", Some(index.offsets)),
            ("indices", index.indices),
            ("row_experts", index.row_experts),
            ("block_experts", index.block_experts),
            ("row_weights", index.row_weights),
            ("total", index.total),
        ];
        self.add(fields, &[("input", Some(batch.input())), ("scales", batch.scales())], &vectors)
    }

    pub fn by_token(&mut self, mut batch: TokenBatch<'_>) -> Fields {
        let fields = self.with_output(batch.output().as_view())?;
        let matrices = [
            ("input", Some(batch.input())),
            ("scales", batch.scales()),
            ("ids", Some(batch.ids())),
            ("weights", Some(batch.weights())),
        ];
        self.add(fields, &matrices, &[("count", Some(batch.count()))])
    }

    /// Apart from the rest, since the output's view borrows the whole batch.
    fn with_output(&mut self, output: View<'_>) -> Fields {
        Python::attach(|py| self.add(PyDict::new(py).unbind(), &[("output", Some(output))], &[]))
    }

    fn add(&mut self, fields: Py<PyDict>, matrices: &[Named<'_>], vectors: &[Named<'_>]) -> Fields {
        Python::attach(|py| {
            for (views, is_vector) in [(matrices, false), (vectors, true)] {
                for &(name, view) in views {
                    let array = view.map(|view| self.export(py, name, view, is_vector));
                    fields.bind(py).set_item(name, array)?;
                }
            }
            Ok(fields)
        })
    }

    fn export(
        &mut self,
        py: Python<'_>,
        name: &'static str,
        view: View<'_>,
        is_vector: bool,
    ) -> Exported {
        self.exposed.add(name, span_of(view));
        let carried = match name {
            "input" => self.exposed.payload.rows,
            "scales" => self.exposed.payload.scales,
            _ => None,
        };
        let element = carried.unwrap_or(Element::of(view.dtype()));
        Exported::new(self.owner.clone_ref(py), self.device, view, element, is_vector)
    }
}
