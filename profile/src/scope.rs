//! What a caller says about a span.

use moeity_core::{Shape, View};

/// What a span does, which tells the analysis a rank's own work from its waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activity {
    /// Any work of this rank alone.
    #[default]
    Work = 0,
    /// The routed experts, whose time follows their load.
    Experts = 1,
    /// Sending tokens to other ranks. A layer's first such span waits for every rank.
    Dispatch = 2,
    /// Returning the experts' outputs to other ranks.
    Combine = 3,
    /// Any other communication or waiting, such as an all-reduce.
    Communication = 4,
}

impl Activity {
    pub(crate) const ALL: [Self; 5] =
        [Self::Work, Self::Experts, Self::Dispatch, Self::Combine, Self::Communication];

    /// Whether its time depends on other ranks.
    pub fn is_communication(self) -> bool {
        !matches!(self, Self::Work | Self::Experts)
    }
}

/// A span's tag, and what else is known of it. A `&str` converts to one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Scope<'a> {
    pub(crate) tag: &'a str,
    pub(crate) layer: Option<usize>,
    pub(crate) activity: Activity,
    pub(crate) shape: Option<Shape>,
    pub(crate) counts: Option<View<'a>>,
    pub(crate) bytes: u64,
    pub(crate) flops: u64,
}

impl<'a> Scope<'a> {
    /// A span of [`Activity::Work`]. A profiler takes 1,024 different tags of up to 255 bytes.
    pub fn new(tag: &'a str) -> Self {
        let (layer, activity, shape, counts, bytes, flops) = Default::default();
        Self { tag, layer, activity, shape, counts, bytes, flops }
    }

    /// The model's layer. Without one, a span has that of the span around it.
    pub fn layer(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }

    /// What the span does. A span inside one of another activity than work has that activity.
    pub fn activity(self, activity: Activity) -> Self {
        Self { activity, ..self }
    }

    /// The shape of the input.
    pub fn shape(self, shape: Shape) -> Self {
        Self { shape: Some(shape), ..self }
    }

    /// Makes it a span of [`Activity::Experts`] that has `counts` rows (i32) for each expert. The
    /// device adds them up when the span starts.
    pub fn experts(self, counts: View<'a>) -> Self {
        Self { counts: Some(counts), activity: Activity::Experts, ..self }
    }

    /// The bytes that it moves and its floating-point operations, kept to seven digits.
    pub fn cost(self, bytes: u64, flops: u64) -> Self {
        Self { bytes, flops, ..self }
    }
}

impl<'a> From<&'a str> for Scope<'a> {
    fn from(tag: &'a str) -> Self {
        Self::new(tag)
    }
}
