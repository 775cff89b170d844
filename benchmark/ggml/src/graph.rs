//! The graph. ggml lists a tensor's dimensions from the innermost.

use benchmark_contender::{Request, Result, Tensor};
use llama_cpp_sys_2::*;

use crate::repack::Repacked;

pub struct Weights {
    /// The gate's type, and the experts'.
    types: [ggml_type; 2],
    gate: Tensor,
    gate_up: Tensor,
    down: Tensor,
    pub repacked: Option<Repacked>,
}

impl Weights {
    pub fn of(request: &Request) -> Result<Self> {
        let gate = request.tensor("gate")?;
        let float = match gate.dtype.as_str() {
            "bfloat16" => GGML_TYPE_BF16,
            "float16" => GGML_TYPE_F16,
            "float32" => GGML_TYPE_F32,
            other => return Err(format!("ggml is not benchmarked on {other}").into()),
        };
        let experts =
            if request.has("gguf_type") { request.number("gguf_type")?.try_into()? } else { float };
        Ok(Self {
            types: [float, experts],
            gate,
            gate_up: request.tensor("gate_up")?,
            down: request.tensor("down")?,
            repacked: request.has("repacks").then(Repacked::new).transpose()?,
        })
    }
}

/// The graph of a layer and its result, with the experts' gate and up weights in one tensor.
///
/// # Safety
///
/// `c` is a live context that allocates no data. The weights have one layer's
/// shapes, and they and `batch` stay where they are while the graph is used.
pub unsafe fn layer(
    c: *mut ggml_context,
    weights: &mut Weights,
    batch: &mut [f32],
    top_k: usize,
) -> (*mut ggml_cgraph, *mut ggml_tensor) {
    let Weights { types: [float, stored], gate, gate_up, down, repacked } = weights;
    let [experts, hidden, inner, tokens, slots] =
        [gate.rows, gate.cols, gate_up.rows / gate.rows / 2, batch.len() / gate.cols, top_k]
            .map(|len| len as i64);
    // SAFETY: the caller's promise. ggml checks the shapes of each operation, and aborts.
    unsafe {
        let borrow = |dtype, data: *mut u8, [cols, rows, matrices]: [i64; 3]| {
            let tensor = ggml_new_tensor_3d(c, dtype, cols, rows, matrices);
            (*tensor).data = data.cast();
            tensor
        };
        let input = borrow(GGML_TYPE_F32, batch.as_mut_ptr().cast(), [hidden, tokens, 1]);
        let gate = borrow(*float, gate.pointer(), [hidden, experts, 1]);
        let gate_up = borrow(*stored, gate_up.pointer(), [hidden, 2 * inner, experts]);
        let down = borrow(*stored, down.pointer(), [inner, hidden, experts]);
        if let Some(repacked) = repacked {
            [gate_up, down].into_iter().for_each(|tensor| repacked.take(tensor));
        }

        let scores = ggml_soft_max(c, ggml_mul_mat(c, gate, input));
        let ids = ggml_argsort_top_k(c, scores, top_k as i32);
        let chosen = ggml_get_rows(c, ggml_reshape_3d(c, scores, 1, experts, tokens), ids);
        let chosen = ggml_reshape_2d(c, chosen, slots, tokens);
        let shares = ggml_div(c, chosen, ggml_sum_rows(c, chosen));

        let both = ggml_mul_mat_id(c, gate_up, ggml_reshape_3d(c, input, hidden, 1, tokens), ids);
        let rows = ggml_mul_mat_id(c, down, ggml_swiglu(c, both), ids);
        let rows = ggml_mul(c, rows, ggml_reshape_3d(c, shares, 1, slots, tokens));

        let [_, slot_bytes, token_bytes, _] = (*rows).nb;
        let slot = |slot| ggml_view_2d(c, rows, hidden, tokens, token_bytes, slot * slot_bytes);
        let result = (1..top_k).fold(slot(0), |sum, index| ggml_add(c, sum, slot(index)));
        ggml_set_output(result);
        let graph = ggml_new_graph(c);
        ggml_build_forward_expand(graph, result);
        (graph, result)
    }
}
