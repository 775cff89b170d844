//! What a block is made of, whichever kind of tensor it comes from.

use moeity::{MlpWeights, View};

/// The views are valid only while `owner` lives.
pub struct BlockViews {
    pub gate: View<'static>,
    /// Added to the logits.
    pub gate_bias: Option<View<'static>>,
    /// The router's selection bias.
    pub bias: Option<View<'static>>,
    /// This rank's experts.
    pub experts: Vec<MlpWeights<'static>>,
    pub shared: Option<MlpWeights<'static>>,
    pub shared_gate: Option<View<'static>>,
    pub owner: Box<dyn Send + Sync>,
}
