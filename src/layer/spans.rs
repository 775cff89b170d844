//! A pass's stages, as a profiler's spans.

use moeity_core::{DType, Result, Shape, Spec, Stream, View};
use moeity_profile::{Activity, Profiler, Scope};

use super::Stage;

/// What a pass tells its profiler. Each stage lasts until the next begins, so that one mark serves
/// both.
#[derive(Default)]
pub struct Spans<'a> {
    /// `None` unless it is recording.
    profiler: Option<&'a Profiler>,
    layer: usize,
    sizes: Option<Sizes>,
    open: Option<Stage>,
}

#[derive(Clone, Copy)]
struct Sizes {
    input: Shape,
    logits: usize,
    slots: usize,
    is_parallel: bool,
}

impl<'a> Spans<'a> {
    pub fn new(profiler: &'a Profiler, layer: usize) -> Self {
        Self { profiler: profiler.is_recording().then_some(profiler), layer, ..Self::default() }
    }

    pub fn describe(&mut self, spec: &Spec, input: Shape, is_parallel: bool) {
        let sizes =
            |_| Sizes { input, logits: spec.logits(), slots: spec.ids_per_token(), is_parallel };
        self.sizes = self.profiler.map(sizes);
    }

    /// Goes on to `stage`, unless the pass is in it.
    #[inline]
    pub fn enter(&mut self, stream: &Stream, stage: Stage) -> Result<()> {
        if self.sizes.is_none() { Ok(()) } else { self.mark(stream, stage, None) }
    }

    /// Goes on to the experts, which have `counts` rows each.
    #[inline]
    pub fn enter_experts(&mut self, stream: &Stream, counts: View<'_>) -> Result<()> {
        if self.sizes.is_none() { Ok(()) } else { self.mark(stream, Stage::Experts, Some(counts)) }
    }

    pub fn leave(&mut self, stream: &Stream) -> Result<()> {
        self.open.take().and(self.profiler).map_or(Ok(()), |profiler| profiler.end(stream))
    }

    fn mark(&mut self, stream: &Stream, stage: Stage, counts: Option<View<'_>>) -> Result<()> {
        let Some((profiler, sizes)) = self.profiler.zip(self.sizes) else { return Ok(()) };
        let scope = counts.into_iter().fold(sizes.scope(stage).layer(self.layer), Scope::experts);
        match self.open {
            Some(open) if open == stage => return Ok(()),
            Some(_) => profiler.next(stream, scope)?,
            None => profiler.begin(stream, scope)?,
        }
        self.open = Some(stage);
        Ok(())
    }
}

impl Sizes {
    fn scope(self, stage: Stage) -> Scope<'static> {
        let Self { input: (dtype, tokens, hidden), logits, slots, is_parallel } = self;
        // One row for each token, and one for each of its slots.
        let moved = (tokens * (1 + slots) * hidden * dtype.size()) as u64;
        let moving = |tag, activity| {
            let scope = Scope::new(tag).shape((dtype, tokens * slots, hidden));
            // Between ranks the time is mostly waiting, of which a bandwidth would say nothing.
            if is_parallel { scope.activity(activity) } else { scope.cost(moved, 0) }
        };
        match stage {
            Stage::Gate => Scope::new("moe_gate").shape(self.input),
            Stage::Route => Scope::new("moe_route").shape((DType::F32, tokens, logits)),
            Stage::Dispatch => moving("moe_dispatch", Activity::Dispatch),
            Stage::Shared => Scope::new("moe_shared").shape(self.input),
            Stage::Experts => Scope::new("moe_experts").shape(self.input),
            Stage::Combine => moving("moe_combine", Activity::Combine),
        }
    }
}
