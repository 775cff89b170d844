//! A whole MoE block in one call, from the stages that an engine could chain itself.

mod forward;
mod local;
mod spans;

pub use forward::{Forward, Stage};
use moeity_core::{
    Buffer, CombineInto, DType, Dispatch, Error, Exchange, Experts, Layout, Moe, Result, Shape,
    Spec, Stream, View, ViewMut,
};

use self::local::Local;

/// The plan and the workspace of a model's MoE blocks. It holds no weights, so one serves them all.
///
/// After it is made, [`Self::forward`] neither allocates nor compiles.
#[derive(Debug)]
pub struct Layer {
    /// First, since an exchange keeps its deadline when it is dropped, and a buffer does not.
    path: Path,
    moe: Moe,
    /// The activations' type, the most tokens, and the hidden size.
    largest: Shape,
    routes: Buffer,
    /// Tokens of the last pass.
    tokens: usize,
}

#[derive(Debug)]
enum Path {
    Local(Local),
    Parallel(Box<Exchange>),
}

impl Layer {
    /// A layer on one device, whose experts take their rows in `layout`. `largest` is the largest
    /// input: its type (f32, f16 or bf16), its tokens and the hidden size.
    pub fn local(stream: &Stream, spec: &Spec, layout: Layout, largest: Shape) -> Result<Self> {
        let moe = Moe::plan(stream.backend(), spec)?;
        let path = Path::Local(Local::new(stream, &moe, layout, largest)?);
        Self::new(stream, moe, largest, path)
    }

    /// One rank of a layer whose experts are spread over `exchange`, which receives by expert.
    pub fn parallel(stream: &Stream, exchange: Exchange) -> Result<Self> {
        let spec = *exchange.spec();
        if spec.is_by_token() {
            return Err(Error::invalid(
                "exchange",
                "receives by token, but a layer's experts take rows by expert",
            ));
        }
        let moe = Moe::plan(stream.backend(), spec.model())?;
        Self::new(stream, moe, spec.largest_batch(), Path::Parallel(Box::new(exchange)))
    }

    fn new(stream: &Stream, moe: Moe, largest: Shape, path: Path) -> Result<Self> {
        if moe.spec().router.is_none() {
            return Err(Error::invalid("spec", "has no router"));
        }
        let routes = Buffer::new(stream, Buffer::bytes_for(&route_shapes(moe.spec(), largest)))?;
        Ok(Self { moe, largest, routes, tokens: 0, path })
    }

    /// The most rows that the experts get in one batch, padding included.
    pub fn max_rows(&self) -> Result<usize> {
        match &self.path {
            Path::Local(local) => local.layout.rows(self.moe.spec(), self.largest.1),
            Path::Parallel(exchange) => Ok(exchange.spec().size()?.batch_rows),
        }
    }

    /// The exchange of a parallel layer, to [`check`](Exchange::check) it or to read its figures.
    pub fn exchange(&mut self) -> Option<&mut Exchange> {
        match &mut self.path {
            Path::Local(_) => None,
            Path::Parallel(exchange) => Some(exchange),
        }
    }

    /// The ids (i32) and the weights (f32) of the last pass, each `[tokens, ids_per_token]`.
    pub fn routes(&mut self) -> Result<(View<'_>, View<'_>)> {
        let (dtype, _, hidden) = self.largest;
        let shapes = route_shapes(self.moe.spec(), (dtype, self.tokens, hidden));
        let [ids, weights, ..] = self.routes.split(shapes)?;
        Ok((ids.into_view(), weights.into_view()))
    }

    /// Queues the block: gate, routing, `experts` and the weighted sum. `experts` are this device's,
    /// and run once for each round.
    pub fn forward(
        &mut self,
        stream: &Stream,
        mut pass: Forward<'_, '_>,
        experts: &mut dyn Experts,
    ) -> Result<()> {
        let shape = pass.check(self.largest, self.moe.spec().logits())?;
        pass.spans.describe(self.moe.spec(), shape, matches!(self.path, Path::Parallel(_)));
        let queued = self.queue(stream, &mut pass, shape, experts);
        queued.and(pass.spans.leave(stream))
    }

    fn queue(
        &mut self,
        stream: &Stream,
        pass: &mut Forward<'_, '_>,
        shape: Shape,
        experts: &mut dyn Experts,
    ) -> Result<()> {
        let [mut ids, mut weights, logits, shared, gate] =
            self.routes.split(route_shapes(self.moe.spec(), shape))?;
        self.tokens = shape.1;
        let routing = pass.routing(stream, logits)?;
        match &mut self.path {
            Path::Local(local) => local.forward(
                stream,
                &self.moe,
                pass,
                &routing,
                [ids, weights, shared, gate],
                experts,
            ),
            Path::Parallel(exchange) => {
                if pass.expert_map.is_some() {
                    return Err(Error::invalid("expert_map", "does not apply to a parallel layer"));
                }
                self.moe.route(stream, &routing, ids.reborrow(), weights.reborrow())?;
                pass.reached(Stage::Route)?;
                exchange_tokens(stream, exchange, pass, [ids, weights, shared, gate], experts)
            }
        }
    }
}

fn exchange_tokens(
    stream: &Stream,
    exchange: &mut Exchange,
    pass: &mut Forward<'_, '_>,
    [ids, weights, shared, gate]: [ViewMut<'_>; 4],
    experts: &mut dyn Experts,
) -> Result<()> {
    let dispatch = Dispatch::new(pass.input, ids.into_view(), weights.into_view());
    let dispatch =
        pass.replicas.into_iter().fold(dispatch, |it, (all, layer)| it.replicas(all, layer));
    let dispatch = pass.record.into_iter().fold(dispatch, Dispatch::record);
    pass.spans.enter(stream, Stage::Dispatch)?;
    let mut step =
        exchange.dispatch(stream, pass.status.into_iter().fold(dispatch, Dispatch::status))?;
    pass.reached(Stage::Dispatch)?;
    let shared = pass.run_shared(stream, shared, gate)?;
    // A further round's dispatch counts as combine: only `next_round` knows if there is one.
    pass.spans.enter(stream, Stage::Dispatch)?;
    while let Some(mut round) = step.next_round()? {
        pass.reached(Stage::Dispatch)?;
        let batch = round.batch()?;
        pass.spans.enter_experts(stream, batch.index().counts)?;
        experts.run(stream, batch)?;
        pass.reached(Stage::Experts)?;
        pass.spans.enter(stream, Stage::Combine)?;
        round.send_back()?;
        pass.reached(Stage::Combine)?;
    }
    step.combine(
        shared.into_iter().fold(CombineInto::new(pass.output.reborrow()), CombineInto::shared),
    )?;
    pass.reached(Stage::Combine)
}

/// Ids, weights, logits, the shared expert's output, and its gate.
fn route_shapes(spec: &Spec, (dtype, tokens, hidden): Shape) -> [Shape; 5] {
    [
        (DType::I32, tokens, spec.ids_per_token()),
        (DType::F32, tokens, spec.ids_per_token()),
        (DType::F32, tokens, spec.logits()),
        (dtype, tokens, hidden),
        (DType::F32, tokens, 1),
    ]
}
