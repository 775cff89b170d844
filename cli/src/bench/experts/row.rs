//! What one format and batch came to, as a line of text and as JSON.

use std::fmt;

use serde::Serialize;

use super::weights::Format;

pub const HEADING: &str = "format tokens  experts (us)    GB/s  TFLOPS  copy GB/s  of the copy  \
                           aim  layer (us)    error";

#[derive(Serialize)]
pub struct Row {
    pub format: Format,
    pub tokens: usize,
    /// The share of the copy's rate that an H100 should reach.
    pub aim: Option<f64>,
    pub figures: Option<Figures>,
    /// Why there are no figures, or why they do not count.
    pub failure: Option<String>,
}

#[derive(Serialize)]
pub struct Figures {
    pub experts_us: f64,
    pub layer_us: f64,
    /// In a pass, on average.
    pub experts_hit: f64,
    /// The bytes of those experts over `experts_us`.
    pub gb_per_s: f64,
    pub tflops: f64,
    /// Bytes read and written.
    pub copy_gb_per_s: f64,
    pub share_of_copy: f64,
    pub error: f64,
}

/// Small batches are bound by reading the weights.
pub fn aim(format: Format, tokens: usize) -> Option<f64> {
    (tokens <= 64).then_some(match format {
        Format::Bf16 | Format::Fp8 => 0.8,
        Format::Mxfp4 | Format::Q4K => 0.6,
    })
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<6} {:>6}", self.format.name(), self.tokens)?;
        if let Some(it) = &self.figures {
            let percent = |share: f64| format!("{:.0}%", 100.0 * share);
            let (share, aim) = (percent(it.share_of_copy), self.aim.map_or("-".into(), percent));
            write!(f, " {:>13.1} {:>7.1} {:>7.2}", it.experts_us, it.gb_per_s, it.tflops)?;
            write!(f, " {:>10.1} {share:>12} {aim:>4}", it.copy_gb_per_s)?;
            write!(f, " {:>11.1} {:>8.1e}", it.layer_us, it.error)?;
        }
        self.failure.iter().try_for_each(|failure| write!(f, "  FAILED: {failure}"))
    }
}
