//! ggml as a contender: a Qwen3 layer from the operations that llama.cpp uses for one.

mod graph;
mod repack;

use std::ops::Range;
use std::ptr;
use std::time::Duration;

use benchmark_contender::{Request, Result, Tensor, Work, clock};
use llama_cpp_sys_2::*;

struct Layer {
    pool: Tensor,
    output: Tensor,
    /// The graph's input.
    batch: Vec<f32>,
    workspace: Vec<u8>,
    context: *mut ggml_context,
    allocator: ggml_gallocr_t,
    graph: *mut ggml_cgraph,
    result: *mut ggml_tensor,
    plan: ggml_cplan,
    _repacked: Option<repack::Repacked>,
}

fn open(request: &Request) -> Result<Box<dyn Work>> {
    let (pool, output) = (request.tensor("input")?, request.tensor("output")?);
    let (threads, top_k) = (request.number("threads")?.try_into()?, request.number("top_k")?);
    if [&pool, &output].iter().any(|tensor| tensor.dtype != "float32") {
        return Err("ggml's activations are float32".into());
    }
    let mut weights = graph::Weights::of(request)?;
    let mut batch = vec![0.0; output.rows * output.cols];
    // SAFETY: ggml aborts where it cannot make an object, and `Layer` keeps each for as long as
    // the graph. The driver keeps the weights.
    unsafe {
        ggml_cpu_init();
        let mem_size = 256 * ggml_tensor_overhead() + ggml_graph_overhead();
        let context =
            ggml_init(ggml_init_params { mem_size, mem_buffer: ptr::null_mut(), no_alloc: true });
        let (graph, result) = graph::layer(context, &mut weights, &mut batch, top_k);
        // As in llama.cpp, intermediate tensors reuse one another's memory.
        let allocator = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
        let pool_of_threads = ggml_threadpool_new(&mut ggml_threadpool_params_default(threads));
        let plan = ggml_graph_plan(graph, threads, pool_of_threads);
        let workspace = vec![0; plan.work_size];
        let mut layer = Layer {
            pool,
            output,
            batch,
            workspace,
            context,
            allocator,
            graph,
            result,
            plan,
            _repacked: weights.repacked,
        };
        layer.plan.work_data = layer.workspace.as_mut_ptr();
        if !ggml_gallocr_alloc_graph(allocator, graph) {
            return Err("ggml could not allocate its graph".into());
        }
        Ok(Box::new(layer))
    }
}

impl Layer {
    fn pass(&mut self, index: usize) -> Result<()> {
        let tokens = self.pool.batch(index, self.output.rows);
        assert_eq!(tokens.len(), size_of_val(&self.batch[..]));
        // SAFETY: the input is that long, and everything in the graph and the plan is alive.
        let status = unsafe {
            tokens.as_ptr().copy_to_nonoverlapping(self.batch.as_mut_ptr().cast(), tokens.len());
            ggml_graph_compute(self.graph, &mut self.plan)
        };
        if status == GGML_STATUS_SUCCESS { Ok(()) } else { Err(format!("status {status}").into()) }
    }
}

impl Work for Layer {
    fn time(&mut self, passes: Range<usize>) -> Result<Duration> {
        let time = clock(passes, |index| self.pass(index));
        // SAFETY: the threads are alive. They would spin on; the next graph wakes them.
        unsafe { ggml_threadpool_pause(self.plan.threadpool) };
        time
    }

    fn publish(&mut self, pass: usize) -> Result<()> {
        self.time(pass..pass + 1)?;
        // SAFETY: the result is a contiguous tensor on the host, and only we hold the output.
        unsafe {
            let (data, len) = (ggml_get_data(self.result).cast(), ggml_nbytes(self.result));
            self.output.bytes_mut().copy_from_slice(std::slice::from_raw_parts(data, len));
        }
        Ok(())
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // SAFETY: each was made in `open`, and is not used again.
        unsafe {
            ggml_threadpool_free(self.plan.threadpool);
            ggml_gallocr_free(self.allocator);
            ggml_free(self.context);
        }
    }
}

benchmark_contender::export!(open);
