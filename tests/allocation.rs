//! After set-up, no thread allocates. It is the only test here, since the count is the process's.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use common::*;
use moeity::backend::Cpu;
use moeity::{DType, ExchangeSpec, Layer, Placement, Recorder, RecorderSpec, Replicas, Topology};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it is the system's allocator. The other methods come to these two by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_thousand_threaded_steps_allocate_nothing() {
    let streams = [(); 3].map(|()| Cpu::new().threads(2).backend().unwrap().stream().unwrap());
    // Two ranks, with several rounds and replicas, and a layer on one device beside them.
    let exchange = ExchangeSpec::new(&spec(), 2, TOKENS, HIDDEN, DType::F32)
        .capacity(2 * TOKENS)
        .expert_slots(10);
    let placement = &Placement::trivial(Topology::new(2, 10).unwrap(), 1, EXPERTS).unwrap();
    let mut layers = parallel(&streams[..2], &exchange);
    layers.push(
        Layer::local(&streams[2], &spec(), moeity::Layout::aligned(4), exchange.largest_batch())
            .unwrap(),
    );

    let (model, together) = (Model::new(), Barrier::new(3));
    std::thread::scope(|scope| {
        for (rank, (layer, stream)) in layers.iter_mut().zip(&streams).enumerate() {
            let (model, together) = (&model, &together);
            scope.spawn(move || {
                let experts = if rank < 2 { exchange.experts_of(rank) } else { 0..EXPERTS };
                let mut block = model.block(
                    stream,
                    experts.map(|slot| slot % EXPERTS),
                    layer.max_rows().unwrap(),
                );
                let sizes = layer
                    .exchange()
                    .map_or(RecorderSpec::new(&spec(), 1), |it| RecorderSpec::for_exchange(it, 1));
                block
                    .recorder
                    .insert(Recorder::new(stream, &sizes.passes(9).tokens(500)).unwrap())
                    .start()
                    .unwrap();
                block.replicas =
                    (rank < 2).then(|| Replicas::new(stream, placement, rank).unwrap());
                let mut output = vec![0.0; TOKENS * HIDDEN];
                together.wait();
                let before = ALLOCATIONS.load(Ordering::Relaxed);
                for step in 0..1000 {
                    let tokens = [1, 0, 7, TOKENS][step % 4];
                    block.pass(stream, layer, &mut output[..tokens * HIDDEN]).unwrap();
                }
                let after = ALLOCATIONS.load(Ordering::Relaxed);
                together.wait();
                assert!(
                    before > 0 && layer.exchange().is_none_or(|exchange| exchange.rounds() > 1)
                );
                assert_eq!(after, before);
            });
        }
    });
}
