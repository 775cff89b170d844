use super::{Cells, Reference, Target, Targets, in_range};
use crate::fp8::{self, Format, GROUP};
use crate::limits::{MAX_SHARED_EXPERTS, MAX_TOP_K};
use crate::math::sigmoid;
use crate::ops::{CombineCall, PermuteCall, Permuting, RawStream, Scales};
use crate::{DType, Faults, Result, ScaleLayout, host};

impl Permuting for Reference {
    unsafe fn permute(&self, _: RawStream, call: &PermuteCall) -> Result<()> {
        let (tokens, slots) = (call.positions.rows, call.positions.cols);
        // SAFETY: the caller vouches for every matrix of the call.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        // SAFETY: likewise for its addresses.
        let dense =
            |address, dtype, rows, cols| unsafe { Cells::dense(address, dtype, rows, cols) };
        let (input, output, positions) =
            (cells(call.input), cells(call.output), cells(call.positions));
        let weights = call.weights.map(|weights| dense(weights, DType::F32, tokens, slots));

        let mut faults = Faults::NONE;
        for token in 0..tokens {
            for slot in 0..slots {
                let row = positions.integer(token, slot);
                let row = in_range(row, output.rows(), Faults::BAD_POSITION, &mut faults);
                let Some(row) = row else { continue };
                let weight = weights.map(|weights| weights.float(token, slot));
                let value = |col| input.float(token, col) * weight.unwrap_or(1.0);
                if let Scales::Quantize { format, output: scales, layout } = call.scales {
                    quantize(value, format, output, cells(scales), layout, row);
                    continue;
                }
                for col in 0..output.cols() {
                    match weight {
                        Some(_) => output.set_float(row, col, value(col)),
                        None => output.set_integer(row, col, input.integer(token, col)),
                    }
                }
                if let Scales::Carry { input, output, column_major } = call.scales {
                    for col in 0..input.cols {
                        let (i, j) = if column_major { (col, row) } else { (row, col) };
                        cells(output).set_integer(i, j, cells(input).integer(token, col));
                    }
                }
            }
        }
        // SAFETY: the caller vouches for the status word.
        unsafe { host::report(call.status, faults) };
        Ok(())
    }

    unsafe fn combine(&self, _: RawStream, call: &CombineCall) -> Result<()> {
        let (tokens, slots) = (call.assignments.ids.rows, call.assignments.ids.cols);
        // SAFETY: the caller vouches for every matrix of the call.
        let (targets, cells) =
            unsafe { (Targets::of(call.assignments), |matrix| Cells::of(matrix)) };
        // SAFETY: likewise for its addresses.
        let dense =
            |address, dtype, rows, cols| unsafe { Cells::dense(address, dtype, rows, cols) };
        let (rows, output) = (cells(call.rows), cells(call.output));
        let weights = dense(call.weights, DType::F32, tokens, slots);
        let positions = call.positions.map(|at| dense(at, DType::I32, tokens, slots));
        let poisoned = call.poison.is_some_and(|at| dense(at, DType::U32, 1, 1).integer(0, 0) != 0);

        let mut faults = Faults::NONE;
        for token in 0..tokens {
            if poisoned {
                (0..output.cols()).for_each(|col| output.set_float(token, col, f32::NAN));
                continue;
            }
            // A weight, and the matrix and row that it multiplies.
            let mut terms = [None; MAX_TOP_K + MAX_SHARED_EXPERTS + 1];
            for (slot, term) in terms[..slots].iter_mut().enumerate() {
                let weight = weights.float(token, slot);
                *term = match targets.get(token, slot, &mut faults) {
                    Target::Expert { local: Some(_), .. } => {
                        let own_row = (token * slots + slot) as i64;
                        let row = positions.map_or(own_row, |at| at.integer(token, slot));
                        let row = in_range(row, rows.rows(), Faults::BAD_POSITION, &mut faults);
                        row.map(|row| (if call.weights_applied { 1.0 } else { weight }, rows, row))
                    }
                    Target::Identity => call.identity.map(|input| (weight, cells(input), token)),
                    _ => None,
                };
            }
            let gate = call.shared_gate.map_or(1.0, |gate| sigmoid(cells(gate).float(0, token)));
            terms[slots] = call.shared.map(|shared| (gate, cells(shared), token));
            for col in 0..output.cols() {
                let sum = terms[..=slots].iter().flatten().fold(0.0, |sum, (weight, from, row)| {
                    weight.mul_add(from.float(*row, col), sum)
                });
                output.set_float(token, col, sum);
            }
        }
        // SAFETY: the caller vouches for the status word.
        unsafe { host::report(call.status, faults) };
        Ok(())
    }
}

fn quantize(
    value: impl Fn(usize) -> f32,
    format: Format,
    output: Cells,
    scales: Cells,
    layout: ScaleLayout,
    row: usize,
) {
    let place = |col| if layout.is_column_major() { (col, row) } else { (row, col) };
    let mut exponents = 0;
    for (group, start) in (0..output.cols()).step_by(GROUP).enumerate() {
        let mut values = [0.0; GROUP];
        let values = &mut values[..GROUP.min(output.cols() - start)];
        for (i, slot) in values.iter_mut().enumerate() {
            *slot = value(start + i);
        }
        let mut scale = format.scale(values);
        if layout.is_ue8m0() {
            let exponent = fp8::ue8m0(scale);
            scale = fp8::from_ue8m0(exponent);
            let earlier = if group % 4 == 0 { 0 } else { exponents };
            exponents = earlier | i64::from(exponent) << (8 * (group % 4));
            let (i, j) = place(group / 4);
            scales.set_integer(i, j, exponents);
        } else {
            let (i, j) = place(group);
            scales.set_float(i, j, scale);
        }
        for (i, x) in values.iter().enumerate() {
            output.set_integer(row, start + i, format.encode(x * (1.0 / scale)).into());
        }
    }
}
