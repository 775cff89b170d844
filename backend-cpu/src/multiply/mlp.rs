//! The bundled experts, in batches that fit the caches.
//!
//! A *panel* is some rows of one expert, which meet each of its weights once. A batch of panels is
//! packed, taken through gate and up, packed again, and taken through down. The threads share each
//! of the four.

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::DType;
use moeity_core::ops::{Address, Matrix, MlpCall, MlpEntry, MlpShape, Product};

use super::fp8_rows::Fp8Row;
use super::packing::{Packed, Row};
use super::{PANEL_ROWS, STRIP, TileKernels, product};
use crate::simd::{LINE, Simd};
use crate::{Tuned, filled, rows};

const BATCH_ROWS: usize = 256;
/// With up to so many in a panel, the memory limits a product and not the arithmetic.
const FEW_ROWS: usize = 8;
/// A panel's packed rows should stay in the second-level cache while its weights stream by.
const PANEL_BYTES: usize = 400 << 10;

/// Where a batch has its rows in the scratch.
struct Scratch {
    /// `None` if there is no gate, or if it reads what the up projection does.
    for_gate: Option<Packed>,
    for_up: Packed,
    inner: Matrix,
    for_down: Packed,
    bytes: usize,
}

impl Scratch {
    fn new(tiles: &TileKernels, shape: &MlpShape, rows: usize, start: Address) -> Self {
        let (rows, mut bytes) = (rows.min(BATCH_ROWS), 0);
        let mut take = |row_bytes: usize| {
            let address = start.offset(bytes);
            bytes += (rows * row_bytes).next_multiple_of(LINE);
            address
        };
        let stride = shape.intermediate.next_multiple_of(LINE / 4);
        let inner = Matrix::dense(take(4 * stride), DType::F32, rows, stride);
        let form = |product: Product, cols| (tiles.packing(product, cols), product.1);
        let mut packed = |product, cols| {
            let (packing, precision) = form(product, cols);
            Packed { packing, precision, address: take(packing.row_bytes(cols)), rows, cols }
        };
        let gate =
            shape.gate.filter(|&gate| form(gate, shape.hidden) != form(shape.up, shape.hidden));
        let for_gate = gate.map(|gate| packed(gate, shape.hidden));
        let for_up = packed(shape.up, shape.hidden);
        let for_down = packed(shape.down, shape.intermediate);
        Self { for_gate, for_up, inner, for_down, bytes }
    }

    fn panel_rows(&self) -> usize {
        let bytes = |packed: Packed| packed.packing.row_bytes(packed.cols);
        let first = bytes(self.for_up) + self.for_gate.map_or(0, bytes);
        (PANEL_BYTES / first.max(bytes(self.for_down))).clamp(8, PANEL_ROWS) / 4 * 4
    }
}

pub fn scratch_bytes(tiles: &TileKernels, shape: &MlpShape, rows: usize) -> usize {
    Scratch::new(tiles, shape, rows, Address(0)).bytes
}

#[derive(Clone, Copy, Default)]
struct Panel {
    expert: usize,
    /// The first row, in the call and in the scratch.
    row: usize,
    place: usize,
    rows: usize,
}

impl Panel {
    /// The row and the outputs of each run of a strip's products.
    fn places(&self, strip: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        product::runs(strip).flat_map(|run| (0..self.rows).map(move |row| (row, run.clone())))
    }

    /// Its part of a batch's packed rows.
    fn of(&self, batch: &Packed) -> Packed {
        let address = batch.address.offset(self.place * batch.packing.row_bytes(batch.cols));
        Packed { address, rows: self.rows, ..*batch }
    }
}

/// # Safety
///
/// The call is valid.
pub unsafe fn run<S: Simd>(cpu: &Tuned<S>, call: &MlpCall) {
    let (experts, rows) = (call.shape.experts, call.output.rows);
    let batch =
        Batch { cpu, call, scratch: Scratch::new(&cpu.tiles, &call.shape, rows, call.scratch) };
    let most = batch.scratch.panel_rows();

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
            if place + rows > batch.scratch.inner.rows {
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
    scratch: Scratch,
}

#[repr(align(64))]
struct Products([MaybeUninit<[f32; STRIP]>; PANEL_ROWS]);

#[expect(unsafe_op_in_unsafe_fn, reason = "each stays within its panel's rows and its own columns")]
impl<S: Simd> Batch<'_, S> {
    /// The call is valid, and the panels are apart and within its rows and the scratch.
    unsafe fn run(&self, panels: &[Panel]) {
        let (shape, Scratch { for_gate, for_up, inner, for_down, .. }) =
            (&self.call.shape, &self.scratch);
        for packed in for_gate.iter().chain([for_up]) {
            self.pack(panels, packed, &|panel, row| self.input(panel.row + row));
        }
        self.for_each_strip(panels, shape.intermediate, &|panel, strip| self.inner(panel, strip));
        self.pack(panels, for_down, &|panel, row| Row {
            address: Some(inner.row(panel.place + row)),
            dtype: DType::F32,
            weight: None,
            fp8: None,
        });
        self.for_each_strip(panels, shape.hidden, &|panel, strip| self.down(panel, strip));
    }

    unsafe fn input(&self, row: usize) -> Row {
        let MlpCall { input, gather, scales, .. } = *self.call;
        let word = |at: Address| at.pointer::<u32>().add(row).read();
        let token = gather.map_or(row, |it| word(it.indices) as usize / it.ids_per_token);
        let address = (token < input.rows).then(|| input.row(token));
        let weight = address.and(gather).and_then(|it| it.weights).map(word).map(f32::from_bits);
        let fp8 = scales.map(|scales| Fp8Row::new(input.dtype, scales, token));
        Row { address, dtype: input.dtype, weight, fp8 }
    }

    unsafe fn pack(
        &self,
        panels: &[Panel],
        batch: &Packed,
        source: &(dyn Fn(&Panel, usize) -> Row + Sync),
    ) {
        let (simd, rows) = (self.cpu.simd, panels.last().map_or(0, |last| last.place + last.rows));
        self.cpu.pool.share(panels.len(), rows / panels.len().max(1) * 4 * batch.cols, &|some| {
            simd.run(
                #[inline(always)]
                || {
                    for panel in &panels[some] {
                        for row in 0..panel.rows {
                            panel.of(batch).write(simd, row, source(panel, row));
                        }
                    }
                },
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
        let (shape, pool) = (&self.call.shape, &self.cpu.pool);
        // Few rows are bound by memory, whose prefetching starts anew with each strip.
        let rows = panels.iter().map(|panel| panel.rows).max().unwrap_or(1);
        let spare = panels.len() * outputs.div_ceil(STRIP) / (2 * pool.threads());
        let runs = if rows <= FEW_ROWS { (PANEL_ROWS / rows).min(spare).max(1) } else { 1 };
        let width = outputs.div_ceil(outputs.div_ceil(runs * STRIP)).next_multiple_of(STRIP);
        let strips = outputs.div_ceil(width);
        let (values, format) = (shape.hidden * shape.intermediate / strips, shape.up.0.format);
        let bytes = values / format.block_values() * format.block_bytes();
        pool.share(panels.len() * strips, bytes, &|items| {
            for item in items {
                let start = item % strips * width;
                work(&panels[item / strips], start..outputs.min(start + width));
            }
        });
    }

    unsafe fn inner(&self, panel: &Panel, strip: Range<usize>) {
        let (shape, Scratch { for_gate, for_up, inner, .. }) = (&self.call.shape, &self.scratch);
        let (gates, ups) = (&mut Products::new(), &mut Products::new());
        let gates = shape.gate.as_ref().map(|gate| {
            self.multiply(
                panel,
                (0, gate),
                strip.clone(),
                for_gate.as_ref().unwrap_or(for_up),
                gates,
            )
        });
        let ups = self.multiply(panel, (1, &shape.up), strip.clone(), for_up, ups);
        let (values, ups) = match gates {
            Some(gates) => (gates, Some(ups.as_flattened())),
            None => (ups, None),
        };
        product::activate(self.cpu.simd, shape.activation, values.as_flattened_mut(), ups);
        for ((row, run), values) in panel.places(strip).zip(values) {
            let to = inner.row(panel.place + row).offset(4 * run.start);
            to.slice_mut(run.len()).copy_from_slice(&values[..run.len()]);
        }
    }

    unsafe fn down(&self, panel: &Panel, strip: Range<usize>) {
        let (simd, output, memory) = (self.cpu.simd, self.call.output, &mut Products::new());
        let down = (2, &self.call.shape.down);
        let products = self.multiply(panel, down, strip.clone(), &self.scratch.for_down, memory);
        simd.run(
            #[inline(always)]
            || {
                for ((row, run), products) in panel.places(strip).zip(products) {
                    let to = output.row(panel.row + row).offset(run.start * output.dtype.size());
                    rows::narrow(simd, &products[..run.len()], to, output.dtype);
                }
            },
        );
    }

    /// Each of the panel's packed rows times each of a strip of outputs, of the entry at `index`.
    unsafe fn multiply<'p>(
        &self,
        panel: &Panel,
        (index, (kind, _)): (usize, &Product),
        strip: Range<usize>,
        batch: &Packed,
        memory: &'p mut Products,
    ) -> &'p mut [[f32; STRIP]] {
        let entry =
            &self.call.table.slice::<MlpEntry>(self.call.shape.experts)[panel.expert][index];
        let products =
            filled(&mut memory.0, strip.len().div_ceil(STRIP) * panel.rows, [0.0; STRIP]);
        product::multiply(self.cpu, (kind, entry), strip, &panel.of(batch), products);
        products
    }
}

impl Products {
    #[inline(always)]
    fn new() -> Self {
        Self([MaybeUninit::uninit(); _])
    }
}
