//! What a rank hands back, and how the ranks' parts become one.

use moeity::DType;
use moeity::profile::Trace;
use moeity_formats::Tensor;
use serde::{Deserialize, Serialize};

use super::Answer;
use super::balance::{Rebalance, Recorded};
use super::stopwatch::STAGES;
use super::workload::Workload;
use crate::backend::Device;
use crate::failure::{Failure, Result};
use crate::ranks::{pack, unpack};

/// What a rank measured. Times are of one step, in microseconds.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub device: Device,
    pub tokens: usize,
    pub experts: usize,
    pub stage_us: [Option<f64>; STAGES.len()],
    pub waited_us: Vec<f64>,
    pub rounds: usize,
    pub capacity: Option<usize>,
    pub high_water: Option<usize>,
    pub recorded: Recorded,
    pub rebalances: Vec<Rebalance>,
    /// Of the output before each rebalance, and of the last. All ranks' add up to the whole's.
    pub hashes: Vec<u64>,
}

pub struct Outcome {
    pub answer: Answer,
    pub figures: Figures,
    pub trace: Option<Trace>,
}

impl Outcome {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let figures = serde_json::to_vec(&self.figures).map_err(Failure::other)?;
        let Answer { ids, weights, output } = &self.answer;
        let trace = self.trace.as_ref().map(Trace::to_json).unwrap_or_default();
        Ok(pack([&figures, ids.bytes(), weights.bytes(), output.bytes(), &trace]))
    }

    /// Each rank's trace, still encoded.
    pub fn traces(encoded: &[Vec<u8>]) -> Vec<&[u8]> {
        encoded.iter().map(|bytes| unpack(bytes).get(4).copied().unwrap_or_default()).collect()
    }

    /// All ranks' tokens, in order, and each rank's figures.
    pub fn join(encoded: &[Vec<u8>], workload: &Workload) -> Result<(Answer, Vec<Figures>)> {
        let ranks: Vec<_> = encoded.iter().map(|bytes| unpack(bytes)).collect();
        let part = |index: usize| {
            ranks.iter().map(move |parts| parts.get(index).copied().unwrap_or_default())
        };
        let matrix = |index, dtype: DType, cols| {
            let (bytes, rows) = (part(index).collect::<Vec<_>>().concat(), workload.tokens());
            let fits = bytes.len() == rows * cols * dtype.size();
            fits.then(|| Tensor::from_bytes(bytes, dtype, &[rows, cols]))
                .ok_or_else(|| Failure::usage("the ranks read different inputs"))
        };
        let (ids, hidden) = (workload.spec.ids_per_token(), &workload.hidden);
        let answer = Answer {
            ids: matrix(1, DType::I32, ids)?,
            weights: matrix(2, DType::F32, ids)?,
            output: matrix(3, hidden.dtype(), hidden.cols())?,
        };
        Ok((
            answer,
            part(0)
                .map(serde_json::from_slice)
                .collect::<Result<_, _>>()
                .map_err(Failure::other)?,
        ))
    }
}
