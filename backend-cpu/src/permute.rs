//! Copying tokens to their rows.

use std::ops::Range;

use moeity_core::fp8::{self, Format, GROUP, MIN_AMAX};
use moeity_core::ops::{Address, CombineCall, Matrix, PermuteCall, Permuting, RawStream, Scales};
use moeity_core::{Faults, Result, ScaleLayout, host};

use crate::ids::in_range;
use crate::pool::GRAIN;
use crate::rows::{self, STREAMING_BYTES};
use crate::simd::Simd;
use crate::{Tuned, combine};

/// Columns that are converted at a time: those of one word of exponents.
const CHUNK: usize = 4 * GROUP;
/// A narrower strip of a row would waste the memory's bursts.
const STRIP_BYTES: usize = 4096;
/// Consecutive rows that one thread writes.
const BAND: usize = 16;

/// What one thread writes: some columns of every `bands`-th band of rows. Positions may repeat, so
/// threads that shared the tokens out could write the same row.
struct Part {
    columns: Range<usize>,
    band: usize,
    bands: usize,
}

impl<S: Simd> Permuting for Tuned<S> {
    unsafe fn permute(&self, _: RawStream, call: &PermuteCall) -> Result<()> {
        let (cols, bytes) = (call.input.cols, call.positions.elements() * call.output.row_bytes());
        let threads = self.pool.threads().min(bytes / GRAIN).max(1);
        let fits = |strips: &usize| {
            threads.is_multiple_of(*strips) && strips * STRIP_BYTES <= call.input.row_bytes()
        };
        let strips = (1..=threads).rfind(fits).unwrap_or(1);
        let edge = |strip: usize| (cols.div_ceil(CHUNK) * strip / strips * CHUNK).min(cols);
        self.pool.run(threads, &|item| {
            let (strip, band) = (item % strips, item / strips);
            let part =
                Part { columns: edge(strip)..edge(strip + 1), band, bands: threads / strips };
            // SAFETY: the caller's promise, and no two parts write the same bytes.
            self.simd.run(
                #[inline(always)]
                || unsafe { part.write(self.simd, call, bytes > STREAMING_BYTES) },
            );
        });
        Ok(())
    }

    unsafe fn combine(&self, _: RawStream, call: &CombineCall) -> Result<()> {
        let bytes = call.assignments.ids.cols * call.rows.row_bytes();
        self.pool.share(call.output.rows, bytes, &|tokens| {
            // SAFETY: the caller's promise, and each token's output is written by one thread.
            self.simd.run(
                #[inline(always)]
                || unsafe { combine::tokens(self.simd, call, tokens) },
            );
        });
        Ok(())
    }
}

impl Part {
    #[inline(always)]
    unsafe fn write<S: Simd>(&self, simd: S, call: &PermuteCall, streams: bool) {
        let (&PermuteCall { input, output, positions, .. }, mut faults) = (call, Faults::NONE);
        let (start, len, slots) = (self.columns.start, self.columns.len(), positions.cols);
        let mut ours = [(0, 1.0); crate::MAX_SLOTS];
        // SAFETY: the caller vouches for the matrices, and each row is checked.
        unsafe {
            for token in 0..input.rows {
                let mut count = 0;
                for (slot, &position) in positions.row(token).slice::<i32>(slots).iter().enumerate()
                {
                    let row =
                        in_range(position.into(), output.rows, Faults::BAD_POSITION, &mut faults);
                    if let Some(row) =
                        row.filter(|row| self.bands == 1 || row / BAND % self.bands == self.band)
                    {
                        let weight = call
                            .weights
                            .map(|at| at.pointer::<f32>().add(token * slots + slot).read());
                        ours[count] = (row, weight.unwrap_or(1.0));
                        count += 1;
                    }
                }
                if call.weights.is_some() || matches!(call.scales, Scales::Quantize { .. }) {
                    self.convert(simd, call, token, &ours[..count]);
                    continue;
                }
                let size = input.dtype.size();
                for &(row, _) in &ours[..count] {
                    let (from, to) = (input.row(token), output.row(row));
                    rows::copy(
                        simd,
                        from.offset(start * size),
                        to.offset(start * size),
                        len * size,
                        streams,
                    );
                    if let (Scales::Carry { input, output, column_major }, 0) = (call.scales, start)
                    {
                        carry(input.row(token), input.cols, output, row, column_major);
                    }
                }
            }
            simd.end_streaming();
            host::report(call.status, faults);
        }
    }

    /// Weighs or quantises a token, or both, on its way to `targets`.
    #[inline(always)]
    unsafe fn convert<S: Simd>(
        &self,
        simd: S,
        call: &PermuteCall,
        token: usize,
        targets: &[(usize, f32)],
    ) {
        let PermuteCall { input, output, .. } = *call;
        let (mut wide, mut weighed, mut codes) = ([0.0; CHUNK], [0.0; CHUNK], Quantized::EMPTY);
        for start in self.columns.clone().step_by(CHUNK).take_while(|_| !targets.is_empty()) {
            let len = CHUNK.min(self.columns.end - start);
            // SAFETY: the columns are within the token and its rows, and so are their scales.
            unsafe {
                rows::widen(
                    simd,
                    input.row(token).offset(start * input.dtype.size()),
                    input.dtype,
                    &mut wide[..len],
                );
                wide[len..].fill(0.0);
                for (index, &(row, weight)) in targets.iter().enumerate() {
                    let to = output.row(row).offset(start * output.dtype.size());
                    let is_new = index == 0 || call.weights.is_some();
                    if is_new {
                        weighed.iter_mut().zip(&wide).for_each(|(y, x)| *y = x * weight);
                    }
                    let Scales::Quantize { format, output: scales, layout } = call.scales else {
                        rows::narrow(simd, &weighed[..len], to, output.dtype);
                        continue;
                    };
                    if is_new {
                        codes.encode(&weighed, len, format, layout);
                    }
                    to.slice_mut(len).copy_from_slice(&codes.codes[..len]);
                    let span = if layout.is_ue8m0() { CHUNK } else { GROUP };
                    for (i, &word) in codes.scales[..len.div_ceil(span)].iter().enumerate() {
                        scale_at(scales, row, start / span + i, layout.is_column_major())
                            .pointer::<u32>()
                            .write(word);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn scale_at(scales: Matrix, row: usize, col: usize, column_major: bool) -> Address {
    let (major, minor) = if column_major { (col, row) } else { (row, col) };
    scales.row(major).offset(minor * scales.dtype.size())
}

/// # Safety
///
/// `from` holds `cols` scales, and `to` has a place for them in `row`.
#[inline(always)]
unsafe fn carry(from: Address, cols: usize, to: Matrix, row: usize, column_major: bool) {
    let (pieces, bytes) =
        if column_major { (cols, to.dtype.size()) } else { (1, cols * to.dtype.size()) };
    for col in 0..pieces {
        let to = scale_at(to, row, col, column_major).pointer::<u8>();
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from.offset(col * bytes).pointer(), bytes) };
    }
}

struct Quantized {
    codes: [u8; CHUNK],
    /// Four f32, or one word of exponents.
    scales: [u32; CHUNK / GROUP],
}

impl Quantized {
    const EMPTY: Self = Self { codes: [0; _], scales: [0; _] };

    /// `values` from `len` on are zero or not finite, so they change no scale.
    #[inline(always)]
    fn encode(&mut self, values: &[f32; CHUNK], len: usize, format: Format, layout: ScaleLayout) {
        self.scales[0] = 0;
        for group in 0..len.div_ceil(GROUP) {
            let values = &values.as_chunks::<GROUP>().0[group];
            let mut amax = MIN_AMAX.to_bits();
            for value in values {
                let bits = value.abs().to_bits();
                amax = amax.max(if bits < f32::INFINITY.to_bits() { bits } else { 0 });
            }
            let mut scale = f32::from_bits(amax) / format.target();
            if layout.is_ue8m0() {
                self.scales[0] |= u32::from(fp8::ue8m0(scale)) << (8 * group);
                scale = fp8::from_ue8m0(fp8::ue8m0(scale));
            } else {
                self.scales[group] = scale.to_bits();
            }
            let inverse = 1.0 / scale;
            for (code, value) in self.codes.as_chunks_mut::<GROUP>().0[group].iter_mut().zip(values)
            {
                *code = to_fp8(value * inverse, format);
            }
        }
    }
}

/// The nearest code, ties to even, saturating. It has no branch, so it vectorises.
#[inline(always)]
fn to_fp8(x: f32, format: Format) -> u8 {
    let (bits, bias, largest) = (x.abs().to_bits(), format.bias(), u32::from(format.largest()));
    // Adding this leaves a subnormal's code in the low bits, rounded by the hardware.
    let rounder = (127 + 21 - bias) << 23;
    let subnormal = (x.abs() + f32::from_bits(rounder)).to_bits().wrapping_sub(rounder);
    let normal =
        bits.wrapping_sub((127 - bias) << 23).wrapping_add(0x7ffff + (bits >> 20 & 1)) >> 20;
    let code = if bits < (128 - bias) << 23 { subnormal } else { normal.min(largest) };
    let sign = if code != 0 || format == Format::Fn { x.to_bits() >> 24 & 0x80 } else { 0 };
    (if x.is_nan() { largest + 1 } else { code | sign }) as u8
}
