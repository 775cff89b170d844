//! The experts of a layer or an exchange: the bundled ones, or a Python function of each batch.

use moeity::{Error, ExpertBatch, Experts, Stream, TokenBatch, View};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{Call, Object};
use crate::device::{Device, arrays};
use crate::dlpack::Exported;
use crate::error::{Result, wrong_type};
use crate::experts::GatedMlp;

pub enum Chosen<'a> {
    Bundled(&'a mut moeity::GatedMlp<'static>),
    Function(Function),
}

pub struct Function {
    function: Py<PyAny>,
    like: Py<PyAny>,
    /// What keeps the batch's memory, should the function keep its arrays.
    owner: Py<PyAny>,
    device: Device,
    raised: Option<PyErr>,
}

/// Borrows the bundled experts, if that is what `experts` is, with room for `rows`.
pub fn bundled<'py>(
    call: &Call<'py>,
    argument: &'static str,
    experts: &Object<'py>,
    rows: usize,
) -> Result<Option<PyRefMut<'py, GatedMlp>>> {
    let Ok(experts) = experts.cast::<GatedMlp>() else { return Ok(None) };
    let mut experts = experts.try_borrow_mut().map_err(PyErr::from)?;
    call.admit(argument, experts.device)?;
    let mlp = &mut experts.mlp;
    call.run(|_| mlp.reserve(rows))?;
    Ok(Some(experts))
}

impl<'a> Chosen<'a> {
    pub fn new(
        call: &Call<'_>,
        experts: &Object<'_>,
        bundled: &'a mut Option<PyRefMut<'_, GatedMlp>>,
        owner: &Object<'_>,
    ) -> Result<Self> {
        let [function, like, owner] = [experts, &call.like, owner].map(|it| it.clone().unbind());
        match bundled {
            Some(bundled) => Ok(Self::Bundled(&mut bundled.mlp)),
            None if experts.is_callable() => Ok(Self::Function(Function {
                function,
                like,
                owner,
                device: call.device,
                raised: None,
            })),
            None => Err(wrong_type("experts", "must be a GatedMlp, or a function of a batch")),
        }
    }

    pub fn run_tokens(&mut self, mut batch: TokenBatch<'_>) -> moeity::Result<()> {
        let Self::Function(function) = self else {
            return Err(Error::invalid(
                "experts",
                "must be a function, since rows arrive by token",
            ));
        };
        let output = function.export(batch.output().as_view(), false);
        let matrices = [
            ("input", Some(batch.input())),
            ("scales", batch.scales()),
            ("ids", Some(batch.ids())),
            ("weights", Some(batch.weights())),
        ];
        function.call(output, &matrices, &[("count", Some(batch.count()))])
    }

    /// The function's own exception, if that is why the call failed.
    pub fn explain<T>(self, done: Result<T>) -> Result<T> {
        match self {
            Self::Function(Function { raised: Some(raised), .. }) => Err(raised.into()),
            _ => done,
        }
    }
}

impl Experts for Chosen<'_> {
    fn run(&mut self, stream: &Stream, mut batch: ExpertBatch<'_>) -> moeity::Result<()> {
        let function = match self {
            Self::Bundled(mlp) => return mlp.run(stream, batch),
            Self::Function(function) => function,
        };
        let (index, output) = (batch.index(), function.export(batch.output().as_view(), false));
        let vectors = [
            ("counts", Some(index.counts)),
            ("offsets", Some(index.offsets)),
            ("indices", index.indices),
            ("row_experts", index.row_experts),
            ("block_experts", index.block_experts),
            ("row_weights", index.row_weights),
            ("total", index.total),
        ];
        function.call(
            output,
            &[("input", Some(batch.input())), ("scales", batch.scales())],
            &vectors,
        )
    }
}

type Named<'a> = (&'static str, Option<View<'a>>);

impl Function {
    fn export(&self, view: View<'_>, is_vector: bool) -> Exported {
        Exported::new(Python::attach(|py| self.owner.clone_ref(py)), self.device, view, is_vector)
    }

    fn call(
        &mut self,
        output: Exported,
        matrices: &[Named<'_>],
        vectors: &[Named<'_>],
    ) -> moeity::Result<()> {
        let called = Python::attach(|py| {
            let fields = PyDict::new(py);
            fields.set_item("output", output)?;
            for (views, is_vector) in [(matrices, false), (vectors, true)] {
                for (name, view) in views {
                    fields.set_item(name, view.map(|view| self.export(view, is_vector)))?;
                }
            }
            arrays(py)?.call_method1("run_batch", (&self.function, &self.like, fields)).map(drop)
        });
        called.map_err(|raised| {
            self.raised = Some(raised);
            Error::Experts("the function raised an exception".into())
        })
    }
}
