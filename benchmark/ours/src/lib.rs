//! moeity as a contender, through its public interface, and the machine's limits.

mod device;
mod exchange;
mod heap;
mod layer;
mod limits;
mod stages;

use benchmark_contender::{Request, Result, Work};

use crate::device::Device;

fn open(request: &Request) -> Result<Box<dyn Work>> {
    let device = || Device::open(request);
    match request.text("work")? {
        "nothing" => device()?.repeat(|_, _| Ok(())),
        "route" => stages::route(device()?, request),
        "sort" => stages::sort(device()?, request),
        "move" => stages::move_rows(device()?, request),
        "device copy" => stages::copy(device()?, request),
        "layer" => layer::open(device()?, request),
        "exchange" => exchange::open(device()?, request),
        "read" => limits::read(request),
        "memcpy" => limits::memcpy(request),
        "fma" => limits::fma(request),
        work => Err(format!("moeity has no work called `{work}`").into()),
    }
}

benchmark_contender::export!(open);
