//! The arguments of one pass, and the stages that every layer has.

use std::fmt;

use moeity_core::sizes::at_most;
use moeity_core::{
    Error, ExpertBatch, Experts, GatedMlp, Projection, Record, Replicas, Result, RouteInput,
    RowIndex, Shape, Shared, Status, Stream, View, ViewMut,
};
use moeity_profile::Profiler;

use super::spans::Spans;

/// A part of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// From tokens to logits.
    Gate,
    /// From logits to ids and weights. On one device it includes the sort.
    Route,
    /// Rows to their experts: a permute, or the exchange with its waits.
    Dispatch,
    /// The shared expert.
    Shared,
    /// The routed experts.
    Experts,
    /// Rows back to their tokens, and the weighted sum.
    Combine,
}

type Observer<'a> = &'a mut dyn FnMut(Stage) -> Result<()>;

#[expect(clippy::large_enum_variant, reason = "a pass must not allocate")]
enum Source<'a> {
    Gate(&'a Projection<'a>),
    Logits(RouteInput<'a>),
    /// Ids and weights.
    Routes(View<'a>, View<'a>),
}

enum SharedExpert<'a, 'w> {
    Bundled(&'a mut GatedMlp<'w>),
    Other(&'a mut dyn Experts),
}

/// Where a pass gets its ids and weights.
#[expect(clippy::large_enum_variant, reason = "a pass must not allocate")]
pub(super) enum Routing<'a> {
    Ours(RouteInput<'a>),
    Given(View<'a>, View<'a>),
}

/// The arguments of [`Layer::forward`](crate::Layer::forward).
#[must_use]
pub struct Forward<'a, 'w> {
    pub(super) input: View<'a>,
    pub(super) output: ViewMut<'a>,
    source: Source<'a>,
    bias: Option<View<'a>>,
    shared: Option<SharedExpert<'a, 'w>>,
    shared_gate: Option<&'a Projection<'a>>,
    pub(super) expert_map: Option<View<'a>>,
    pub(super) replicas: Option<(&'a Replicas, usize)>,
    pub(super) record: Option<Record<'a>>,
    pub(super) status: Option<&'a Status>,
    pub(super) spans: Spans<'a>,
    observer: Option<Observer<'a>>,
}

impl fmt::Debug for Forward<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { input, output, .. } = self;
        f.debug_struct("Forward")
            .field("input", input)
            .field("output", output)
            .finish_non_exhaustive()
    }
}

impl<'a, 'w> Forward<'a, 'w> {
    /// Routes `input`, `[tokens, hidden]`, by its products with `gate`. `output` has the same shape,
    /// and any float type.
    pub fn new(input: View<'a>, gate: &'a Projection<'a>, output: ViewMut<'a>) -> Self {
        Self::from_source(input, Source::Gate(gate), output)
    }

    /// Like [`Self::new`], from logits that the engine has computed.
    pub fn with_logits(input: View<'a>, routing: RouteInput<'a>, output: ViewMut<'a>) -> Self {
        Self::from_source(input, Source::Logits(routing), output)
    }

    /// Like [`Self::new`], from the `ids` (i32, u32 or i64) and the `weights` (f32) of the engine's own
    /// router. Both are contiguous `[tokens, ids_per_token]`.
    pub fn with_routes(
        input: View<'a>,
        ids: View<'a>,
        weights: View<'a>,
        output: ViewMut<'a>,
    ) -> Self {
        Self::from_source(input, Source::Routes(ids, weights), output)
    }

    fn from_source(input: View<'a>, source: Source<'a>, output: ViewMut<'a>) -> Self {
        let (bias, shared, shared_gate, expert_map, replicas, record, status, spans, observer) =
            Default::default();
        Self {
            input,
            output,
            source,
            bias,
            shared,
            shared_gate,
            expert_map,
            replicas,
            record,
            status,
            spans,
            observer,
        }
    }

    /// The router's selection bias.
    pub fn bias(self, bias: View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds a shared expert's output. In a parallel layer it runs while the tokens travel.
    pub fn shared(self, expert: &'a mut GatedMlp<'w>) -> Self {
        Self { shared: Some(SharedExpert::Bundled(expert)), ..self }
    }

    /// Like [`Self::shared`], for any [`Experts`], such as a GEMM of your own. It gets all the tokens as
    /// the rows of one expert. Its [`RowIndex`] has only `counts`, `offsets` and `total`.
    pub fn shared_by(self, expert: &'a mut dyn Experts) -> Self {
        Self { shared: Some(SharedExpert::Other(expert)), ..self }
    }

    /// Weighs the shared expert by the sigmoid of this projection's one output (Qwen).
    pub fn shared_gate(self, gate: &'a Projection<'a>) -> Self {
        Self { shared_gate: Some(gate), ..self }
    }

    /// Each expert's id on this device, or −1, for a spec with
    /// [`local_experts`](crate::Spec::local_experts()). The output is then this device's share.
    pub fn expert_map(self, map: View<'a>) -> Self {
        Self { expert_map: Some(map), ..self }
    }

    /// Shares each expert's rows among its slots in `layer`. The experts are then this rank's slots.
    /// On one device it takes the place of the expert map.
    pub fn replicas(self, replicas: &'a Replicas, layer: usize) -> Self {
        Self { replicas: Some((replicas, layer)), ..self }
    }

    /// Adds the pass's rows to a recorder.
    pub fn record(self, record: Record<'a>) -> Self {
        Self { record: Some(record), ..self }
    }

    /// Notes what only the device can see in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Makes each stage a span of the model's `layer`, if `profiler` is recording: `moe_gate`,
    /// `moe_route`, `moe_dispatch`, `moe_shared`, `moe_experts` and `moe_combine`.
    pub fn profile(self, profiler: &'a Profiler, layer: usize) -> Self {
        Self { spans: Spans::new(profiler, layer), ..self }
    }

    /// Calls `observer` whenever a stage's work has been queued, which may be several times.
    pub fn observe(self, observer: &'a mut dyn FnMut(Stage) -> Result<()>) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// Returns the input's shape.
    pub(super) fn check(&self, (dtype, limit, hidden): Shape, logits: usize) -> Result<Shape> {
        let tokens = self.input.rows();
        at_most("the number of tokens in a pass", tokens, limit)?;
        if self.input.dtype() != dtype {
            return Err(Error::DType {
                argument: "input",
                found: self.input.dtype(),
                expected: dtype.to_string(),
            });
        } else if self.shared_gate.is_some() && self.shared.is_none() {
            return Err(Error::invalid("shared_gate", "has no shared expert to weigh"));
        }
        if let Source::Routes(ids, _) = self.source {
            if self.bias.is_some() {
                return Err(Error::invalid("bias", "does not apply to ids that are given"));
            } else if ids.rows() != tokens {
                let (found, expected) = ([ids.rows(), ids.cols()], format!("{tokens} rows"));
                return Err(Error::Shape { argument: "ids", found, expected });
            }
        }
        for (argument, view) in [("input", self.input), ("output", self.output.as_view())] {
            let found = [view.rows(), view.cols()];
            if found != [tokens, hidden] {
                return Err(Error::Shape {
                    argument,
                    found,
                    expected: format!("[{tokens}, {hidden}]"),
                });
            }
        }
        let gate = if let Source::Gate(gate) = self.source { Some(gate) } else { None };
        for (argument, gate, rows) in [("gate", gate, logits), ("shared_gate", self.shared_gate, 1)]
        {
            let found = gate.map(|gate| [gate.weight().rows(), gate.weight().cols()]);
            if let Some(found) = found.filter(|&found| found != [rows, hidden]) {
                return Err(Error::Shape {
                    argument,
                    found,
                    expected: format!("[{rows}, {hidden}]"),
                });
            }
        }
        Ok((dtype, tokens, hidden))
    }

    pub(super) fn has_routes(&self) -> bool {
        matches!(self.source, Source::Routes(..))
    }

    pub(super) fn reached(&mut self, stage: Stage) -> Result<()> {
        self.observer.as_mut().map_or(Ok(()), |observer| observer(stage))
    }

    /// Runs the gate into `logits`, unless the engine has.
    pub(super) fn routing<'r>(
        &mut self,
        stream: &Stream,
        mut logits: ViewMut<'r>,
    ) -> Result<Routing<'r>>
    where
        'a: 'r,
    {
        let routing = match self.source {
            Source::Routes(ids, weights) => {
                return self
                    .spans
                    .enter(stream, Stage::Route)
                    .map(|()| Routing::Given(ids, weights));
            }
            Source::Logits(routing) => routing,
            Source::Gate(gate) => {
                self.spans.enter(stream, Stage::Gate)?;
                gate.run(stream, self.input, logits.reborrow())?;
                self.reached(Stage::Gate)?;
                RouteInput::new(logits.into_view())
            }
        };
        self.spans.enter(stream, Stage::Route)?;
        let routing = self.bias.into_iter().fold(routing, RouteInput::bias);
        Ok(Routing::Ours(self.status.into_iter().fold(routing, RouteInput::status)))
    }

    /// Runs the shared expert, if there is one, into `rows` and its gate into `logits`.
    pub(super) fn run_shared<'s>(
        &mut self,
        stream: &Stream,
        index: RowIndex<'_>,
        mut rows: ViewMut<'s>,
        mut logits: ViewMut<'s>,
    ) -> Result<Option<Shared<'s>>> {
        let Some(expert) = &mut self.shared else { return Ok(None) };
        self.spans.enter(stream, Stage::Shared)?;
        match expert {
            SharedExpert::Bundled(expert) => expert.run_dense(stream, self.input, rows.reborrow()),
            SharedExpert::Other(expert) => {
                expert.run(stream, ExpertBatch::new(self.input, rows.reborrow(), index))
            }
        }?;
        let mut shared = Shared::new(rows.into_view());
        if let Some(gate) = self.shared_gate {
            gate.run(stream, self.input, logits.reborrow())?;
            shared = shared.gate(logits.into_view());
        }
        self.reached(Stage::Shared).map(|()| Some(shared))
    }
}
