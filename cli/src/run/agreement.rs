//! How close a run is to the scalar reference, on one rank and in f32.

use std::fmt;

use moeity::Precision;
use moeity_formats::Tensor;
use serde::Serialize;

use super::Answer;
use super::workload::Workload;
use crate::text::counted;

/// Multiply-adds that the reference gets: about a second's worth.
const BUDGET: usize = 1 << 28;

/// A few times what the precision explains, together with rounding the outputs to bf16.
fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 1e-2,
        Precision::Int8 => 6e-2,
        _ => 2e-2,
    }
}

/// Evenly spaced tokens to compare. A token's result does not depend on the others.
pub fn sample(workload: &Workload) -> Vec<usize> {
    let tokens = workload.tokens();
    let count = (BUDGET / workload.token_cost().max(1)).max(1).min(tokens);
    (0..count).map(|index| index * tokens / count).collect()
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Agreement {
    tokens: usize,
    /// Tokens with the same experts. The gate's rounding can differ, and decide a near tie.
    same_experts: usize,
    /// The worst relative L2 distance among those tokens' outputs.
    max_error: f64,
}

impl Agreement {
    /// `reference` has a row for each of `tokens`.
    pub fn new(ours: &Answer, reference: &Answer, tokens: &[usize]) -> Self {
        let row = |matrix: &Tensor, row: usize| matrix.slice_rows(row..row + 1);
        let experts = |answer: &Answer, token| {
            let mut ids = row(&answer.ids, token).integers().unwrap_or_default();
            ids.sort_unstable();
            ids
        };
        let output =
            |answer: &Answer, token| row(&answer.output, token).floats().unwrap_or_default();
        let mut agreement = Self { tokens: tokens.len(), ..Self::default() };
        for (index, &token) in tokens.iter().enumerate() {
            if experts(ours, token) == experts(reference, index) {
                let error = distance(&output(ours, token), &output(reference, index));
                agreement.same_experts += 1;
                agreement.max_error = agreement.max_error.max(error);
            }
        }
        agreement
    }

    pub fn is_close(&self, precision: Precision) -> bool {
        self.max_error <= tolerance(precision) && self.same_experts * 2 >= self.tokens
    }
}

/// Finite, so that JSON can hold it: a row that has nothing to do with the other is at 1.
fn distance(ours: &[f32], theirs: &[f32]) -> f64 {
    let (mut difference, mut norm) = (0.0, 0.0);
    for (&a, &b) in ours.iter().zip(theirs) {
        if a.is_finite() && b.is_finite() {
            difference += (f64::from(a) - f64::from(b)).powi(2);
            norm += f64::from(b).powi(2);
        } else if a.is_finite() || b.is_finite() {
            return 1.0;
        }
    }
    if difference == 0.0 { 0.0 } else { (difference / norm).sqrt().min(1.0) }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tokens, same_experts, max_error } = *self;
        let (tokens, have) =
            (counted(tokens, "token"), if same_experts == 1 { "has" } else { "have" });
        write!(f, "{same_experts} of {tokens} compared {have} the same experts, and ")?;
        match max_error {
            0.0 => write!(f, "the same outputs"),
            _ => write!(f, "outputs within {max_error:.1e} (relative L2)"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(ids: &[[i32; 2]], output: &[[f32; 2]]) -> Answer {
        let shape = [ids.len(), 2];
        let output = Tensor::new(output.concat(), &shape);
        Answer { ids: Tensor::new(ids.concat(), &shape), weights: output.clone(), output }
    }

    #[test]
    fn sampled_tokens_are_compared_by_their_set_of_experts_and_their_worst_row() {
        let ours =
            answer(&[[0, 1], [9, 9], [3, 2], [4, 5]], &[[3., 4.], [9.; 2], [0., 5.], [9.; 2]]);
        let theirs = answer(&[[0, 1], [2, 3], [4, 6]], &[[3., 4.], [0., 4.], [1.; 2]]);
        let found = Agreement::new(&ours, &theirs, &[0, 2, 3]);
        assert_eq!(found, Agreement { tokens: 3, same_experts: 2, max_error: 0.25 });
        assert!(!found.is_close(Precision::Int8));
    }

    #[test]
    fn a_nan_on_one_side_never_passes_for_agreement() {
        assert_eq!(distance(&[f32::NAN, 1.0], &[1.0, 1.0]), 1.0);
        assert_eq!(distance(&[1.0, 1.0], &[f32::INFINITY, 1.0]), 1.0);
        assert_eq!(distance(&[1.0], &[0.0]), 1.0);
        assert_eq!(distance(&[f32::NAN, 0.0], &[f32::NAN, 0.0]), 0.0);
    }
}
