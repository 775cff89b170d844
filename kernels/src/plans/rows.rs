use moeity_core::fp8::Format;
use moeity_core::ops::{CombineCall, Matrix, PermuteCall, Permuting, RawStream, Scales};
use moeity_core::{Result, ScaleLayout};

use super::{Grid, Launcher};
use crate::Family;
use crate::arguments::{CombineArgs, Fp8, PermuteArgs, ScaleRows, Tiling};
use crate::constants::{COPY_DEPTH, ITEM_BYTES, NONE, type_code};
use crate::twin::Pointer;

pub(super) const THREADS: usize = 256;
/// Several times what can be resident, so that the last blocks leave little of the device idle.
const BLOCKS_PER_PROCESSOR: usize = 32;
/// Bytes that a lane copies in one pass.
const COPY_PASS: usize = 16 * COPY_DEPTH;

/// What a column of a row is, how many a lane takes at a time, and how many make whole accesses.
pub(super) fn columns_of(rows: &Matrix, as_floats: bool) -> (usize, usize, usize) {
    if as_floats { (rows.cols, 8, 8) } else { (rows.row_bytes(), COPY_PASS, 16) }
}

/// Whether every row starts on 16 bytes.
pub(super) fn is_aligned(matrix: &Matrix) -> bool {
    let stride = if matrix.rows > 1 { matrix.stride * matrix.dtype.size() } else { 0 };
    matrix.address.0.is_multiple_of(16) && stride.is_multiple_of(16)
}

pub(super) fn fp8(format: Format, layout: ScaleLayout) -> Fp8 {
    Fp8 {
        target: format.target(),
        bias: format.bias(),
        largest: format.largest().into(),
        has_negative_zero: format == Format::Fn,
        scales_are_exponents: layout.is_ue8m0(),
    }
}

impl Launcher {
    /// Shares a matrix among waves, whose lanes take `pass` columns at a time. A few rows are cut
    /// finely, to use the whole device; many are not, since each piece looks its row up again.
    pub(super) fn tile(
        &self,
        rows: usize,
        columns: usize,
        pass: usize,
        most_blocks: usize,
    ) -> (Tiling, Grid) {
        let block_waves = THREADS / self.lanes;
        // There is always a row's share of work, for a launch that only meets its peers.
        let (waves, rows) = (most_blocks * block_waves, rows.max(1));
        let passes = columns.div_ceil(pass * self.lanes);
        let span = passes.div_ceil((waves / rows).clamp(1, passes)) * pass * self.lanes;
        let pieces = columns.div_ceil(span);
        let rows = rows.div_ceil(rows.div_ceil((waves / pieces).max(1)));
        let tiling = Tiling { rows: rows as u32, pieces: pieces as u32, span: span as u32 };
        let blocks = (rows * pieces).div_ceil(block_waves);
        (tiling, Grid { blocks, threads: THREADS, shared_bytes: 0 })
    }

    pub(super) fn plan_combine(
        &self,
        call: &CombineCall,
        most_blocks: usize,
    ) -> (CombineArgs, Grid) {
        let output = call.output;
        let (tiling, grid) = self.tile(output.rows, output.cols, 8, most_blocks);
        let matrices = [Some(call.rows), call.identity, call.shared, Some(output)];
        let is_alike =
            [call.identity, call.shared].iter().flatten().all(|it| it.dtype == call.rows.dtype);
        let argument = CombineArgs {
            assignments: call.assignments.into(),
            rows: call.rows.into(),
            identity: call.identity.into(),
            shared: call.shared.into(),
            output: output.into(),
            shared_gate: call.shared_gate.into(),
            weights: Pointer::to(call.weights, output.rows),
            positions: call.positions.into(),
            poison: call.poison.into(),
            status: call.status.into(),
            tiling,
            columns: output.cols as u32,
            term_type: if is_alike { type_code(call.rows.dtype) } else { NONE },
            weights_applied: call.weights_applied,
            is_wide: matrices.iter().flatten().all(is_aligned) && output.cols.is_multiple_of(8),
        };
        (argument, self.with_lists(grid, call.assignments.ids.cols + 1))
    }

    /// The most blocks of a kernel that moves rows and waits for nobody.
    pub(super) fn most_blocks(&self) -> usize {
        self.processors * BLOCKS_PER_PROCESSOR
    }

    /// Adds room for each wave's list of `rows` rows.
    pub(super) fn with_lists(&self, grid: Grid, rows: usize) -> Grid {
        Grid { shared_bytes: grid.threads / self.lanes * rows * ITEM_BYTES, ..grid }
    }
}

impl Permuting for Launcher {
    unsafe fn permute(&self, stream: RawStream, call: &PermuteCall) -> Result<()> {
        let &PermuteCall { input, output, positions, .. } = call;
        let (kernel, (columns, pass, whole)) = match call.scales {
            Scales::Quantize { .. } => (Family::Quantize.kernel(), (input.cols, 16, 16)),
            _ => (Family::Permute.kernel(), columns_of(&input, call.weights.is_some())),
        };
        let (tiling, grid) = self.tile(positions.rows, columns, pass, self.most_blocks());
        let mut argument = PermuteArgs {
            input: input.into(),
            output: output.into(),
            positions: positions.address.into(),
            weights: call.weights.into(),
            status: call.status.into(),
            tiling,
            slots: positions.cols as u32,
            columns: columns as u32,
            is_wide: is_aligned(&input) && is_aligned(&output) && columns.is_multiple_of(whole),
            ..PermuteArgs::default()
        };
        match call.scales {
            Scales::None => {}
            Scales::Carry { input, output, column_major } => {
                argument.input_scales = input.into();
                argument.scales = ScaleRows::new(output, input.cols, column_major);
            }
            Scales::Quantize { format, output, layout } => {
                argument.scales = ScaleRows::new(output, 0, layout.is_column_major());
                argument.format = fp8(format, layout);
            }
        }
        // SAFETY: the kernel stays within the call's matrices, for which the caller vouches.
        unsafe { self.launch(stream, kernel, self.with_lists(grid, positions.cols), &argument) }
    }

    unsafe fn combine(&self, stream: RawStream, call: &CombineCall) -> Result<()> {
        let (argument, grid) = self.plan_combine(call, self.most_blocks());
        // SAFETY: the kernel stays within the call's matrices, for which the caller vouches.
        unsafe { self.launch(stream, Family::Combine.kernel(), grid, &argument) }
    }
}
