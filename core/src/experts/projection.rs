use crate::limits::{MAX_HIDDEN, MAX_ROWS, at_most, hidden_size, positive};
use crate::ops::{KernelSet, ProjectCall};
use crate::{Backend, DType, Result, Stream, View, ViewMut};

/// The gate's linear layer: from tokens to f32 logits.
///
/// A token's logits do not depend on its batch, which few GEMMs promise.
#[derive(Clone, Debug)]
pub struct Projection<'w> {
    backend: Backend,
    weight: View<'w>,
    bias: Option<View<'w>>,
    may_use_matrix_cores: bool,
}

impl<'w> Projection<'w> {
    /// Loads the kernel for `weight`, `[outputs, hidden]` of f32, f16 or bf16.
    pub fn new(backend: &Backend, weight: View<'w>) -> Result<Self> {
        weight.check_dtype("weight", DType::FLOATS)?;
        hidden_size(weight.cols())?;
        positive("rows of weight", weight.rows())?;
        at_most("the number of a projection's outputs", weight.rows(), MAX_HIDDEN)?;
        backend.ops.prepare(KernelSet::Projection)?;
        Ok(Self { backend: backend.clone(), weight, bias: None, may_use_matrix_cores: false })
    }

    /// Adds a value to each output (gpt-oss). It is not the router's selection bias.
    #[must_use]
    pub fn bias(self, bias: View<'w>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Multiplies on a GPU's matrix cores (tensor cores) whenever the input and the weight are both
    /// f16 or both bf16, and loads the kernels for that.
    ///
    /// No input is rounded, but the last bits of the sums change. Other types and CPUs are not affected.
    pub fn on_matrix_cores(self) -> Result<Self> {
        let may_use_matrix_cores = self.weight.dtype() != DType::F32;
        if may_use_matrix_cores {
            self.backend.ops.prepare(KernelSet::TiledProjection)?;
        }
        Ok(Self { may_use_matrix_cores, ..self })
    }

    /// The weight, `[outputs, hidden]`.
    pub fn weight(&self) -> View<'w> {
        self.weight
    }

    /// Queues `output = input · weightᵀ + bias`.
    pub fn run(&self, stream: &Stream, input: View<'_>, output: ViewMut<'_>) -> Result<()> {
        stream.serves(&self.backend)?;
        let (tokens, outputs, hidden) = (input.rows(), self.weight.rows(), self.weight.cols());
        at_most("the number of tokens", tokens, MAX_ROWS)?;
        let bias = self.bias.map(|bias| stream.vector("bias", bias, DType::FLOATS, outputs));
        let call = ProjectCall {
            input: stream.matrix("input", input, DType::FLOATS, [tokens, hidden])?,
            weight: stream.matrix("weight", self.weight, DType::FLOATS, [outputs, hidden])?,
            bias: bias.transpose()?,
            output: stream.matrix("output", output.view, &[DType::F32], [tokens, outputs])?,
            may_use_matrix_cores: self.may_use_matrix_cores && input.dtype() == self.weight.dtype(),
        };
        if tokens == 0 {
            return Ok(());
        }
        // SAFETY: the call was checked against this stream, and its output is exclusive.
        unsafe { self.backend.ops.project(stream.raw, &call) }
    }
}
