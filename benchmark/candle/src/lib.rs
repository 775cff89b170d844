//! candle as a contender: a Qwen3 layer with one matrix product for each expert and projection.
//!
//! candle has no grouped product on the CPU. Its own models add each expert's rows with
//! `index_add`, which copies the whole output every time, so this gathers and sums once instead.

use std::hint::black_box;
use std::ops::Range;
use std::time::Duration;

use benchmark_contender::{self as driver, Request, Result, Work, clock};
use candle_core::utils::with_threadpool;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::ops::{softmax_last_dim, swiglu};

struct Layer {
    top_k: usize,
    /// Like the experts' weights, a transposed view, as in `candle_nn::Linear`.
    gate: Tensor,
    /// Each expert's gate and up weights together, and its down weights.
    experts: Vec<(Tensor, Tensor)>,
    batches: Vec<Tensor>,
    output: driver::Tensor,
}

/// Copies a tensor as matrices of `rows` rows, since candle cannot borrow memory.
fn matrices(tensor: &driver::Tensor, rows: usize) -> Result<Vec<Tensor>> {
    let dtype = match tensor.dtype.as_str() {
        "float16" => DType::F16,
        "float32" => DType::F32,
        other => return Err(format!("candle has no matrix product of {other} on the CPU").into()),
    };
    let copy = |index| {
        Tensor::from_raw_buffer(
            tensor.batch(index, rows),
            dtype,
            &[rows, tensor.cols],
            &Device::Cpu,
        )
    };
    (0..tensor.rows / rows).map(|index| Ok(copy(index)?)).collect()
}

fn open(request: &Request) -> Result<Box<dyn Work>> {
    let (gate, output) = (request.tensor("gate")?, request.tensor("output")?);
    let [gate_up, down] = ["gate_up", "down"].map(|name| {
        let weights = request.tensor(name)?;
        matrices(&weights, weights.rows / gate.rows)
    });
    let experts = gate_up?.into_iter().zip(down?).map(|(both, down)| Ok((both.t()?, down.t()?)));
    Ok(Box::new(Layer {
        top_k: request.number("top_k")?,
        gate: matrices(&gate, gate.rows)?[0].t()?,
        experts: experts.collect::<Result<_>>()?,
        batches: matrices(&request.tensor("input")?, output.rows)?,
        output,
    }))
}

impl Layer {
    fn pass(&self, index: usize) -> candle_core::Result<Tensor> {
        let (input, top_k) = (&self.batches[index % self.batches.len()], self.top_k);
        let (tokens, hidden) = input.dims2()?;
        let logits = input.matmul(&self.gate)?;
        let ids = logits.arg_sort_last_dim(false)?.narrow(D::Minus1, 0, top_k)?.contiguous()?;
        let weights = softmax_last_dim(&logits.gather(&ids, D::Minus1)?)?;

        let mut assignments = vec![Vec::new(); self.experts.len()];
        for (assignment, id) in ids.flatten_all()?.to_vec1::<u32>()?.into_iter().enumerate() {
            assignments[id as usize].push(assignment);
        }
        let mut outputs = Vec::new();
        for (own, (gate_up, down)) in assignments.iter().zip(&self.experts) {
            if !own.is_empty() {
                let own = own.iter().map(|assignment| (assignment / top_k) as u32);
                let rows = input.index_select(&Tensor::from_iter(own, &Device::Cpu)?, 0)?;
                outputs.push(swiglu(&rows.matmul(gate_up)?)?.matmul(down)?);
            }
        }

        let mut positions = vec![0; tokens * top_k];
        for (row, &assignment) in assignments.iter().flatten().enumerate() {
            positions[assignment] = row as u32;
        }
        let rows =
            Tensor::cat(&outputs, 0)?.index_select(&Tensor::new(positions, &Device::Cpu)?, 0)?;
        weights.unsqueeze(1)?.matmul(&rows.reshape((tokens, top_k, hidden))?)
    }
}

impl Work for Layer {
    fn time(&mut self, passes: Range<usize>) -> Result<Duration> {
        // From inside the pool, a product does not wait for a sleeping thread to take it.
        with_threadpool(|| clock(passes, |index| Ok(black_box(self.pass(index)).map(drop)?)))
    }

    fn publish(&mut self, pass: usize) -> Result<()> {
        let found = with_threadpool(|| self.pass(pass))?.to_dtype(DType::F32)?.flatten_all()?;
        let bytes: Vec<_> = found.to_vec1()?.into_iter().flat_map(f32::to_ne_bytes).collect();
        // SAFETY: this is the only handle to the output.
        unsafe { self.output.bytes_mut() }.copy_from_slice(&bytes);
        Ok(())
    }
}

benchmark_contender::export!(open);
