//! The gated MLP, in batches that fit the caches.
//!
//! A *panel* is some rows of one expert, which meet each of its weights once. A batch of panels is
//! packed, taken through gate and up, and then through down; the threads share each of the three.

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::DType;
use moeity_core::math::sigmoid;
use moeity_core::ops::{Address, Matrix, MlpCall, MlpEntry, MlpShape};

use super::dots::{self, Sums, packed_stride};
use super::{STRIP, panel};
use crate::simd::Simd;
use crate::{Tuned, filled, rows};

const BATCH_ROWS: usize = 256;
/// A panel's packed rows should stay in the second-level cache while its weights stream by.
const PANEL_BYTES: usize = 400 << 10;

/// Up to so many rows, widening their weights first costs more than it saves.
const FEW_ROWS: usize = 6;

pub fn scratch_bytes(shape: &MlpShape, rows: usize) -> usize {
    4 * rows.min(BATCH_ROWS) * (packed_stride(shape.hidden) + packed_stride(shape.intermediate))
}

#[derive(Clone, Copy, Default)]
struct Panel {
    expert: usize,
    /// The first row, in the call and in the scratch.
    row: usize,
    place: usize,
    rows: usize,
}

/// # Safety
///
/// The call is valid.
pub unsafe fn run<S: Simd>(cpu: &Tuned<S>, call: &MlpCall) {
    let (MlpShape { experts, hidden, intermediate, .. }, rows) = (call.shape, call.input.rows);
    let packed = |at, cols| Matrix {
        stride: packed_stride(cols),
        ..Matrix::dense(at, DType::F32, rows.min(BATCH_ROWS), cols)
    };
    let inputs = packed(call.scratch, hidden);
    let batch = Batch { cpu, call, inputs, inner: packed(inputs.row(inputs.rows), intermediate) };
    let most = (PANEL_BYTES / (4 * hidden.max(intermediate))).clamp(8, panel::ROWS) / 4 * 4;

    let mut panels = [Panel::default(); BATCH_ROWS];
    let (mut count, mut place, mut end) = (0, 0, 0);
    for expert in 0..experts {
        // SAFETY: the caller vouches for one word of each for every expert.
        let word = |at: Address| unsafe { at.slice::<u32>(experts) }[expert] as usize;
        let (start, len) =
            call.segments.map_or((0, rows), |it| (word(it.offsets), word(it.counts)));
        if len == 0 {
            continue;
        }
        // Segments that overlap are cut, so that no two threads write one row.
        let start = start.clamp(end, rows);
        end = start.saturating_add(len).min(rows);
        let each = (end - start).div_ceil((end - start).div_ceil(most).max(1)).next_multiple_of(4);
        for row in (start..end).step_by(each.max(1)) {
            let rows = each.min(end - row);
            if place + rows > inputs.rows {
                // SAFETY: the caller's promise, and the panels are apart and within the scratch.
                unsafe { batch.run(&panels[..count]) };
                (count, place) = (0, 0);
            }
            panels[count] = Panel { expert, row, place, rows };
            (count, place) = (count + 1, place + rows);
        }
    }
    // SAFETY: as above.
    unsafe { batch.run(&panels[..count]) };
}

struct Batch<'a, S> {
    cpu: &'a Tuned<S>,
    call: &'a MlpCall,
    inputs: Matrix,
    inner: Matrix,
}

type Products = [MaybeUninit<[f32; STRIP]>; panel::ROWS];

#[expect(unsafe_op_in_unsafe_fn, reason = "each stays within its panel's rows and its own columns")]
impl<S: Simd> Batch<'_, S> {
    /// The call is valid, and the panels are apart and within its rows and the scratch.
    unsafe fn run(&self, panels: &[Panel]) {
        let (&Tuned { simd, ref pool, .. }, input, shape) =
            (self.cpu, self.call.input, self.call.shape);
        let rows = panels.last().map_or(0, |last| last.place + last.rows);
        pool.share(panels.len(), rows / panels.len().max(1) * 4 * shape.hidden, &|some| {
            simd.run(
                #[inline(always)]
                || {
                    for panel in &panels[some] {
                        for i in 0..panel.rows {
                            let (from, to) = (
                                (input.row(panel.row + i), input.dtype),
                                (&self.inputs, panel.place + i),
                            );
                            dots::pack(simd, from, to, 0..shape.hidden, shape.dtype);
                        }
                    }
                },
            );
        });
        self.for_each_strip(panels, shape.intermediate, &|panel, strip| {
            simd.run(
                #[inline(always)]
                || self.gate_and_up(panel, strip),
            );
        });
        self.for_each_strip(panels, shape.hidden, &|panel, strip| {
            simd.run(
                #[inline(always)]
                || self.down(panel, strip),
            );
        });
    }

    /// Neighbouring strips go to one thread where there are enough, as its prefetches run on.
    fn for_each_strip(
        &self,
        panels: &[Panel],
        outputs: usize,
        work: &(dyn Fn(&Panel, Range<usize>) + Sync),
    ) {
        let (strips, shape) = (outputs.div_ceil(STRIP), self.call.shape);
        let bytes = shape.hidden * shape.intermediate / strips * shape.dtype.size();
        self.cpu.pool.share(panels.len() * strips, bytes, &|items| {
            for item in items {
                let start = item % strips * STRIP;
                work(&panels[item / strips], start..outputs.min(start + STRIP));
            }
        });
    }

    #[inline(always)]
    unsafe fn weights(&self, panel: &Panel) -> [Matrix; 3] {
        self.call.table.slice::<MlpEntry>(self.call.shape.experts)[panel.expert]
            .matrices(&self.call.shape)
    }

    #[inline(always)]
    unsafe fn gate_and_up(&self, panel: &Panel, strip: Range<usize>) {
        let [gate, up, _] = self.weights(panel);
        let [gates, ups]: &mut [Products; 2] = &mut [[MaybeUninit::uninit(); _]; _];
        let gates = self.multiply(&gate, strip.clone(), &self.inputs, panel, gates);
        let ups = self.multiply(&up, strip.clone(), &self.inputs, panel, ups);
        for (i, (gates, ups)) in gates.iter_mut().zip(ups).enumerate() {
            for (gate, up) in gates.iter_mut().zip(ups) {
                *gate = *gate * sigmoid(*gate) * *up;
            }
            let (from, to) =
                ((Address::of(gates.as_ptr()), DType::F32), (&self.inner, panel.place + i));
            dots::pack(self.cpu.simd, from, to, strip.clone(), gate.dtype);
        }
    }

    #[inline(always)]
    unsafe fn down(&self, panel: &Panel, strip: Range<usize>) {
        let ([_, _, down], output) = (self.weights(panel), self.call.output);
        let memory = &mut [MaybeUninit::uninit(); _];
        for (i, products) in
            self.multiply(&down, strip.clone(), &self.inner, panel, memory).iter().enumerate()
        {
            let to = output.row(panel.row + i).offset(strip.start * output.dtype.size());
            rows::narrow(self.cpu.simd, &products[..strip.len()], to, output.dtype);
        }
    }

    /// Each of the panel's packed rows times each of a strip of weight rows.
    #[inline(always)]
    unsafe fn multiply<'p>(
        &self,
        weights: &Matrix,
        strip: Range<usize>,
        packed: &Matrix,
        panel: &Panel,
        memory: &'p mut Products,
    ) -> &'p mut [[f32; STRIP]] {
        let (products, (width, height)) = (filled(memory, panel.rows, [0.0; STRIP]), S::TILE);
        if panel.rows > FEW_ROWS {
            let inputs = Matrix { address: packed.row(panel.place), rows: panel.rows, ..*packed };
            panel::multiply(self.cpu.simd, weights, strip, &inputs, products);
            return products;
        }
        // A tile's rows lie far apart, so that each continues a long stream of memory. The
        // hardware's prefetcher keeps more lines on their way than a core's own loads can.
        let gap = strip.len().div_ceil(width);
        for column in 0..gap {
            let weights = Matrix {
                address: weights.row(strip.start + column),
                stride: gap * weights.stride,
                rows: (strip.len() - column).div_ceil(gap),
                ..*weights
            };
            for (tile, products) in products.chunks_mut(height).enumerate() {
                let inputs = Matrix {
                    address: packed.row(panel.place + tile * height),
                    rows: products.len(),
                    ..*packed
                };
                let mut sums = Sums::ZERO;
                dots::accumulate(self.cpu.simd, &weights, 0, 0..weights.cols, &inputs, &mut sums);
                for (products, sums) in products.iter_mut().zip(&sums.0) {
                    let totals = self.cpu.simd.fold_each(sums);
                    for weight in 0..width {
                        products[column + weight * gap] = totals[weight];
                    }
                }
            }
        }
        products
    }
}
