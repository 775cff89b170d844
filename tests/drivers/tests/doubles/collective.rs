//! NCCL and RCCL, beyond what the conformance suite shows.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use moeity::collective::{NcclId, nccl, nccl_borrowed};
use moeity::{Error, Exchange, ExchangeSpec, Transport};
use moeity_conformance::patiently;

use crate::*;

/// No test gives these two peer access to each other, so one may allocate while the other waits.
fn on_two_devices<R: Send>(
    double: &Double,
    work: impl Fn(usize, &Stream, &NcclId) -> R + Sync,
) -> [R; 2] {
    let streams = [2, 3].map(|ordinal| double.open(ordinal).unwrap().stream().unwrap());
    let (id, work, streams) = (&NcclId::new(streams[0].backend()).unwrap(), &work, &streams);
    thread::scope(|scope| {
        [0, 1]
            .map(|rank| scope.spawn(move || work(rank, &streams[rank], id)))
            .map(|it| it.join().unwrap())
    })
}

fn exchange(transport: Transport) -> ExchangeSpec {
    ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, F32).transport(transport)
}

#[test]
#[ignore = "needs the doubles"]
fn an_engines_communicator_works_and_outlives_us() {
    on_each_double(|double| {
        double.cleanly(|| {
            on_two_devices(double, |rank, stream, id| {
                #[repr(C)]
                struct Id([u8; 128]);
                let (backend, mut handle) = (stream.backend(), 0);
                // SAFETY: that is its type, and the communicator is destroyed after our last use.
                let group = unsafe {
                    let join = double
                        .function::<unsafe extern "C" fn(*mut u64, i32, Id, i32) -> i32>(
                            "ncclCommInitRank",
                        );
                    let mut work = || {
                        assert_eq!(join(&mut handle, 2, Id(id.0), rank as i32), 0);
                        Ok(())
                    };
                    backend.runtime().with_device(&mut work).unwrap();
                    let error = nccl_borrowed(&double.open(1).unwrap(), handle).unwrap_err();
                    assert!(error.to_string().contains("not 1"), "{error}");
                    nccl_borrowed(backend, handle).unwrap()
                };
                for transport in [Transport::Collective, Transport::PaddedCollective] {
                    let mut layer = Layer::parallel(
                        stream,
                        Exchange::over(stream, &exchange(transport), &group).unwrap(),
                    )
                    .unwrap();
                    assert_eq!(output_of(stream, &mut layer, 1).unwrap(), expected());
                }
                drop(group);
                assert_eq!(raw!(double, "ncclCommDestroy" | "ncclCommDestroy"(handle)), 0);
            });
        });
    });
}

/// Sets a layer up on two ranks, and lets only the first `work`.
fn beside_a_silent_rank<R: Send>(
    double: &Double,
    transport: Transport,
    work: impl Fn(&Stream, &mut Layer) -> R + Sync,
) -> R {
    // Setting up has the deadline too.
    let attempt = |deadline| {
        let (spec, end) = (exchange(transport).deadline(deadline), Barrier::new(2));
        let [survivor, silent] = on_two_devices(double, |rank, stream, id| {
            let group = nccl(stream.backend(), id, rank, 2).unwrap();
            let mut layer =
                Exchange::over(stream, &spec, &group).and_then(|it| Layer::parallel(stream, it));
            let result = layer.as_mut().map(|layer| (rank == 0).then(|| work(stream, layer)));
            end.wait();
            result.map_err(|error| error.clone())
        });
        silent.and(survivor)
    };
    patiently(attempt).unwrap().unwrap()
}

#[test]
#[ignore = "needs the doubles"]
fn a_silent_rank_is_an_error_and_its_peers_kernels_are_aborted() {
    on_each_double(|double| {
        for transport in [Transport::Collective, Transport::PaddedCollective] {
            double.cleanly(|| {
                let [first, second] = beside_a_silent_rank(double, transport, |stream, layer| {
                    [(); 2].map(|()| output_of(stream, layer, 1))
                });
                assert!(matches!(&first, Err(Error::Collective { reason, .. }) if reason.contains("deadline")), "{first:?}");
                assert_eq!(second, first);
            });
        }
    });
}

#[test]
#[ignore = "needs the doubles"]
fn a_graph_that_waits_for_a_silent_rank_is_an_error_too() {
    on_each_double(|double| {
        let before = double.census();
        let survivor =
            beside_a_silent_rank(double, Transport::PaddedCollective, |stream, layer| {
                let (square, mut output) = (
                    Buffer::from_slice(stream, &values())?,
                    Buffer::new(stream, 4 * TOKENS * HIDDEN)?,
                );
                let square = square.view(F32, HIDDEN, HIDDEN)?;
                let mut weights = weights(stream, square, 1)?;
                let work = || {
                    pass(stream, layer, square, &mut weights, output.view_mut(F32, TOKENS, HIDDEN)?)
                };
                // SAFETY: the graph is dropped before all that it uses.
                let mut graph = unsafe { stream.capture(work) }?;
                graph.replay().and_then(|()| layer.exchange().unwrap().synchronize(stream))
            });
        assert!(matches!(survivor, Err(Error::Collective { .. })), "{survivor:?}");
        // The abort ends once the graph is gone.
        let has_ended = |_| {
            thread::sleep(Duration::from_millis(10));
            double.census().objects == before.objects
        };
        assert!((0..3000).any(has_ended));
    });
}
