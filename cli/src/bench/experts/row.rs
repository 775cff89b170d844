//! What one format and batch came to, as a line of text and as JSON.

use std::fmt;

use serde::Serialize;

use super::weights::Format;

pub const HEADING: &str = "format tokens  experts (us)    GB/s  TFLOPS  copy GB/s  of the copy  \
                           layer (us)    error";

#[derive(Serialize)]
pub struct Row {
    pub format: Format,
    pub tokens: usize,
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

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<6} {:>6}", self.format.name(), self.tokens)?;
        if let Some(it) = &self.figures {
            let share = format!("{:.0}%", 100.0 * it.share_of_copy);
            write!(f, " {:>13.1} {:>7.1} {:>7.2}", it.experts_us, it.gb_per_s, it.tflops)?;
            write!(f, " {:>10.1} {share:>12}", it.copy_gb_per_s)?;
            write!(f, " {:>11.1} {:>8.1e}", it.layer_us, it.error)?;
        }
        self.failure.iter().try_for_each(|failure| write!(f, "  FAILED: {failure}"))
    }
}
