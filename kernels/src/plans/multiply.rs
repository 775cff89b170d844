//! The gate's projection and the bundled experts, as matrix products.

use moeity_core::ops::{Matrix, MlpCall, MlpShape, Multiplying, Product, ProjectCall, RawStream};
use moeity_core::{DType, Error, Precision, Result};

use super::Launcher;
use super::tiles::{Method, Problem};
use crate::Kernel;
use crate::arguments::{Pairing, ProductArgs, Storage, Tokens, WeightEntry};
use crate::constants::type_code;

/// What the products' inputs are rounded to. It is the same for all, once [`Launcher::mlp_kernels`] has agreed.
fn operand_type(shape: &MlpShape) -> DType {
    match shape.up.1 {
        Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        _ => DType::BF16,
    }
}

/// How the gate and up projections are multiplied, and then the down projection.
fn methods(shape: &MlpShape) -> [Method; 2] {
    let dtype = operand_type(shape);
    let is_ready =
        |(kind, _): Product| kind.format.float_type() == Some(dtype) && !kind.is_transposed;
    [is_ready(shape.up) && shape.gate.is_none_or(is_ready), is_ready(shape.down)].map(|is_ready| {
        match dtype {
            DType::F32 => Method::Scalars,
            _ if is_ready => Method::Floats,
            _ => Method::Decoded,
        }
    })
}

/// Inner rows start on 16 bytes.
fn inner_stride(shape: &MlpShape) -> usize {
    shape.intermediate.next_multiple_of(8)
}

impl Launcher {
    /// Refuses what a GPU does not run.
    pub(super) fn mlp_kernels(&self, shape: &MlpShape) -> Result<Vec<Kernel>> {
        let refuse = |reason: String| Err(Error::invalid("precision", reason));
        for (kind, precision) in shape.products() {
            if precision == Precision::Int8 {
                return refuse("is int8, which needs a CPU backend: use bf16 on a GPU".into());
            }
            if precision == Precision::F32 && kind.format.float_type().is_none() {
                return refuse(format!(
                    "is f32, but a GPU multiplies {} weights only in bf16 or f16",
                    kind.format
                ));
            }
        }
        let kernels = methods(shape).map(|method| method.kernels_on(self.target)).concat();
        if kernels.is_empty() {
            let (precision, target) = (shape.up.1, self.target);
            return refuse(format!(
                "is {precision}, which needs the matrix cores that {target} lacks"
            ));
        }
        Ok(kernels)
    }

    /// Fills in the argument's tiles, and launches.
    ///
    /// # Safety
    ///
    /// All that the argument names is valid.
    unsafe fn multiply(
        &self,
        stream: RawStream,
        method: Method,
        tokens: usize,
        argument: ProductArgs,
    ) -> Result<()> {
        let rows_an_output = if argument.pairing == Pairing::Unpaired as u32 { 1 } else { 2 };
        let problem = Problem {
            method,
            experts: argument.experts as usize,
            weight_rows: rows_an_output * argument.outputs as usize,
            rows: argument.output.count as usize,
            tokens,
        };
        let configuration = problem.configure(self.target, self.processors);
        let argument = ProductArgs {
            weight_tiles: configuration.weight_tiles as u32,
            most_token_tiles: configuration.most_token_tiles as u32,
            ..argument
        };
        // SAFETY: the caller's promise, and the kernel stays within the argument's matrices.
        unsafe { self.launch(stream, configuration.kernel, configuration.grid, &argument) }
    }
}

impl Multiplying for Launcher {
    unsafe fn project(&self, stream: RawStream, call: &ProjectCall) -> Result<()> {
        let ProjectCall { input, weight, bias, output, may_use_matrix_cores } = *call;
        let is_tiled = may_use_matrix_cores && crate::Family::Gemm.kernel().exists_on(self.target);
        let (method, dtype) =
            if is_tiled { (Method::Floats, weight.dtype) } else { (Method::Scalars, DType::F32) };
        let argument = ProductArgs {
            tokens: Tokens::new(input, None, None, dtype),
            output: output.into(),
            only_entry: WeightEntry::floats(weight, bias),
            first: Storage::floats(weight.dtype, bias.map(|bias| bias.dtype)),
            experts: 1,
            depth: input.cols as u32,
            outputs: weight.rows as u32,
            weight_rows: weight.rows as u32,
            operand_type: type_code(dtype),
            has_bias: bias.is_some(),
            ..ProductArgs::default()
        };
        // SAFETY: the caller vouches for the call's matrices.
        unsafe { self.multiply(stream, method, input.rows, argument) }
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, rows: usize) -> usize {
        rows * inner_stride(shape) * operand_type(shape).size()
    }

    fn mlp_can_gather(&self, shape: &MlpShape) -> bool {
        operand_type(shape) != DType::F32
    }

    unsafe fn gated_mlp(&self, stream: RawStream, call: &MlpCall) -> Result<()> {
        let MlpShape {
            experts,
            hidden,
            intermediate,
            activation,
            gate,
            up: (up, _),
            down: (down, _),
        } = call.shape;
        let (gate, dtype) = (gate.map(|gate| gate.0), operand_type(&call.shape));
        let inner = Matrix::dense(call.scratch, dtype, call.output.rows, intermediate);
        let inner = Matrix { stride: inner_stride(&call.shape), ..inner };
        let pairing = match gate {
            None => Pairing::Unpaired,
            Some(gate) if gate.row_step == 2 => Pairing::Alternate,
            Some(_) => Pairing::Halves,
        };
        let common = ProductArgs {
            table: call.table.into(),
            offsets: call.segments.map(|segments| segments.offsets).into(),
            counts: call.segments.map(|segments| segments.counts).into(),
            experts: experts as u32,
            operand_type: type_code(dtype),
            ..ProductArgs::default()
        };
        let first = ProductArgs {
            tokens: Tokens::new(call.input, call.gather, call.scales, dtype),
            output: inner.into(),
            first: Storage::new(gate.unwrap_or(up), hidden),
            second: Storage::new(up, hidden),
            activation: activation.into(),
            first_entry: gate.is_none().into(),
            pairing: pairing as u32,
            depth: hidden as u32,
            outputs: intermediate as u32,
            weight_rows: (intermediate * up.row_step) as u32,
            has_bias: gate.iter().chain([&up]).any(|kind| kind.bias_type.is_some()),
            ..common
        };
        let second = ProductArgs {
            tokens: Tokens::new(inner, None, None, dtype),
            output: call.output.into(),
            first: Storage::new(down, intermediate),
            first_entry: 2,
            depth: intermediate as u32,
            outputs: hidden as u32,
            weight_rows: hidden as u32,
            has_bias: down.bias_type.is_some(),
            ..common
        };
        let [first_method, second_method] = methods(&call.shape);
        // SAFETY: the caller vouches for the call's matrices, its table and its scratch.
        unsafe {
            self.multiply(stream, first_method, call.input.rows, first)?;
            self.multiply(stream, second_method, call.input.rows, second)
        }
    }
}
