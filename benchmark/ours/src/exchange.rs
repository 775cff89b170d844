//! One rank's dispatch and combine, over memory that it shares with other processes.

use std::ops::Range;
use std::time::Duration;

use benchmark_contender::{Request, Result, Value, Work, clock};
use moeity::{
    ADDRESS_BYTES, Dispatch, Endpoint, Exchange, ExchangeSpec, Round, Transport, View, ViewMut,
    bf16,
};
use moeity_workloads::exchange_step;

use crate::device::Device;
use crate::stages::spec;

/// Writes every rank's `len` bytes to `all`, in order.
type Gather = unsafe extern "C" fn(own: *const u8, len: usize, all: *mut u8);

struct Rank {
    exchange: Exchange,
    /// Rows, ids and weights.
    tokens: [View<'static>; 3],
    /// What each local expert multiplies its rows by, when the output is to be checked.
    factors: Vec<f32>,
    output: ViewMut<'static>,
    shared_bytes: usize,
    device: Device,
}

pub fn open(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let [input, ids, weights, factors] =
        ["input", "ids", "weights", "factors"].map(|name| device.input(request, name));
    let (input, rank, ranks) = (input?, request.number("rank")?, request.number("ranks")?);
    let spec = ExchangeSpec::new(&spec(request)?, ranks, input.rows(), input.cols(), input.dtype());
    let mut spec = spec.transport(Transport::Processes);
    if request.text("form")? == "pre-reduced" {
        spec = spec.pre_reduced();
    }
    if request.text("protocol")? == "low latency" {
        spec = spec.low_latency();
    }
    if request.has("capacity") {
        spec = spec.capacity(request.number("capacity")?);
    }

    let endpoint = Endpoint::new(&device.stream, &spec, rank)?;
    let mut addresses = vec![[0; ADDRESS_BYTES]; ranks];
    // SAFETY: the driver passes a function of this type, and there is room for every address.
    unsafe {
        let gather = std::mem::transmute::<usize, Gather>(request.number("gather")?);
        gather(endpoint.address().as_ptr(), ADDRESS_BYTES, addresses.as_mut_ptr().cast());
    }
    Ok(Box::new(Rank {
        exchange: endpoint.connect(&addresses)?,
        tokens: [input, ids?, weights?],
        factors: device.stream.read(factors?.slice_cols(spec.experts_of(rank))?)?,
        output: device.output(request, "output")?,
        shared_bytes: spec.size()?.peer_bytes,
        device,
    }))
}

impl Rank {
    fn step(&mut self, experts: impl Fn(&mut Round<'_, '_>) -> moeity::Result<()>) -> Result<()> {
        let [input, ids, weights] = self.tokens;
        let (tokens, output) = (Dispatch::new(input, ids, weights), self.output.reborrow());
        Ok(exchange_step(&self.device.stream, &mut self.exchange, tokens, output, experts)?)
    }
}

impl Work for Rank {
    fn time(&mut self, passes: Range<usize>) -> Result<Duration> {
        clock(passes, |_| self.step(|_| Ok(())))
    }

    fn publish(&mut self, _: usize) -> Result<()> {
        let factors = self.factors.clone();
        self.step(|round| {
            let mut batch = round.batch()?;
            let offsets = batch.index().offsets.host_row::<i32>(0)?.to_vec();
            for (run, factor) in offsets.windows(2).zip(&factors) {
                for row in run[0] as usize..run[1] as usize {
                    for value in batch.output().host_row_mut::<bf16>(row)? {
                        *value = bf16::from_f32(value.to_f32() * factor);
                    }
                }
            }
            Ok(())
        })
    }

    fn facts(&self) -> Value {
        let mut facts = self.device.facts();
        facts["rounds"] = self.exchange.rounds().into();
        facts["shared_bytes"] = self.shared_bytes.into();
        facts
    }
}
