//! The experts of a layer or an exchange: the bundled ones, or a Python function of each batch.

use std::ops::Range;
use std::sync::MutexGuard;

use moeity::{Error, ExpertBatch, Experts, Stream, TokenBatch, View};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call::{Call, Object};
use crate::device::{Device, arrays};
use crate::dlpack::{Exported, hull, span_of};
use crate::error::{Result, invalid, wrong_type};
use crate::experts::{Bundled, GatedMlp};
use crate::sharing::Reading;
use crate::storage::Storage;

pub enum Chosen<'a> {
    Bundled(&'a mut Bundled),
    Function(Function<'a>),
}

/// The memory of a layer or an exchange that functions have been given, by the name of its array.
#[derive(Default)]
pub struct Exposed(Vec<(&'static str, Range<u64>)>);

impl Exposed {
    /// All arrays of one name lie in one allocation.
    fn add(&mut self, name: &'static str, span: Range<u64>) {
        match self.0.iter_mut().find(|known| known.0 == name) {
            _ if span.is_empty() => {}
            Some((_, known)) => *known = hull(known.clone(), span),
            None => self.0.push((name, span)),
        }
    }

    fn refuse_in(&self, call: &Call<'_>) -> Result<()> {
        self.0.iter().try_for_each(|(name, span)| {
            let Some(argument) = call.clash(span.clone(), true) else { return Ok(()) };
            let reason =
                format!("overlaps an earlier `batch.{name}`, which this call overwrites; copy it");
            Err(invalid(argument, reason))
        })
    }
}

pub struct Function<'a> {
    function: Py<PyAny>,
    like: Py<PyAny>,
    /// What keeps the batch's memory, should the function keep its arrays.
    owner: Py<PyAny>,
    exposed: &'a mut Exposed,
    /// The call goes on using its arguments after the function has returned.
    arguments: Vec<(&'static str, Storage)>,
    device: Device,
    raised: Option<PyErr>,
}

/// Holds all borrowed weights in place, if `experts` are the bundled ones.
pub fn begin_reading(experts: &Object<'_>) -> Result<Option<Reading>> {
    experts.cast::<GatedMlp>().map_or(Ok(None), |it| it.get().begin_reading(it.py()))
}

/// Borrows the bundled experts, if that is what `experts` is, with room for `rows`.
pub fn bundled<'a>(
    call: &Call<'_>,
    argument: &'static str,
    experts: &'a Object<'_>,
    rows: usize,
) -> Result<Option<MutexGuard<'a, Bundled>>> {
    let experts = experts.cast::<GatedMlp>().ok();
    experts.map(|experts| experts.get().lend(call, argument, rows)).transpose()
}

impl<'a> Chosen<'a> {
    /// `call` holds all its arrays already, and `exposed` is of `owner`'s memory.
    pub fn new(
        call: &Call<'_>,
        experts: &Object<'_>,
        bundled: Option<&'a mut Bundled>,
        owner: &Object<'_>,
        exposed: &'a mut Exposed,
    ) -> Result<Self> {
        exposed.refuse_in(call)?;
        let [function, like, owner] = [experts, &call.like, owner].map(|it| it.clone().unbind());
        match bundled {
            Some(bundled) => Ok(Self::Bundled(bundled)),
            None if experts.is_callable() => Ok(Self::Function(Function {
                function,
                like,
                owner,
                exposed,
                arguments: call.anchor()?,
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
        let output = function.export("output", batch.output().as_view(), false);
        let matrices = [
            ("input", Some(batch.input())),
            ("scales", batch.scales()),
            ("ids", Some(batch.ids())),
            ("weights", Some(batch.weights())),
        ];
        function.call(output, &matrices, &[("count", Some(batch.count()))])
    }

    /// How the call went: by the function's own exception, if that is why it failed.
    pub fn conclude(self, call: &Call<'_>, done: Result<()>) -> Result<()> {
        match self {
            Self::Function(function) => function.raised.map_or(done, |raised| Err(raised.into())),
            Self::Bundled(experts) => done.and_then(|()| experts.confirm(call)),
        }
    }
}

impl Experts for Chosen<'_> {
    fn can_gather(&self) -> bool {
        matches!(self, Self::Bundled(experts) if experts.mlp.can_gather())
    }

    fn run(&mut self, stream: &Stream, mut batch: ExpertBatch<'_>) -> moeity::Result<()> {
        let function = match self {
            Self::Bundled(experts) => return experts.mlp.run(stream, batch),
            Self::Function(function) => function,
        };
        let (index, output) =
            (batch.index(), function.export("output", batch.output().as_view(), false));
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

impl Function<'_> {
    fn export(&mut self, name: &'static str, view: View<'_>, is_vector: bool) -> Exported {
        self.exposed.add(name, span_of(view));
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
                    fields.set_item(name, view.map(|view| self.export(name, view, is_vector)))?;
                }
            }
            arrays(py)?.call_method1("run_batch", (&self.function, &self.like, fields))?;
            for (argument, storage) in &self.arguments {
                if storage.has_changed(py)? {
                    return Err(
                        invalid(argument, "was moved or freed by the experts' function").into()
                    );
                }
            }
            Ok(())
        });
        called.map_err(|raised| {
            self.raised = Some(raised);
            Error::Experts("the function raised an exception".into())
        })
    }
}
