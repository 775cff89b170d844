//! The scales of a batch's FP8 rows, as the bundled experts take them.

use crate::fp8::{Format, GROUP};
use crate::ops::{InputScales, Matrix};
use crate::{DType, Error, Result, Stream, View};

/// A shape cannot tell which way the scales run when a batch has as many rows as a row has scales.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowScales<'a> {
    pub view: View<'a>,
    pub is_column_major: bool,
}

/// Checks that `input` has scales if and only if it is FP8, and that they fit it.
pub(super) fn input_scales(
    stream: &Stream,
    input: &Matrix,
    scales: Option<RowScales<'_>>,
    gathers: bool,
) -> Result<Option<InputScales>> {
    let dtype = input.dtype;
    match (Format::of(dtype), scales) {
        (None, None) => Ok(None),
        (None, Some(_)) => {
            Err(Error::invalid("scales", format!("are for FP8 rows, but the input is {dtype}")))
        }
        (Some(_), _) if gathers => {
            Err(Error::invalid("input", format!("is {dtype}, but only floats can be gathered")))
        }
        (Some(_), None) => Err(Error::invalid("input", format!("is {dtype}, but has no scales"))),
        (Some(_), Some(scales)) => scales.call(stream, input).map(Some),
    }
}

impl RowScales<'_> {
    fn call(self, stream: &Stream, input: &Matrix) -> Result<InputScales> {
        let Self { view, is_column_major } = self;
        stream.admit("scales", view.place)?;
        view.check_dtype("scales", &[DType::F32, DType::I32, DType::U32])?;
        let (rows, is_ue8m0) = (input.rows, view.dtype() != DType::F32);
        let values = if is_ue8m0 { 4 * GROUP } else { GROUP };
        let words = input.cols.div_ceil(values);
        let Matrix { address, stride, .. } = view.matrix;
        let [row_stride, word_stride] = match is_column_major {
            false if [view.rows(), view.cols()] == [rows, words] => [stride, 1],
            true if view.rows() == words && view.cols() >= rows => [1, stride],
            _ => {
                let shape = match is_column_major {
                    false => format!("[{rows}, {words}], row-major"),
                    true => format!("[{words}, at least {rows}], column-major"),
                };
                let expected = format!("{shape}, with one for each {values} values of a row");
                return Err(view.wrong_shape("scales", expected));
            }
        };
        Ok(InputScales { address, row_stride, word_stride, is_ue8m0 })
    }
}
