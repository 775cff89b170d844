use moeity_core::ops::{Matrix, MlpCall, MlpShape, Multiplying, ProjectCall, RawStream};
use moeity_core::{Activation, DType, Error, Precision, Result};

use super::{Grid, Launcher};
use crate::arguments::{MlpArgs, ProjectArgs};
use crate::constants::{TEAM, TILE_ROWS, type_code};
use crate::{Family, Kernel};

const THREADS: usize = 256;
/// About what is resident. More would only repeat the walk over the experts.
const BLOCKS_PER_PROCESSOR: usize = 4;

/// The weights' type, if the kernels can run that shape.
fn weight_type(shape: &MlpShape) -> Result<DType> {
    let is_plain = shape.products().all(|(kind, precision)| {
        let is_float = kind.format.float_type().is_some() && precision == Precision::F32;
        is_float && !kind.is_transposed && kind.bias_type.is_none()
    });
    let is_swiglu = shape.gate.is_some() && shape.activation == Activation::Silu;
    let reason = "need a CPU backend: a GPU runs only SwiGLU in f32 precision, over [N, K] floats with no bias";
    let dtype = shape.up.0.format.float_type().filter(|_| is_plain && is_swiglu);
    dtype.ok_or_else(|| Error::invalid("experts", reason))
}

pub(super) fn kernels_for(shape: &MlpShape) -> Result<Vec<Kernel>> {
    weight_type(shape).map(|_| vec![Family::GateAndUp.kernel(), Family::Down.kernel()])
}

impl Launcher {
    /// A grid for at most `items` products of a pair of weight rows and a tile of input rows.
    fn grid_for_products(&self, items: usize) -> Grid {
        let blocks = items.div_ceil(THREADS / TEAM).min(self.processors * BLOCKS_PER_PROCESSOR);
        Grid { blocks, threads: THREADS, shared_bytes: 0 }
    }
}

impl Multiplying for Launcher {
    unsafe fn project(&self, stream: RawStream, call: &ProjectCall) -> Result<()> {
        let argument = ProjectArgs {
            input: call.input.into(),
            weight: call.weight.into(),
            output: call.output.into(),
            bias: call.bias.into(),
            hidden: call.input.cols as u32,
        };
        let items = call.input.rows.div_ceil(TILE_ROWS) * call.weight.rows.div_ceil(2);
        // SAFETY: the kernel stays within the call's matrices, for which the caller vouches.
        unsafe {
            self.launch(stream, Family::Project.kernel(), self.grid_for_products(items), &argument)
        }
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, rows: usize) -> usize {
        rows * shape.intermediate * size_of::<f32>()
    }

    fn mlp_can_gather(&self, _: &MlpShape) -> bool {
        false
    }

    unsafe fn gated_mlp(&self, stream: RawStream, call: &MlpCall) -> Result<()> {
        let (MlpShape { experts, hidden, intermediate, .. }, rows) = (call.shape, call.input.rows);
        let argument = MlpArgs {
            input: call.input.into(),
            inner: Matrix::dense(call.scratch, DType::F32, rows, intermediate).into(),
            output: call.output.into(),
            table: call.table.into(),
            offsets: call.segments.map(|segments| segments.offsets).into(),
            counts: call.segments.map(|segments| segments.counts).into(),
            experts: experts as u32,
            hidden: hidden as u32,
            intermediate: intermediate as u32,
            weight_type: type_code(weight_type(&call.shape)?),
            up_row: call.shape.up.0.first_row as u32,
            row_step: call.shape.up.0.row_step as u32,
        };
        let tiles = rows.min(rows / TILE_ROWS + experts);
        let first = self.grid_for_products(tiles * intermediate);
        let second = self.grid_for_products(tiles * hidden.div_ceil(2));
        // SAFETY: the kernels stay within the call's matrices, for which the caller vouches.
        unsafe {
            self.launch(stream, Family::GateAndUp.kernel(), first, &argument)?;
            self.launch(stream, Family::Down.kernel(), second, &argument)
        }
    }
}
