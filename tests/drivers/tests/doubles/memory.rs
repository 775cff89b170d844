//! Allocating, sharing and freeing, beside captures and peers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use moeity::DType::I32;
use moeity::collective::{NcclId, nccl};
use moeity::profile::{Options, Profiler};
use moeity::{Dispatch, Endpoint, Error, Exchange, ExchangeSpec};

use crate::*;

/// One of everything that holds the driver's objects, with work still queued.
fn everything(stream: &Stream) -> Result<impl Sized + use<>> {
    let spec = ExchangeSpec::new(&spec(), 1, TOKENS, HIDDEN, F32);
    let exchange = Exchange::connect(stream, &spec, 0, |ours| Ok::<_, Error>(vec![ours.into()]))?;
    let mut buffer = Buffer::new(stream, 64)?;
    // SAFETY: the graph is dropped before the buffer.
    let graph = unsafe { stream.capture(|| buffer.fill(1)) }?;
    buffer.fill(2)?;
    let profiler = Profiler::new(stream, Options::new())?;
    Ok((graph, buffer, profiler, local(stream)?, Layer::parallel(stream, exchange)?))
}

#[test]
#[ignore = "needs the doubles"]
fn a_drop_leaves_an_engines_capture_whole() {
    const GLOBAL: u32 = 0;
    on_each_double(|double| {
        double.cleanly(|| {
            let backend = double.open(0).unwrap();
            let engines = backend.stream().unwrap();
            let (handle, mut recording) = (engines.handle(), 0_u64);
            // The second is on a backend of its own, whose kernels are unloaded with it.
            let made = [engines.clone(), double.open(0).unwrap().stream().unwrap()];
            let mut made = Some(made.map(|stream| everything(&stream).unwrap()));
            let mut capture = || {
                assert_eq!(
                    raw!(
                        double,
                        "cuStreamBeginCapture_v2" | "hipStreamBeginCapture"(handle, GLOBAL)
                    ),
                    0
                );
                made = None;
                assert_eq!(
                    raw!(
                        double,
                        "cuStreamEndCapture" | "hipStreamEndCapture"(handle, &raw mut recording)
                    ),
                    0
                );
                assert_eq!(raw!(double, "cuGraphDestroy" | "hipGraphDestroy"(recording)), 0);
                Ok(())
            };
            backend.runtime().with_device(&mut capture).unwrap();
            assert_eq!(double.census().queued, 0);
        });
    });
}

#[test]
#[ignore = "needs the doubles"]
fn a_panic_ends_a_capture() {
    on_each_double(|double| {
        double.cleanly(|| {
            let stream = double.open(0).unwrap().stream().unwrap();
            // SAFETY: no graph comes of it.
            let capture = || unsafe { stream.capture(|| panic!("the engine's")) };
            assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());
            assert_eq!(stream.is_capturing(), Ok(false));
            assert_eq!(output_of(&stream, &mut local(&stream).unwrap(), 2).unwrap(), expected());
        });
    });
}

#[test]
#[ignore = "needs the doubles"]
fn shared_memory_that_is_too_small_is_refused() {
    const BYTES: usize = 2 << 20;
    /// Where the doubles' handle names its process, since they open only another's.
    const PROCESS: usize = 32;
    on_each_double(|double| {
        double.cleanly(|| {
            let backend = double.open(0).unwrap();
            let (address, mut handle) = backend.runtime().allocate_shared(BYTES).unwrap();
            handle[PROCESS] ^= 1;
            let error = backend.runtime().open_shared(&handle, BYTES + 1).unwrap_err();
            assert!(error.to_string().contains("2097152 bytes, but 2097153 are needed"), "{error}");
            let opened = backend.runtime().open_shared(&handle, BYTES).unwrap();
            // SAFETY: no work uses either.
            unsafe {
                backend.runtime().close_shared(opened).unwrap();
                backend.runtime().free_shared(address).unwrap();
            }
        });
    });
}

#[test]
#[ignore = "needs the doubles"]
fn allocating_waits_for_a_peer_that_waits_for_us() {
    on_each_double(|double| {
        let streams = [0, 1].map(|ordinal| double.open(ordinal).unwrap().stream().unwrap());
        let spec = ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, F32).max_rounds(1);
        let spec = spec.deadline(Duration::from_millis(1));
        let endpoints = [0, 1].map(|rank| Endpoint::new(&streams[rank], &spec, rank).unwrap());
        let addresses = endpoints.each_ref().map(|endpoint| endpoint.address().to_vec());
        let [_ours, mut theirs] = endpoints.map(|it| it.connect(&addresses).unwrap());
        let nothing = Buffer::new(&streams[1], 0).unwrap();
        let none = |dtype, cols| nothing.view(dtype, 0, cols).unwrap();
        let tokens = Dispatch::new(none(F32, HIDDEN), none(I32, 2), none(F32, 2));
        std::mem::forget(theirs.dispatch(&streams[1], tokens.without_host_wait()).unwrap());

        assert_ne!(double.census().queued, 0);
        let _buffer = Buffer::new(&streams[0], 16).unwrap();
        assert!(matches!(theirs.check(), Err(Error::PeerLost { peer: 0, .. })));
    });
}

#[test]
#[ignore = "needs the doubles"]
fn threads_whose_cards_are_peers_gather_without_a_deadlock() {
    on_each_double(|double| {
        double.cleanly(|| {
            let streams = [0, 1].map(|ordinal| double.open(ordinal).unwrap().stream().unwrap());
            let [first, second] = streams.each_ref().map(Stream::backend);
            first.runtime().enable_peer(second.info()).unwrap();
            let id = &NcclId::new(first).unwrap();
            thread::scope(|scope| {
                for (rank, stream) in streams.iter().enumerate() {
                    scope.spawn(move || {
                        let group = nccl(stream.backend(), id, rank, 2).unwrap();
                        for turn in 0..20 {
                            let all = group.all_gather(
                                stream,
                                &[turn + rank as u8],
                                Duration::from_secs(60),
                            );
                            assert_eq!(all.unwrap(), [turn, turn + 1]);
                        }
                    });
                }
            });
        });
    });
}
