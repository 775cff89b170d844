//! What our JSON has beyond PyTorch's, under the key `moeity`.

use moeity_core::{PassKind, Shape};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::payload::DTYPES;
use crate::trace::{kind_name, length};
use crate::{Activity, Capability, Span, StepTrace, Trace};

/// A rank's entry in the file's list.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Header {
    pub rank: usize,
    pub ranks: usize,
    pub backend: String,
    pub device: String,
    pub lost: u64,
    pub missing: Vec<String>,
    pub resolution_ns: u64,
    pub clock_error_ns: u64,
    pub alignment_error_ns: Option<u64>,
}

/// The argument of a step's or a span's event on the device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub rank: usize,
    pub step: u64,
    /// Only a step has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<usize>,
    pub activity: String,
    pub depth: usize,
    /// The time of the spans directly inside.
    pub inner_ns: u64,
    /// Since the file's base.
    pub queued_ns: Option<[u64; 2]>,
    /// Whether the name has gained `ncclKernel_`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub renamed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<(String, usize, usize)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts_used: Option<u64>,
    pub bytes: u64,
    pub flops: u64,
}

impl Header {
    pub fn of(trace: &Trace) -> Self {
        Self {
            rank: trace.rank,
            ranks: trace.ranks,
            backend: trace.backend.clone(),
            device: trace.device.clone(),
            lost: trace.lost,
            missing: trace.missing.iter().map(Capability::to_string).collect(),
            resolution_ns: trace.resolution_ns,
            clock_error_ns: trace.clock_error_ns,
            alignment_error_ns: trace.alignment_error_ns,
        }
    }

    pub fn into_trace(self) -> Trace {
        let is_missing = |capability: &Capability| self.missing.contains(&capability.to_string());
        Trace {
            missing: Capability::ALL.into_iter().filter(is_missing).collect(),
            rank: self.rank,
            ranks: self.ranks,
            backend: self.backend,
            device: self.device,
            steps: Vec::new(),
            lost: self.lost,
            resolution_ns: self.resolution_ns,
            clock_error_ns: self.clock_error_ns,
            alignment_error_ns: self.alignment_error_ns,
        }
    }
}

/// Nanoseconds of the step, and then of each span, that no span inside it covers.
pub(crate) fn own_times(step: &StepTrace) -> Vec<u64> {
    let (mut own, mut around) = (vec![length(&step.time)], vec![0]);
    for span in &step.spans {
        around.truncate(span.depth.saturating_add(1));
        let outer = around[around.len() - 1];
        own[outer] = own[outer].saturating_sub(length(&span.time));
        around.push(own.len());
        own.push(length(&span.time));
    }
    own
}

impl Details {
    pub fn of_step(rank: usize, step: &StepTrace, own_ns: u64) -> Self {
        Self {
            rank,
            step: step.number,
            phase: Some(kind_name(step.kind).to_owned()),
            activity: activity_name(Activity::Work).to_owned(),
            inner_ns: length(&step.time) - own_ns,
            ..Self::default()
        }
    }

    pub fn of_span(rank: usize, step: u64, span: &Span, own_ns: u64) -> Self {
        let Span { layer, depth, rows, experts_used, bytes, flops, .. } = *span;
        Self {
            rank,
            step,
            layer,
            activity: activity_name(span.activity).to_owned(),
            depth,
            inner_ns: length(&span.time) - own_ns,
            shape: span.shape.map(|(dtype, rows, cols)| (dtype.to_string(), rows, cols)),
            rows,
            experts_used,
            bytes,
            flops,
            ..Self::default()
        }
    }

    /// The tag of an event that has `name`.
    pub fn tag<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(super::NCCL_PREFIX).filter(|_| self.renamed).unwrap_or(name)
    }

    pub fn kind(&self) -> Option<PassKind> {
        let phase = self.phase.as_ref()?;
        let known = [PassKind::Prefill, PassKind::Decode];
        Some(known.into_iter().find(|&kind| kind_name(kind) == phase).unwrap_or_default())
    }

    pub fn activity(&self) -> Activity {
        Activity::ALL.into_iter().find(|&it| activity_name(it) == self.activity).unwrap_or_default()
    }

    pub fn typed_shape(&self) -> Option<Shape> {
        let (name, rows, cols) = self.shape.as_ref()?;
        Some((DTYPES.into_iter().find(|dtype| dtype.to_string() == *name)?, *rows, *cols))
    }
}

fn activity_name(activity: Activity) -> &'static str {
    ["work", "experts", "dispatch", "combine", "communication"][activity as usize]
}

/// Reads a `T` whose integers a script may have saved again as `3.0`.
pub(super) fn with_whole_floats<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    fn mend(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(mend),
            Value::Object(fields) => fields.values_mut().for_each(mend),
            Value::Number(number) if number.is_f64() => {
                let whole = number.as_f64().filter(|float| float.fract() == 0.0 && *float >= 0.0);
                whole.into_iter().for_each(|whole| *value = (whole as u64).into());
            }
            _ => {}
        }
    }
    let mut value = Value::deserialize(deserializer)?;
    mend(&mut value);
    T::deserialize(value).map_err(D::Error::custom)
}
