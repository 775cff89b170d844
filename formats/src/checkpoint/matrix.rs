//! One projection's tensors, in whichever dialect they are.

use moeity_core::DType;
use safetensors::Dtype;

use super::{Quantisation, Shards};
use crate::model::expert::{Encoding, Matrix};
use crate::{Error, ModelConfig, Result, Tensor};

/// After a projection's name. A tensor of all experts has no `.weight`.
const CODES: [&str; 5] = [".weight", ".weight_packed", "", "_blocks", ".qweight"];
const BIASES: [&str; 2] = [".bias", "_bias"];
const SCALES: [&str; 7] = [
    ".weight_scale_inv",
    ".weight_scale",
    ".scale",
    "_scale_inv",
    "_scale",
    "_scales",
    "_weight_scale",
];
const FACTORS: [&str; 3] = [".weight_scale_2", "_scale_2", "_weight_scale_2"];
const DIVISOR: &str = ".weight_global_scale";
const ZERO_POINTS: &str = ".weight_zero_point";

const FLOATS: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::BF16];
const EXPONENTS: [Dtype; 2] = [Dtype::U8, Dtype::F8_E8M0];
/// A scale serves whole rows, or a multiple of so many columns.
const SCALE_COLUMNS: usize = 32;

/// The tensor that holds a projection's values or codes.
pub(super) fn codes_of(shards: &Shards<'_>, projection: &str) -> Option<String> {
    shards.first(projection, &CODES)
}

/// A matrix to read, or one for each expert in a single tensor.
pub(super) struct Wanted<'a> {
    pub projection: &'a str,
    pub stack: Option<usize>,
    /// Outputs and inputs.
    pub shape: [usize; 2],
    pub is_transposed: bool,
    pub needs_bias: bool,
}

pub(super) struct Reader<'a> {
    pub shards: Shards<'a>,
    config: &'a ModelConfig,
    /// Looked for when the first quantised matrix is met, since that may ask the hub.
    quantisation: Option<Quantisation>,
}

impl<'a> Reader<'a> {
    pub fn new(config: &'a ModelConfig, shards: Shards<'a>) -> Self {
        Self { shards, config, quantisation: None }
    }

    pub fn matrices(&mut self, wanted: &Wanted<'_>) -> Result<Vec<Matrix>> {
        let (projection, [rows, cols]) = (wanted.projection, wanted.shape);
        let usual =
            || format!("{projection}{}", if wanted.stack.is_some() { "" } else { CODES[0] });
        let name = codes_of(&self.shards, projection).unwrap_or_else(usual);
        if name.ends_with(".qweight") {
            return Err(self.error(format!("`{name}` is GPTQ or AWQ, which cannot be run")));
        }
        let (dtype, _) = self.shards.outline(&name)?;
        if !FLOATS.contains(&dtype) && self.quantisation.is_none() {
            self.quantisation = Quantisation::find(self.config, self.shards.source)?;
        }
        let mut matrix = match (&self.quantisation, wanted.is_transposed) {
            (Some(_), false) if !FLOATS.contains(&dtype) => self.quantised(wanted, &name, dtype)?,
            (Some(_), true) if !FLOATS.contains(&dtype) => {
                let reason = "is quantised and stored as [experts, inputs, outputs]";
                return Err(self.error(format!("`{name}` {reason}, which cannot be run")));
            }
            (_, false) => {
                let values = self.shards.floats(&name, &wanted.stacked(&[rows, cols]))?;
                Matrix::new(wanted.shape, Encoding::Float, values)
            }
            (_, true) => {
                let values = self.shards.floats(&name, &wanted.stacked(&[cols, rows]))?;
                Matrix::new(wanted.shape, Encoding::Transposed, values)
            }
        };
        let usual = || format!("{projection}{}", BIASES[usize::from(wanted.stack.is_some())]);
        if let Some(bias) = self.shards.first(projection, &BIASES).or(wanted.needs_bias.then(usual))
        {
            matrix.bias = Some(self.shards.floats(&bias, &wanted.stacked(&[rows]))?);
        }
        let mut matrices = match wanted.stack {
            Some(count) => matrix.unstack(count),
            None => vec![matrix.clone()],
        };
        if let Encoding::Nvfp4 { .. } = matrix.encoding {
            let encodings = self.global_scales(wanted, &name)?.into_iter().cycle();
            matrices.iter_mut().zip(encodings).for_each(|(it, encoding)| it.encoding = encoding);
        }
        Ok(matrices)
    }

    fn quantised(&mut self, wanted: &Wanted<'_>, name: &str, dtype: Dtype) -> Result<Matrix> {
        let (projection, [rows, cols]) = (wanted.projection, wanted.shape);
        let bits = match dtype {
            Dtype::F8_E4M3 => 8,
            Dtype::U8 | Dtype::I8 | Dtype::F4 | Dtype::I32 => 4,
            _ => return Err(self.error(format!("`{name}` has type {dtype}, which cannot be run"))),
        };
        let codes = self.codes(wanted, name, bits)?;
        let scales = self.scales_name(wanted, name, dtype)?;
        let quantisation = self.quantisation.as_ref().expect("the caller has found it");
        let (encoding, types, blocks) = match dtype {
            Dtype::F8_E4M3 => {
                let types = [&FLOATS[..], &EXPONENTS].concat();
                (None, types, quantisation.fp8_blocks.clone())
            }
            Dtype::I32 => (Some(Encoding::Int4), FLOATS.to_vec(), quantisation.int4_blocks.clone()),
            _ if self.is_nvfp4(projection, &scales)? => {
                (Some(Encoding::Nvfp4 { factor: 1.0 }), vec![Dtype::F8_E4M3], vec![[1, 16]])
            }
            _ => (Some(Encoding::Mxfp4), EXPONENTS.to_vec(), vec![[1, 32]]),
        };
        if blocks.is_empty() {
            let reason =
                format!("`{name}` has type {dtype}, which its config does not provide for");
            return Err(self.error(reason));
        }
        let (tensor, block) = self.scales(wanted, &scales, &types, &blocks)?;
        let is_fit = match encoding {
            None => block[1] >= cols || block[1].is_multiple_of(SCALE_COLUMNS),
            Some(Encoding::Int4) if block[1] >= cols => block[0] == 1,
            Some(Encoding::Int4) if !block[1].is_multiple_of(SCALE_COLUMNS) => false,
            Some(_) => block[0] == 1 && cols.is_multiple_of(block[1]),
        };
        if !is_fit {
            let block = [block[0].min(rows), block[1]];
            let reason = format!("has a scale for each {block:?} of [{rows}, {cols}] values");
            return Err(self.error(format!("`{scales}` {reason}, which cannot be run")));
        }
        let mut matrix =
            Matrix::new(wanted.shape, encoding.unwrap_or(Encoding::Fp8 { block }), codes);
        if matrix.encoding == Encoding::Int4 {
            matrix.zero_points = self.zero_points(wanted, tensor.cols())?;
        }
        Ok(Matrix { scales: Some(tensor), ..matrix })
    }

    /// Rows of `bits` for each value, however the dimensions after the rows divide them.
    fn codes(&mut self, wanted: &Wanted<'_>, name: &str, bits: usize) -> Result<Tensor> {
        let ([rows, cols], tensor) = (wanted.shape, self.shards.stored(name)?);
        let (leading, size) = (wanted.stacked(&[rows]), tensor.dtype().size());
        let is_stacked =
            tensor.shape().len() > leading.len() && tensor.shape().starts_with(&leading);
        let row_bytes = if is_stacked { tensor.bytes().len() / wanted.count() / rows } else { 0 };
        if Some(row_bytes * 8) == cols.checked_mul(bits) {
            return Ok(tensor.reshaped(&[wanted.count() * rows, row_bytes / size]));
        }
        let expected = wanted.stacked(&[rows, cols.saturating_mul(bits).div_ceil(8 * size)]);
        let mut reason = format!("`{name}` has shape {:?}, expected {expected:?}", tensor.shape());
        if is_stacked && tensor.dtype() != DType::F8E4M3Fn && (row_bytes * 8).is_multiple_of(cols) {
            reason += &format!(": {}-bit integers cannot be run", row_bytes * 8 / cols);
        }
        Err(self.error(reason))
    }

    fn scales_name(&self, wanted: &Wanted<'_>, codes: &str, dtype: Dtype) -> Result<String> {
        let projection = wanted.projection;
        self.shards.first(projection, &SCALES).ok_or_else(|| {
            let usual: &[&str] = match (&codes[projection.len()..], dtype) {
                ("_blocks", _) => &SCALES[5..6],
                ("", _) => &SCALES[3..5],
                (".weight_packed", _) => &SCALES[1..2],
                _ => &SCALES[..3],
            };
            let usual: Vec<_> = usual.iter().map(|it| format!("`{projection}{it}`")).collect();
            self.error(format!("has no scales for `{codes}`: no tensor {}", usual.join(" or ")))
        })
    }

    fn is_nvfp4(&mut self, projection: &str, scales: &str) -> Result<bool> {
        let global = self.shards.first(projection, &[&FACTORS[..], &[DIVISOR]].concat());
        Ok(global.is_some() || self.shards.outline(scales)?.0 == Dtype::F8_E4M3)
    }

    /// The scales as a matrix, and the first of `blocks` that they fit.
    fn scales(
        &mut self,
        wanted: &Wanted<'_>,
        name: &str,
        types: &[Dtype],
        blocks: &[[usize; 2]],
    ) -> Result<(Tensor, [usize; 2])> {
        let (tensor, [rows, cols]) = (self.typed(name, types)?, wanted.shape);
        let grid = |block: &[usize; 2]| [rows.div_ceil(block[0]), cols.div_ceil(block[1])];
        // Writers disagree about dimensions of 1.
        let squeezed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        let shapes: Vec<_> = blocks.iter().map(|block| wanted.stacked(&grid(block))).collect();
        let Some(index) = shapes.iter().position(|it| squeezed(it) == squeezed(tensor.shape()))
        else {
            let expected: Vec<_> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
            let (found, expected) = (tensor.shape(), expected.join(" or "));
            return Err(self.error(format!("`{name}` has shape {found:?}, expected {expected}")));
        };
        let [high, wide] = grid(&blocks[index]);
        Ok((tensor.reshaped(&[wanted.count() * high, wide]), blocks[index]))
    }

    fn zero_points(&mut self, wanted: &Wanted<'_>, groups: usize) -> Result<Option<Tensor>> {
        let name = format!("{}{ZERO_POINTS}", wanted.projection);
        let may_lack = self.quantisation.as_ref().is_some_and(|it| it.has_symmetric_int4);
        if may_lack && !self.shards.contains(&name) {
            return Ok(None);
        }
        let tensor = self.typed(&name, &[Dtype::I32])?;
        let (found, expected) =
            (tensor.shape(), wanted.stacked(&[wanted.shape[0].div_ceil(8), groups]));
        if found != expected {
            return Err(self.error(format!("`{name}` has shape {found:?}, expected {expected:?}")));
        }
        Ok(Some(tensor))
    }

    /// NVFP4's encoding for each matrix, or one for all.
    fn global_scales(&mut self, wanted: &Wanted<'_>, codes: &str) -> Result<Vec<Encoding>> {
        let (projection, divides) = (wanted.projection, codes.ends_with("_packed"));
        let name = match divides {
            true => format!("{projection}{DIVISOR}"),
            false => self
                .shards
                .first(projection, &FACTORS)
                .unwrap_or(projection.to_owned() + FACTORS[0]),
        };
        let tensor = self.typed(&name, &FLOATS)?;
        if ![1, wanted.count()].contains(&(tensor.bytes().len() / tensor.dtype().size())) {
            let (found, count) = (tensor.shape(), wanted.count());
            return Err(self.error(format!("`{name}` has shape {found:?}, expected [{count}]")));
        }
        let encoding =
            |scale: f32| match divides {
                _ if !scale.is_finite() || scale == 0.0 => Err(self
                    .error(format!("`{name}` is {scale}, expected a finite scale other than 0"))),
                true => Ok(Encoding::Nvfp4Divided { divisor: scale }),
                false => Ok(Encoding::Nvfp4 { factor: scale }),
            };
        tensor.floats().into_iter().flatten().map(encoding).collect()
    }

    fn typed(&mut self, name: &str, types: &[Dtype]) -> Result<Tensor> {
        let (found, _) = self.shards.outline(name)?;
        if types.contains(&found) {
            return self.shards.stored(name);
        }
        let expected = Vec::from_iter(types.iter().map(Dtype::to_string)).join(" or ");
        Err(self.error(format!("`{name}` has type {found}, expected {expected}")))
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::input(self.shards.model(), reason)
    }
}

impl Wanted<'_> {
    fn count(&self) -> usize {
        self.stack.unwrap_or(1)
    }

    /// The shape of a tensor that has `shape` for each matrix.
    fn stacked(&self, shape: &[usize]) -> Vec<usize> {
        [self.stack.as_slice(), shape].concat()
    }
}
