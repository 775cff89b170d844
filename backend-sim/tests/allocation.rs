//! A warm stream launches and replays without allocating.
#![cfg(not(any(sanitizer = "address", sanitizer = "thread")))]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use moeity_core::{Buffer, DType, Moe, Result, RouteInput, Router, Spec};
use moeity_sim::{Lanes, Simulator};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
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
fn a_warm_launch_does_not_allocate() -> Result<()> {
    let backend = Simulator::new(Lanes::SixtyFour).backend();
    let stream = backend.stream()?;
    let moe = Moe::plan(&backend, &Spec::new(4, 2).router(Router::softmax()))?;
    let logits = Buffer::from_slice(&stream, &[0.0f32, 3.0, 1.0, 2.0].repeat(50))?;
    let (mut ids, mut weights) = (Buffer::new(&stream, 400)?, Buffer::new(&stream, 400)?);
    let mut route = || {
        let input = RouteInput::new(logits.view(DType::F32, 50, 4)?);
        let (ids, weights) =
            (ids.view_mut(DType::I32, 50, 2)?, weights.view_mut(DType::F32, 50, 2)?);
        moe.route(&stream, &input, ids, weights)
    };
    route()?;
    // SAFETY: the buffers and the plan outlive the graph.
    let mut graph = unsafe { stream.capture(&mut route) }?;

    let before = ALLOCATIONS.get();
    for _ in 0..10 {
        route()?;
        graph.replay()?;
    }
    assert_eq!(ALLOCATIONS.get(), before);

    ids.fill(0)?;
    graph.replay()?;
    assert_eq!(ids.to_vec::<i32>()?, [1, 3].repeat(50));
    Ok(())
}
