//! Being a guest in an engine.

use moeity::{Endpoint, ExchangeSpec, Layout};

use crate::*;

#[test]
#[ignore = "needs the doubles"]
fn an_engines_context_stream_and_memory_work_and_outlive_us() {
    on_each_double(|double| {
        double.cleanly(|| {
            let [mut context, mut stream, mut memory, mut current] = [0_u64; 4];
            let bytes = 4 * HIDDEN * HIDDEN;
            assert_eq!(raw!(double, "cuInit" | "hipInit"(0)), 0);
            match double.is_cuda {
                true => assert_eq!(raw!(double, "cuCtxCreate_v2" | ""(&raw mut context, 0, 1)), 0),
                false => assert_eq!(raw!(double, "" | "hipSetDevice"(1)), 0),
            }
            assert_eq!(
                raw!(double, "cuStreamCreate" | "hipStreamCreateWithFlags"(&raw mut stream, 1)),
                0
            );
            assert_eq!(raw!(double, "cuMemAlloc_v2" | "hipMalloc"(&raw mut memory, 2 * bytes)), 0);

            // The created stream, the default one and this thread's.
            for handle in [stream, 0, 2] {
                // SAFETY: the context, the stream and the memory outlive all that is made here.
                double.cleanly(|| unsafe {
                    let backend = if double.is_cuda {
                        moeity::backend::cuda_in_context(context)
                    } else {
                        double.open(1)
                    };
                    let stream = &backend.unwrap().borrow_stream(handle);
                    assert_eq!(stream.backend().info().ordinal, 1);
                    let view = |offset, rows| {
                        ViewMut::from_raw(memory + offset, F32, rows, HIDDEN, HIDDEN).unwrap()
                    };
                    let (square, output) = (|| view(0, HIDDEN), || view(bytes as u64, TOKENS));
                    stream.write(square(), &values()).unwrap();
                    let (mut layer, mut weights) =
                        (local(stream).unwrap(), weights(stream, square().into_view(), 2).unwrap());
                    pass(stream, &mut layer, square().into_view(), &mut weights, output()).unwrap();
                    assert_eq!(stream.read::<f32>(output().into_view()).unwrap(), expected());
                });
            }

            // Work on another device leaves the engine's current.
            let other = double.open(0).unwrap().stream().unwrap();
            assert_eq!(output_of(&other, &mut local(&other).unwrap(), 2).unwrap(), expected());
            assert_eq!(raw!(double, "cuCtxGetCurrent" | "hipGetDevice"(&raw mut current)), 0);
            assert_eq!(current, if double.is_cuda { context } else { 1 });

            assert_eq!(raw!(double, "cuMemFree_v2" | "hipFree"(memory)), 0);
            assert_eq!(raw!(double, "cuStreamDestroy_v2" | "hipStreamDestroy"(stream)), 0);
            assert_eq!(raw!(double, "cuCtxDestroy_v2" | "hipSetDevice"(context)), 0);
        });
    });
}

#[test]
#[ignore = "needs the doubles"]
fn one_thread_drives_several_devices_and_waits_for_none() {
    on_each_double(|double| {
        double.cleanly(|| {
            let streams = [0, 1, 2].map(|ordinal| double.open(ordinal).unwrap().stream().unwrap());
            let squares =
                streams.each_ref().map(|stream| Buffer::from_slice(stream, &values()).unwrap());
            let square = |device: usize| squares[device].view(F32, HIDDEN, HIDDEN).unwrap();
            let mut parts = [0, 1, 2].map(|device| {
                let stream = &streams[device];
                (
                    local(stream).unwrap(),
                    weights(stream, square(device), 2).unwrap(),
                    Buffer::new(stream, 4 * TOKENS * HIDDEN).unwrap(),
                )
            });
            let before = double.census();
            for (device, (layer, weights, output)) in parts.iter_mut().enumerate() {
                pass(
                    &streams[device],
                    layer,
                    square(device),
                    weights,
                    output.view_mut(F32, TOKENS, HIDDEN).unwrap(),
                )
                .unwrap();
            }
            // Gate; route and sort; permute; two for the experts; combine.
            assert_eq!(double.census(), Census { queued: 3 * 6, ..before });
            parts
                .iter()
                .for_each(|(_, _, output)| assert_eq!(output.to_vec::<f32>().unwrap(), expected()));
        });
    });
}

#[test]
#[ignore = "needs the doubles"]
fn an_exchange_allocates_what_its_size_says() {
    on_each_double(|double| {
        let stream = double.open(0).unwrap().stream().unwrap();
        let base = ExchangeSpec::new(&Spec::new(60, 4), 7, 33, 2880, moeity::DType::BF16);
        let fp8 = base.quantize(moeity::DType::F8E4M3Fn, moeity::ScaleLayout::ColumnMajor);
        for spec in [
            base,
            base.by_token().capacity(50),
            base.layout(Layout::masked(16)),
            fp8.layout(Layout::contiguous(128)),
            fp8.low_latency(),
        ] {
            let size = spec.size().unwrap();
            let spared = if double.is_cuda { size.uncached_only_bytes } else { 0 };
            for rank in [0, 6] {
                let before = double.census().bytes;
                let _endpoint = Endpoint::new(&stream, &spec, rank).unwrap();
                assert_eq!(double.census().bytes - before, (size.total_bytes - spared) as u64);
            }
        }
    });
}
