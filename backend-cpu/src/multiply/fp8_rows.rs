//! From an input row of FP8 and its scales to f32.

use moeity_core::DType;
use moeity_core::fp8::{Format, GROUP};
use moeity_core::ops::InputScales;

/// The value of each code, in `Fn` and in `Fnuz`.
static VALUES: [[f32; 256]; 2] = [values(Format::Fn), values(Format::Fnuz)];

const fn values(format: Format) -> [f32; 256] {
    let (mut values, mut code) = ([0.0; 256], 0);
    while code < 256 {
        values[code] = format.decode(code as u8);
        code += 1;
    }
    values
}

#[derive(Clone, Copy)]
pub struct Fp8Row {
    values: &'static [f32; 256],
    scales: InputScales,
    row: usize,
}

impl Fp8Row {
    pub fn new(dtype: DType, scales: InputScales, row: usize) -> Self {
        Self { values: &VALUES[usize::from(dtype == DType::F8E4M3Fnuz)], scales, row }
    }

    /// Decodes the `codes` from column `start`, which begins a group.
    ///
    /// # Safety
    ///
    /// The scales are host memory, and cover those columns of the row.
    pub unsafe fn decode(&self, codes: &[u8], start: usize, to: &mut [f32]) {
        for (group, (codes, to)) in codes.chunks(GROUP).zip(to.chunks_mut(GROUP)).enumerate() {
            // SAFETY: the caller's promise.
            let scale = unsafe { self.scales.get(self.row, start / GROUP + group) };
            for (to, &code) in to.iter_mut().zip(codes) {
                *to = self.values[usize::from(code)] * scale;
            }
        }
    }
}
