//! What a `quantization_config` allows. Which matrix is in which format is read from the tensors,
//! so its lists of skipped modules are not needed.

use serde_json::Value;

use super::Source;
use crate::error::Reason;
use crate::{Error, ModelConfig, Result, json};

/// Older ModelOpt checkpoints have this, and nothing in their config.
pub(super) const MODELOPT_FILE: &str = "hf_quant_config.json";

/// A block that spans the matrix.
const WHOLE: usize = usize::MAX;
const BY_TENSOR: [usize; 2] = [WHOLE, WHOLE];
const BY_CHANNEL: [usize; 2] = [1, WHOLE];
const MX_BLOCK: [usize; 2] = [1, 32];
const RUNNABLE: &str = "FP8, MXFP4, NVFP4 and compressed-tensors' INT4 can be run";

/// The rows and columns that may share a scale, in the formats that leave that open.
#[derive(Debug, Default)]
pub(crate) struct Quantisation {
    pub fp8_blocks: Vec<[usize; 2]>,
    pub int4_blocks: Vec<[usize; 2]>,
    pub has_symmetric_int4: bool,
}

impl Quantisation {
    /// `None` if the config does not say that it is quantised.
    pub fn in_config(config: &ModelConfig) -> Result<Option<Self>> {
        let keys = &config.keys;
        if keys.has("quantization") {
            let reason = format!("the checkpoint is quantised by MLX (`quantization`); {RUNNABLE}");
            return Err(keys.error(reason));
        }
        let written = keys.value("quantization_config").or(keys.value("compression_config"));
        written.map(|it| Self::parse(it).map_err(|why| keys.error(why))).transpose()
    }

    /// Like [`Self::in_config`], but it also looks for ModelOpt's own file.
    pub fn find(config: &ModelConfig, source: &dyn Source) -> Result<Option<Self>> {
        if let found @ Some(_) = Self::in_config(config)? {
            return Ok(found);
        }
        let Some(path) = source.fetch(MODELOPT_FILE)? else { return Ok(None) };
        let file = Value::Object(json::read(&path)?);
        let found = Self::modelopt(&file).map_err(|why| Error::input(&path, why))?;
        Ok(Some(found))
    }

    fn parse(config: &Value) -> Result<Self, Reason> {
        let fp8 = |fp8_blocks| Ok(Self { fp8_blocks, ..Self::default() });
        let method = config["quant_method"].as_str().map(str::to_lowercase);
        match method.as_deref() {
            Some("fp8" | "fbgemm_fp8") => match &config["weight_block_size"] {
                Value::Null => fp8(vec![BY_TENSOR, BY_CHANNEL]),
                _ => fp8(vec![block(config, "weight_block_size")?]),
            },
            Some("mxfp8") => fp8(vec![MX_BLOCK]),
            Some("mxfp4") => fp8(Vec::new()),
            Some("compressed-tensors" | "compressed_tensors") => Self::compressed_tensors(config),
            Some(method) if method.starts_with("modelopt") => Self::modelopt(config),
            Some(method) => Err(refusal("quant_method", method)),
            None if config.get("quant_algo").is_some() => Self::modelopt(config),
            None => Err("has a `quantization_config` with no `quant_method`".to_owned()),
        }
    }

    fn modelopt(config: &Value) -> Result<Self, Reason> {
        const SQUARE: [usize; 2] = [128, 128];
        let algorithm = config.get("quantization").unwrap_or(config)["quant_algo"].as_str();
        let algorithm = algorithm.ok_or("does not give ModelOpt's `quant_algo`")?;
        let fp8_blocks = match &*algorithm.to_uppercase() {
            "FP8" => vec![BY_TENSOR],
            "FP8_PER_CHANNEL_PER_TOKEN" => vec![BY_CHANNEL],
            "FP8_PB_WO" => vec![SQUARE],
            "MXFP8" => vec![MX_BLOCK],
            "NVFP4" | "W4A16_NVFP4" | "MXFP4" => Vec::new(),
            "MIXED_PRECISION" => vec![BY_TENSOR, BY_CHANNEL, SQUARE, MX_BLOCK],
            _ => return Err(refusal("quant_algo", algorithm)),
        };
        Ok(Self { fp8_blocks, ..Self::default() })
    }

    /// A group that cannot be run may be of other modules, so one that can is enough.
    fn compressed_tensors(config: &Value) -> Result<Self, Reason> {
        if config["transform_config"].as_object().is_some_and(|it| !it.is_empty()) {
            return Err("has a `transform_config`, and rotated weights cannot be run".to_owned());
        }
        if let Some(format) = config["sparsity_config"]["format"].as_str()
            && format != "dense"
        {
            return Err(refusal("sparsity_config", format));
        }
        let groups = config["config_groups"].as_object().into_iter().flat_map(|it| it.values());
        let mut found = Self::default();
        let schemes = groups.map(|group| &group["weights"]).filter(|it| !it.is_null());
        let added: Vec<_> = schemes.map(|weights| found.add_scheme(weights)).collect();
        match added.into_iter().reduce(|first, next| next.or(first)) {
            Some(Err(reason)) => Err(reason),
            _ => Ok(found),
        }
    }

    fn add_scheme(&mut self, weights: &Value) -> Result<(), Reason> {
        let order = &weights["actorder"];
        if *order == true || *order == "group" || *order == "dynamic" {
            return Err(format!("`actorder` is {order}, and activation reordering cannot be run"));
        }
        let group = size(&weights["group_size"]).map(|size| [1, size]);
        let block = match weights["strategy"].as_str() {
            Some("tensor") => BY_TENSOR,
            Some("channel") => BY_CHANNEL,
            Some("block") => block(weights, "block_structure")?,
            Some("group" | "tensor_group") => group.ok_or("has no valid `group_size`")?,
            Some(other) => return Err(refusal("strategy", other)),
            None if weights["group_size"] == -1 => BY_CHANNEL,
            None => group.unwrap_or(BY_TENSOR),
        };
        let kind = weights["type"].as_str().unwrap_or("int");
        match (kind, size(&weights["num_bits"]).unwrap_or(8)) {
            ("float", 8) => self.fp8_blocks.push(block),
            ("float", 4) => {}
            ("int", 4) => {
                self.int4_blocks.push(block);
                self.has_symmetric_int4 |= weights["symmetric"] != false;
            }
            (_, bits) => {
                return Err(format!("is quantised to {bits}-bit {kind} (`num_bits`); {RUNNABLE}"));
            }
        }
        Ok(())
    }
}

fn refusal(key: &str, value: &str) -> Reason {
    format!("is quantised with \"{value}\" (`{key}`), which cannot be run; {RUNNABLE}")
}

fn size(value: &Value) -> Option<usize> {
    value.as_f64().filter(|size| *size >= 1.0 && size.fract() == 0.0).map(|size| size as usize)
}

/// `[128, 128]`, which compressed-tensors once wrote as "128x128".
fn block(object: &Value, key: &str) -> Result<[usize; 2], Reason> {
    let sizes: Option<Vec<_>> = match &object[key] {
        Value::Array(sizes) => sizes.iter().map(size).collect(),
        Value::String(text) => text.split('x').map(|it| size(&it.parse().ok()?)).collect(),
        _ => None,
    };
    let block = sizes.and_then(|sizes| sizes.try_into().ok());
    block.ok_or_else(|| format!("`{key}` is {}, expected two sizes", object[key]))
}
