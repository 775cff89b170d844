use moeity_core::limits::{MAX_EXPERTS, MAX_LAYERS, MAX_SHARED_EXPERTS};
use moeity_core::sizes::at_most;
use moeity_core::{Error, Recording, Result};

/// The rows that each expert of each layer got. Counts and their sums are exact up to 2⁵³.
#[derive(Clone, Debug, PartialEq)]
pub struct Load {
    experts: usize,
    values: Vec<f64>,
}

impl Load {
    /// Takes `values`, `[layers, experts]`, which are finite and not negative.
    pub fn new(layers: usize, experts: usize, values: Vec<f64>) -> Result<Self> {
        at_most("the number of layers", layers, MAX_LAYERS)?;
        at_most("the number of experts", experts, MAX_EXPERTS + MAX_SHARED_EXPERTS)?;
        if values.is_empty() || values.len() != layers * experts {
            let shape = format!("{layers} layers of {experts} experts");
            return Err(Error::invalid("load", format!("has {} values for {shape}", values.len())));
        }
        if let Some(at) = values.iter().position(|value| !(value.is_finite() && *value >= 0.0)) {
            let (value, layer, expert) = (values[at], at / experts, at % experts);
            let fault = if value.is_finite() { "negative" } else { "not finite" };
            let reason = format!("is {fault} ({value}) for expert {expert} of layer {layer}");
            return Err(Error::invalid("load", reason));
        }
        // The search orders loads by their bits, where −0 would be the largest.
        Ok(Self { experts, values: values.into_iter().map(f64::abs).collect() })
    }

    /// Takes `counts`, `[layers, experts]`.
    pub fn from_counts(layers: usize, experts: usize, counts: &[u64]) -> Result<Self> {
        Self::new(layers, experts, counts.iter().map(|&count| count as f64).collect())
    }

    /// The logical totals of a recording.
    pub fn of(recording: &Recording) -> Result<Self> {
        Self::from_counts(recording.layers, recording.experts, &recording.totals.logical)
    }

    /// The sum of two loads of one shape.
    pub fn plus(&self, other: &Self) -> Result<Self> {
        let [ours, theirs] = [self, other].map(|load| [load.layers(), load.experts]);
        if ours != theirs {
            let reason = format!("has [layers, experts] = {theirs:?}, not {ours:?}");
            return Err(Error::invalid("load", reason));
        }
        let sums = self.values.iter().zip(&other.values).map(|(a, b)| a + b);
        Self::new(self.layers(), self.experts, sums.collect())
    }

    /// For the command and the readers: the first `layers` layers, with zeros for those it lacks.
    #[doc(hidden)]
    pub fn with_layers(&self, layers: usize) -> Result<Self> {
        at_most("the number of layers", layers, MAX_LAYERS)?;
        let mut values = self.values.clone();
        values.resize(layers * self.experts, 0.0);
        Self::new(layers, self.experts, values)
    }

    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.values.len() / self.experts
    }

    /// The number of experts in a layer.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// Each expert's load, layer by layer.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f64]> + DoubleEndedIterator + Clone {
        self.values.chunks_exact(self.experts)
    }
}
