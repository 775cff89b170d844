use super::slot_shape;
use crate::fp8::{Format, GROUP};
use crate::limits::{MAX_HIDDEN, MAX_ROWS, at_most, hidden_size};
use crate::ops::{Matrix, PermuteCall, Scales};
use crate::{DType, Error, Result, Shape, Spec, Status, Stream, View, ViewMut};

/// How the scales of quantised rows are stored. There is one for each 128 values of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// f32 `[rows, groups]`.
    RowMajor,
    /// f32 `[groups, rows]`, as DeepGEMM takes them on Hopper.
    ColumnMajor,
    /// Powers of two, four exponents in an i32, low byte first: `[rows, groups / 4]`.
    Ue8m0RowMajor,
    /// The same words as `[groups / 4, rows]`, as DeepGEMM takes them on Blackwell.
    Ue8m0ColumnMajor,
}

impl ScaleLayout {
    /// The scales of `rows` × `hidden` values. Column-major ones round the rows up to 4.
    pub fn shape(self, rows: usize, hidden: usize) -> Shape {
        let (dtype, columns) = match self.is_ue8m0() {
            true => (DType::I32, hidden.div_ceil(4 * GROUP)),
            false => (DType::F32, hidden.div_ceil(GROUP)),
        };
        match self.is_column_major() {
            true => (dtype, columns, rows.div_ceil(4).saturating_mul(4)),
            false => (dtype, rows, columns),
        }
    }

    /// Whether scales are exponent bytes.
    pub fn is_ue8m0(self) -> bool {
        matches!(self, Self::Ue8m0RowMajor | Self::Ue8m0ColumnMajor)
    }

    /// Whether a row's scales form a column.
    pub fn is_column_major(self) -> bool {
        matches!(self, Self::ColumnMajor | Self::Ue8m0ColumnMajor)
    }
}

/// The arguments of [`Moe::permute`](crate::Moe::permute).
#[derive(Debug)]
#[must_use]
pub struct Permute<'a> {
    input: View<'a>,
    positions: View<'a>,
    output: ViewMut<'a>,
    weights: Option<View<'a>>,
    scales: Option<ScaleViews<'a>>,
    status: Option<&'a Status>,
}

#[derive(Debug)]
enum ScaleViews<'a> {
    Carry { input: View<'a>, output: ViewMut<'a>, column_major: bool },
    Quantize { output: ViewMut<'a>, layout: ScaleLayout },
}

impl<'a> Permute<'a> {
    /// Copies each row of `input`, `[tokens, hidden]` of any type, to the rows of `output` that its
    /// `positions`, `[tokens, ids_per_token]`, name. Other rows, such as padding, stay as they are.
    pub fn new(input: View<'a>, positions: View<'a>, output: ViewMut<'a>) -> Self {
        Self { input, positions, output, weights: None, scales: None, status: None }
    }

    /// The routing weights. They multiply the rows if the spec has [`weight_on_input`].
    ///
    /// [`weight_on_input`]: crate::Spec::weight_on_input()
    pub fn weights(self, weights: View<'a>) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Quantises the rows to the output's FP8 type, and writes their `scales`.
    pub fn quantize(self, scales: ViewMut<'a>, layout: ScaleLayout) -> Self {
        Self { scales: Some(ScaleViews::Quantize { output: scales, layout }), ..self }
    }

    /// Moves the scales of rows that are quantised already: `[tokens, n]` of any type to
    /// `[rows, n]`.
    pub fn carry_scales(self, input: View<'a>, output: ViewMut<'a>) -> Self {
        Self { scales: Some(ScaleViews::Carry { input, output, column_major: false }), ..self }
    }

    /// Like [`Self::carry_scales`], into `[n, at least rows]`.
    pub fn carry_scales_column_major(self, input: View<'a>, output: ViewMut<'a>) -> Self {
        Self { scales: Some(ScaleViews::Carry { input, output, column_major: true }), ..self }
    }

    /// Notes positions out of range in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(super) fn call(&self, spec: &Spec, stream: &Stream) -> Result<PermuteCall> {
        let (tokens, hidden, rows) =
            (self.input.rows(), self.input.cols(), self.output.view.rows());
        hidden_size(hidden)?;
        at_most("the number of output rows", rows, MAX_ROWS)?;
        let shape = slot_shape(spec, tokens)?;
        let weights = self.weights.map(|view| stream.dense("weights", view, &[DType::F32], shape));
        let weights = weights.transpose()?.filter(|_| spec.weight_on_input);
        if spec.weight_on_input && weights.is_none() {
            return Err(Error::invalid(
                "weights",
                "are needed, since the spec has weight_on_input",
            ));
        }
        let same_type = [self.input.dtype()];
        let quantizes = matches!(self.scales, Some(ScaleViews::Quantize { .. }));
        let input_types = if quantizes || weights.is_some() { DType::FLOATS } else { &same_type };
        let output_types = if quantizes { DType::FP8 } else { &same_type };
        let input = stream.matrix("input", self.input, input_types, [tokens, hidden])?;
        let output = stream.matrix("output", self.output.view, output_types, [rows, hidden])?;
        Ok(PermuteCall {
            input,
            positions: stream.dense("positions", self.positions, DType::WORDS, shape)?,
            weights: weights.map(|weights| weights.address),
            output,
            scales: self.scales_call(spec, stream, &output)?,
            status: Status::address(self.status, stream)?,
        })
    }

    fn scales_call(&self, spec: &Spec, stream: &Stream, rows: &Matrix) -> Result<Scales> {
        let destination = |view: View<'_>, dtypes: &[DType], columns, column_major| {
            let shape = match column_major {
                true => [columns, view.cols().max(rows.rows)],
                false => [rows.rows, columns],
            };
            stream.matrix("output scales", view, dtypes, shape)
        };
        Ok(match (&self.scales, Format::of(rows.dtype)) {
            (Some(ScaleViews::Carry { .. }), _) if spec.weight_on_input => {
                let reason = "cannot be carried when the weights multiply the rows";
                return Err(Error::invalid("scales", reason));
            }
            (&Some(ScaleViews::Carry { input, ref output, column_major }), _) => {
                at_most("the number of scales in a row", input.cols(), MAX_HIDDEN)?;
                let (dtype, shape) = ([input.dtype()], [self.input.rows(), input.cols()]);
                Scales::Carry {
                    input: stream.matrix("input scales", input, &dtype, shape)?,
                    output: destination(output.view, &dtype, input.cols(), column_major)?,
                    column_major,
                }
            }
            (&Some(ScaleViews::Quantize { ref output, layout }), Some(format)) => {
                let (dtypes, group) = match layout.is_ue8m0() {
                    true => (DType::WORDS, 4 * GROUP),
                    false => (&[DType::F32][..], GROUP),
                };
                let columns = rows.cols.div_ceil(group);
                let output = destination(output.view, dtypes, columns, layout.is_column_major())?;
                Scales::Quantize { format, output, layout }
            }
            _ => Scales::None,
        })
    }
}
