//! The experts of a layer or an exchange: the bundled ones, or a Python function of each batch.

use std::sync::MutexGuard;

use moeity::{Error, ExpertBatch, Experts, Stream, TokenBatch};
use pyo3::prelude::*;

use crate::call::{Call, Object};
use crate::device::arrays;
use crate::error::{Result, invalid, wrong_type};
use crate::experts::{Bundled, GatedMlp};
use crate::exposed::{Exporter, Exposed, Fields};
use crate::sharing::Reading;
use crate::storage::Storage;

pub enum Chosen<'a> {
    Bundled(&'a mut Bundled),
    Function(Function<'a>),
}

pub struct Function<'a> {
    function: Py<PyAny>,
    like: Py<PyAny>,
    exporter: Exporter<'a>,
    /// The call goes on using its arguments after the function has returned.
    arguments: Vec<(&'static str, Storage)>,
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
                exporter: Exporter { owner, device: call.device, exposed },
                arguments: call.anchor()?,
                raised: None,
            })),
            None => Err(wrong_type("experts", "must be a GatedMlp, or a function of a batch")),
        }
    }

    pub fn run_tokens(&mut self, batch: TokenBatch<'_>) -> moeity::Result<()> {
        let Self::Function(function) = self else {
            return Err(Error::invalid(
                "experts",
                "must be a function, since rows arrive by token",
            ));
        };
        let fields = function.exporter.by_token(batch);
        function.call(fields)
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

    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> moeity::Result<()> {
        let function = match self {
            Self::Bundled(experts) => return experts.mlp.run(stream, batch),
            Self::Function(function) => function,
        };
        let fields = function.exporter.by_expert(batch);
        function.call(fields)
    }
}

impl Function<'_> {
    fn call(&mut self, fields: Fields) -> moeity::Result<()> {
        let called = Python::attach(|py| {
            arrays(py)?.call_method1("run_batch", (&self.function, &self.like, fields?))?;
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
