//! Threads that part, meet and wait.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;
use std::{array, ptr, thread};

use moeity_sim::POISON;

use crate::{run, run_on};

#[track_caller]
fn check(body: &str, expected: impl Fn(u32) -> u32) {
    assert_eq!(run(body), Ok(array::from_fn(|thread| expected(thread as u32))), "{body}");
}

#[test]
fn shuffles_keep_to_their_segments() {
    // Segments of 8 lanes, as CUDA's `width` encodes them.
    check("shfl.sync.up.b32 %r, %t, 3, 0x1800, -1;", |t| if t % 8 < 3 { t } else { t - 3 });
    check("shfl.sync.down.b32 %r, %t, 3, 0x181f, -1;", |t| if t % 8 > 4 { t } else { t + 3 });
    check("shfl.sync.idx.b32 %r, %t, 42, 0x181f, -1;", |t| t / 8 * 8 + 2);
    check("shfl.sync.bfly.b32 %r, %t, 8, 0x181f, -1;", |t| t & !8);
    let in_range = "shfl.sync.down.b32 %s|%p, %t, 1, 31, -1; selp.u32 %r, 1, 0, %p;";
    check(in_range, |t| (t % 32 != 31).into());
}

#[test]
fn collectives_take_in_their_members_alone() {
    let halves = "and.b32 %s, %t, 16; shl.b32 %s, 0xffff, %s; setp.lt.u32 %p, %t, 20;";
    let check_halves = |text: &str, expected: [u32; 4]| {
        check(&format!("{halves} {text}"), |t| expected[t as usize / 16]);
    };
    check_halves("vote.sync.ballot.b32 %r, %p, %s;", [0xffff, 0xf_0000, 0, 0]);
    check_halves("vote.sync.all.pred %p, %p, %s; selp.u32 %r, 1, 0, %p;", [1, 0, 0, 0]);
    check_halves("vote.sync.any.pred %p, %p, %s; selp.u32 %r, 1, 0, %p;", [1, 1, 0, 0]);
    check_halves("redux.sync.add.u32 %r, %t, %s;", [120, 376, 632, 888]);
    check_halves("sub.s32 %r, %t, 20; redux.sync.max.s32 %r, %r, %s;", [-5_i32 as u32, 11, 27, 43]);
    check_halves("sub.s32 %r, %t, 20; redux.sync.max.u32 %r, %r, %s;", [-5_i32 as u32, !0, 27, 43]);
    check(&format!("{halves} and.b32 %r, %t, 1; match.any.sync.b32 %r, %r, %s;"), |t| {
        0x5555 << (t & 17)
    });
}

#[test]
fn a_collective_waits_for_lanes_that_come_by_another_way() {
    let body = "mov.u32 %r, 0; bra test;
        meet: shfl.sync.bfly.b32 %r, %r, 1, 31, -1; bra end;
        again: add.u32 %r, %r, 1;
        test: setp.lt.u32 %p, %r, %t; @%p bra again; bra meet;
        end:";
    check(body, |t| t ^ 1);
}

#[test]
fn a_barrier_orders_shared_memory_and_a_missing_one_shows() {
    let sum = |barrier| {
        let body = format!(
            "setp.eq.u32 %p, %t, 0; @%p st.shared.u32 [shared+60], 0; bar.sync 0;
             atom.shared.add.u32 %s, [shared+60], %t; {barrier}
             mov.u64 %d, shared; cvta.shared.u64 %d, %d; ld.u32 %r, [%d+60];"
        );
        run(&body).unwrap()
    };
    assert_eq!(sum("bar.sync 0;"), [2016; 64]);
    assert_ne!(sum(""), [2016; 64]);
}

#[test]
fn fresh_registers_and_shared_memory_are_poisoned() {
    let poison = u32::from(POISON) * 0x1_0001;
    // The storage of this launch is used again.
    check("mov.u32 %r, 5; st.shared.u32 [shared], 5;", |_| 5);
    check("ld.shared.u32 %r, [shared];", |_| poison);
    check("setp.eq.u32 %p, %t, 3; @%p mov.u32 %r, 5;", |t| if t == 3 { 5 } else { poison });
}

#[test]
fn a_thread_that_spins_starves_neither_its_warp_nor_its_block() {
    for signaller in [1, 63] {
        let body = format!(
            "mov.u32 %r, 7; setp.eq.u32 %p, %t, {signaller}; @%p bra signal;
             spin: ld.acquire.gpu.u32 %r, [%words]; setp.eq.u32 %p, %r, 0; @%p bra spin; bra end;
             signal: st.release.gpu.u32 [%words], 7;
             end:"
        );
        check(&body, |_| 7);
    }
}

/// Leaves word 0 in `%r` once it is set, or 0 after a deadline of a millisecond.
const WAIT: &str = "mov.u64 %d, %globaltimer; add.u64 %d, %d, 1000000;
    look: mov.u64 %e, %globaltimer; ld.acquire.sys.u32 %r, [%words];
    setp.ne.u32 %p, %r, 0; @%p bra end;
    nanosleep.u32 32; setp.lt.u64 %p, %e, %d; @%p bra look;
    end:";

#[test]
fn a_deadline_passes_for_a_silent_peer_and_never_for_one_that_works() {
    check(WAIT, |_| 0);

    let words = [const { AtomicU32::new(0) }; 32];
    let run = |body: &str| {
        run_on(body, ptr::slice_from_raw_parts_mut(words.as_ptr() as *mut u32, 32)).unwrap();
    };
    // It says in word 1 that it has begun, and then works for far longer than the deadline.
    let work = "st.release.sys.u32 [%words+4], 1; mov.u32 %s, 0;
        count: add.u32 %s, %s, 1; setp.lt.u32 %p, %s, 10000000; @%p bra count;
        st.release.sys.u32 [%words], 7; ret;";
    thread::scope(|scope| {
        let worker = scope.spawn(|| run(work));
        while words[1].load(Acquire) == 0 && !worker.is_finished() {
            thread::yield_now();
        }
        run(WAIT);
    });
    assert_eq!(words.map(AtomicU32::into_inner), [7; 32]);
}
