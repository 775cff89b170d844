use super::{Cells, Reference};
use crate::math::sigmoid;
use crate::ops::{MlpCall, MlpEntry, MlpShape, Multiplying, ProjectCall, RawStream};
use crate::{DType, Result};

impl Multiplying for Reference {
    unsafe fn project(&self, _: RawStream, call: &ProjectCall) -> Result<()> {
        // SAFETY: the caller vouches for every matrix of the call.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        let (input, weight, output) = (cells(call.input), cells(call.weight), cells(call.output));
        for token in 0..output.rows() {
            for col in 0..output.cols() {
                let bias = call.bias.map_or(0.0, |bias| cells(bias).float(0, col));
                output.set_float(token, col, dot(input, token, weight, col) + bias);
            }
        }
        Ok(())
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, _: usize) -> usize {
        shape.intermediate * size_of::<f32>()
    }

    unsafe fn gated_mlp(&self, _: RawStream, call: &MlpCall) -> Result<()> {
        let MlpShape { experts, hidden, intermediate, .. } = call.shape;
        // SAFETY: the caller vouches for every matrix of the call and of its table.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        // SAFETY: likewise for its addresses.
        let (table, inner) = unsafe {
            let inner = Cells::dense(call.scratch, DType::F32, 1, intermediate);
            (call.table.slice::<MlpEntry>(experts), inner)
        };
        let (input, output) = (cells(call.input), cells(call.output));
        for (expert, entry) in table.iter().enumerate() {
            let [gate, up, down] = entry.matrices(&call.shape).map(cells);
            let (start, count) = call.segments.map_or((0, input.rows()), |segments| {
                // SAFETY: the caller vouches for one word of each for every expert.
                let word = |at: crate::ops::Address| unsafe { at.slice::<u32>(experts) }[expert];
                (word(segments.offsets) as usize, word(segments.counts) as usize)
            });
            for row in (start..input.rows()).take(count) {
                for i in 0..intermediate {
                    let gated = dot(input, row, gate, i);
                    inner.set_float(0, i, gated * sigmoid(gated) * dot(input, row, up, i));
                }
                for col in 0..hidden {
                    output.set_float(row, col, dot(inner, 0, down, col));
                }
            }
        }
        Ok(())
    }
}

fn dot(a: Cells, a_row: usize, b: Cells, b_row: usize) -> f32 {
    (0..a.cols()).fold(0.0, |sum, col| sum + a.float(a_row, col) * b.float(b_row, col))
}
