//! Memory, streams, graphs and the limits of a launch.

use moeity_core::ops::{ALIGNMENT, Address, MemoryKind, RawStream, Runtime};
use moeity_core::{Error, Result};
use moeity_kernels::{Device, Kernel, Launch};

use crate::device::SimulatedDevice;
use crate::memory::POISON;
use crate::{Lanes, Simulator};

fn device(lanes: Lanes) -> SimulatedDevice {
    SimulatedDevice::new(Simulator::new(lanes))
}

fn refusal<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[test]
fn each_simulator_is_a_device_of_its_own() {
    let first = Simulator::new(Lanes::ThirtyTwo).backend();
    let second = Simulator::new(Lanes::SixtyFour).processors(5).backend();
    let (first, second) = (first.info(), second.info());
    assert_eq!((first.backend, first.processors, first.is_host), ("sim32", 2, false));
    assert_eq!((second.backend, second.processors, second.is_host), ("sim64", 5, false));
    assert_ne!(first.ordinal, second.ordinal);
}

#[test]
fn peers_are_live_and_of_one_backend() {
    let (own, peer) = (device(Lanes::ThirtyTwo), device(Lanes::ThirtyTwo));
    let info = peer.info().clone();
    for info in [own.info(), &info, &info] {
        own.enable_peer(info).unwrap();
    }
    assert!(refusal(own.enable_peer(device(Lanes::SixtyFour).info())).contains("sim64"));
    drop(peer);
    assert!(refusal(own.enable_peer(&info)).contains("not a live sim32 device"));
}

#[test]
fn fresh_memory_is_aligned_and_poisoned() {
    let device = device(Lanes::ThirtyTwo);
    for kind in [MemoryKind::Local, MemoryKind::Peer, MemoryKind::Mapped] {
        let address = device.allocate(5, kind).unwrap();
        assert_eq!(address.0 % ALIGNMENT as u64, 0);
        // SAFETY: the memory is the host's, and is freed last.
        unsafe {
            assert_eq!(address.slice::<u8>(5), &POISON.to_ne_bytes().repeat(3)[..5]);
            device.free(address, 5, kind).unwrap();
        }
    }
    let bytes = usize::MAX - 7;
    assert_eq!(device.allocate(bytes, MemoryKind::Local), Err(Error::OutOfMemory { bytes }));
}

#[test]
fn a_graph_runs_only_when_replayed_and_its_capture_refuses_waits() {
    let device = device(Lanes::SixtyFour);
    let (stream, event) = (device.create_stream().unwrap(), device.create_event().unwrap());
    let memory = device.allocate(3, MemoryKind::Mapped).unwrap();
    // SAFETY: each handle is live until its last use, and each range lies in `memory`.
    unsafe {
        device.upload(stream, memory, &[1, 2, 3]).unwrap();
        assert!(refusal(device.end_capture(stream)).contains("is not capturing"));

        device.begin_capture(stream).unwrap();
        assert!(device.is_capturing(stream).unwrap());
        device.copy(stream, memory, memory.offset(1), 1).unwrap();
        device.fill(stream, memory, 9, 1).unwrap();
        device.record(stream, event).unwrap();
        assert!(refusal(device.begin_capture(stream)).contains("already"));
        assert!(refusal(device.synchronize(stream)).contains("is capturing"));
        assert!(refusal(device.upload(stream, memory, &[0])).contains("is capturing"));
        assert!(refusal(device.download(stream, memory, &mut [0])).contains("is capturing"));
        assert!(refusal(device.elapsed(event, event)).contains("only in a capture"));
        device.synchronize(RawStream(0)).unwrap();
        let graph = device.end_capture(stream).unwrap();

        for expected in [[1, 2, 3], [9, 1, 3], [9, 9, 3]] {
            let mut found = [0; 3];
            device.download(stream, memory, &mut found).unwrap();
            assert_eq!(found, expected);
            device.replay(stream, graph).unwrap();
        }
        assert!(device.elapsed(event, event).unwrap().is_zero());

        device.destroy_event(event).unwrap();
        device.destroy_graph(graph).unwrap();
        device.destroy_stream(stream).unwrap();
        device.free(memory, 3, MemoryKind::Mapped).unwrap();
    }
}

#[test]
fn threads_that_share_a_stream_take_turns() {
    const BYTES: usize = 1 << 20;
    let device = device(Lanes::ThirtyTwo);
    let memory: Address = device.allocate(BYTES, MemoryKind::Local).unwrap();
    std::thread::scope(|scope| {
        for byte in [1, 2] {
            let device = &device;
            scope.spawn(move || {
                let mut found = vec![0; BYTES];
                for _ in 0..50 {
                    // SAFETY: the default stream is live, and the memory is freed after the scope.
                    unsafe {
                        device.fill(RawStream(0), memory, byte, BYTES).unwrap();
                        device.download(RawStream(0), memory, &mut found).unwrap();
                    }
                    assert!(found[1..] == found[..BYTES - 1], "a fill was torn");
                }
            });
        }
    });
    // SAFETY: no work is left.
    unsafe { device.free(memory, BYTES, MemoryKind::Local) }.unwrap();
}

#[test]
fn launches_outside_their_limits_are_refused() {
    let device = device(Lanes::SixtyFour);
    let stream = RawStream(0);
    // SAFETY: the default stream is live. It captures, so that no launch runs.
    unsafe { device.begin_capture(stream) }.unwrap();
    // SAFETY: as above.
    let launch = |launch: Launch<'_>| unsafe { device.launch(stream, &launch) };
    for kernel in Kernel::of(device.target()) {
        let argument = vec![0; kernel.argument_bytes()];
        let (threads, shared_bytes) = (kernel.max_threads(), kernel.max_shared_bytes());
        let good = Launch { kernel, blocks: 1, threads, shared_bytes, argument: &argument };
        assert!(refusal(launch(good)).contains("not loaded"));
        device.load(&[kernel]).unwrap();
        launch(good).unwrap();

        for (bad, cause) in [
            (Launch { blocks: 0, ..good }, "0 blocks"),
            (Launch { blocks: u32::MAX / threads + 1, ..good }, "blocks"),
            (Launch { threads: 0, ..good }, "0 threads"),
            (Launch { threads: 32, ..good }, "32 threads"),
            (Launch { threads: threads + 64, ..good }, "threads"),
            (Launch { shared_bytes: shared_bytes + 1, ..good }, "shared memory"),
            (Launch { argument: &argument[1..], ..good }, "argument"),
        ] {
            let message = refusal(launch(bad));
            assert!(message.contains(kernel.name()) && message.contains(cause), "{message}");
        }
    }
}

#[test]
fn a_variant_that_the_target_lacks_is_refused() {
    let message = refusal(device(Lanes::SixtyFour).load(Kernel::ALL));
    assert!(message.contains("moeity_sort_large does not exist on gfx942"), "{message}");
}
