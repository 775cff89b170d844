//! Summing each token's rows.

use std::ops::Range;

use moeity_core::math::sigmoid;
use moeity_core::ops::{CombineCall, Matrix};
use moeity_core::{Faults, host};

use crate::MAX_SLOTS;
use crate::ids::{Targets, in_range};
use crate::rows::{self, Term};
use crate::simd::Simd;

/// # Safety
///
/// The call is valid, and no other thread writes these tokens' output.
#[inline(always)]
pub unsafe fn tokens<S: Simd>(simd: S, call: &CombineCall, tokens: Range<usize>) {
    let &CombineCall { assignments, output, .. } = call;
    let (slots, count, mut faults) =
        (assignments.ids.cols, assignments.ids.elements(), Faults::NONE);
    let term = |weight, rows: Matrix, row| Term { weight, row: rows.row(row), dtype: rows.dtype };
    let streams = output.rows * output.row_bytes() > rows::STREAMING_BYTES;
    let mut terms = [Term::ABSENT; MAX_SLOTS + 1];
    // SAFETY: the caller's promise, and each row is checked.
    unsafe {
        if call.poison.is_some_and(|poison| poison.pointer::<u32>().read() != 0) {
            // All ones is a NaN of every type.
            return tokens.for_each(|token| {
                output.row(token).pointer::<u8>().write_bytes(0xff, output.row_bytes())
            });
        }
        let (targets, weights) = (Targets::of(&call.assignments), call.weights.slice::<f32>(count));
        let positions = call.positions.map(|positions| positions.slice::<i32>(count));
        for token in tokens {
            let mut listed = 0;
            let mut list = |term| {
                terms[listed] = term;
                listed += 1;
            };
            for index in token * slots..(token + 1) * slots {
                let Some(id) = targets.global(index, &mut faults) else { continue };
                if id >= assignments.experts {
                    call.identity
                        .into_iter()
                        .for_each(|input| list(term(weights[index], input, token)));
                } else if targets.local(id, &mut faults).is_some() {
                    let position =
                        positions.map_or(index as i64, |positions| positions[index].into());
                    if let Some(row) =
                        in_range(position, call.rows.rows, Faults::BAD_POSITION, &mut faults)
                    {
                        list(term(
                            if call.weights_applied { 1.0 } else { weights[index] },
                            call.rows,
                            row,
                        ));
                    }
                }
            }
            if let Some(shared) = call.shared {
                let gate =
                    call.shared_gate.map(|gate| rows::float(gate.address, gate.dtype, token));
                list(term(gate.map_or(1.0, sigmoid), shared, token));
            }
            rows::sum(
                simd,
                &terms[..listed],
                (output.row(token), output.dtype),
                output.cols,
                streams,
            );
        }
        simd.end_streaming();
        host::report(call.status, faults);
    }
}
