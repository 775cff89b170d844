//! A whole MoE block in one call, from the stages that an engine could chain itself.

mod by_token;
mod forward;
mod local;
mod parallel;
mod spans;
mod workspace;

pub use forward::{Forward, Stage};
use moeity_core::{
    Buffer, Error, Exchange, Experts, Layout, Moe, Result, Shape, Spec, Stream, View,
};

use self::by_token::ByToken;
use self::local::Local;
use self::workspace::TokenViews;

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
    /// Row n is 0, n, n: the index of n rows of one expert, which a pass could not upload.
    dense: Buffer,
    /// Tokens of the last pass.
    tokens: usize,
}

#[derive(Debug)]
enum Path {
    Local(Local),
    Parallel(Box<Exchange>, Option<Box<ByToken>>),
}

impl Layer {
    /// A layer on one device, whose experts take their rows in `layout`. `largest` is the largest
    /// input: its type (f32, f16 or bf16), its tokens and the hidden size.
    pub fn local(stream: &Stream, spec: &Spec, layout: Layout, largest: Shape) -> Result<Self> {
        Self::on_one_device(stream, routed_plan(stream, spec)?, layout, largest)
    }

    /// Like [`Self::local`], for an engine with a router of its own: its passes are
    /// [`Forward::with_routes`], and `spec` needs no router.
    pub fn without_router(
        stream: &Stream,
        spec: &Spec,
        layout: Layout,
        largest: Shape,
    ) -> Result<Self> {
        let mut spec = *spec;
        spec.router = None;
        Self::on_one_device(stream, Moe::plan(stream.backend(), &spec)?, layout, largest)
    }

    fn on_one_device(stream: &Stream, moe: Moe, layout: Layout, largest: Shape) -> Result<Self> {
        let path = Path::Local(Local::new(stream, &moe, layout, largest)?);
        Self::new(stream, moe, largest, || Ok(path))
    }

    /// One rank of a layer whose experts are spread over `exchange`. If that receives by token, the
    /// layer sorts what arrives, and its experts get rows in [`Layout::sorted`].
    pub fn parallel(stream: &Stream, exchange: Exchange) -> Result<Self> {
        Self::take_exchange(stream, &mut Some(exchange))
    }

    /// For bindings: [`Self::parallel`], but the exchange is left in place if that fails.
    #[doc(hidden)]
    pub fn take_exchange(stream: &Stream, exchange: &mut Option<Exchange>) -> Result<Self> {
        let gone = || Error::invalid("exchange", "has been taken");
        let (spec, rank) = exchange.as_ref().map(|it| (*it.spec(), it.rank())).ok_or_else(gone)?;
        let moe = routed_plan(stream, spec.model())?;
        let by_token = spec
            .is_by_token()
            .then(|| ByToken::new(stream, &spec, rank).map(Box::new))
            .transpose()?;
        let path = || Ok(Path::Parallel(Box::new(exchange.take().ok_or_else(gone)?), by_token));
        Self::new(stream, moe, spec.largest_batch(), path)
    }

    fn new(
        stream: &Stream,
        moe: Moe,
        largest: Shape,
        path: impl FnOnce() -> Result<Path>,
    ) -> Result<Self> {
        let routes = Buffer::new(stream, TokenViews::bytes(moe.spec(), largest))?;
        let dense = Vec::from_iter((0..=largest.1 as i32).flat_map(|rows| [0, rows, rows]));
        let dense = Buffer::from_slice(stream, &dense)?;
        Ok(Self { moe, largest, routes, dense, tokens: 0, path: path()? })
    }

    /// The most rows that the experts get in one batch, padding included.
    pub fn max_rows(&self) -> Result<usize> {
        match &self.path {
            Path::Local(local) => local.layout.rows(self.moe.spec(), self.largest.1),
            Path::Parallel(_, Some(by_token)) => Ok(by_token.max_rows),
            Path::Parallel(exchange, None) => Ok(exchange.spec().size()?.batch_rows),
        }
    }

    /// The exchange of a parallel layer, to [`check`](Exchange::check) it or to read its figures.
    pub fn exchange(&mut self) -> Option<&mut Exchange> {
        match &mut self.path {
            Path::Local(_) => None,
            Path::Parallel(exchange, _) => Some(exchange),
        }
    }

    /// The ids (i32) and the weights (f32) of the last pass, each `[tokens, ids_per_token]`. They
    /// are empty if that pass was given its routes.
    pub fn routes(&mut self) -> Result<(View<'_>, View<'_>)> {
        let (dtype, _, hidden) = self.largest;
        let shape = (dtype, self.tokens, hidden);
        let TokenViews { ids, weights, .. } =
            TokenViews::split(&mut self.routes, &self.dense, self.moe.spec(), shape)?;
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
        pass.spans.describe(self.moe.spec(), shape, matches!(self.path, Path::Parallel(..)));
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
        let views = TokenViews::split(&mut self.routes, &self.dense, self.moe.spec(), shape)?;
        self.tokens = if pass.has_routes() { 0 } else { shape.1 };
        match &mut self.path {
            Path::Local(local) => local.forward(stream, &self.moe, pass, views, experts),
            Path::Parallel(exchange, by_token) => parallel::forward(
                (exchange, by_token.as_deref_mut()),
                stream,
                &self.moe,
                pass,
                views,
                experts,
            ),
        }
    }
}

fn routed_plan(stream: &Stream, spec: &Spec) -> Result<Moe> {
    let moe = Moe::plan(stream.backend(), spec)?;
    if spec.router.is_some() { Ok(moe) } else { Err(Error::invalid("spec", "has no router")) }
}
