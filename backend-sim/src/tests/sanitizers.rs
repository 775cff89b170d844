//! The sanitizers report what they should. The other tests show that they report nothing else.

use std::process::Command;
use std::{env, thread};

use super::Probe;
use crate::Lanes::{SixtyFour, ThirtyTwo};
use crate::MatrixCores::Nvidia;

/// Runs the calling test again in a child process, where a sanitizer must stop `fault`.
fn reports(among: &str, report: &str, fault: impl FnOnce()) {
    const CHILD: &str = "MOEITY_EXPECT_REPORT";
    if env::var_os(CHILD).is_some() {
        return fault();
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .envs([(CHILD, "1"), ("MOEITY_RACES", among)])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&child.stderr);
    assert!(!child.status.success() && text.contains(report), "no `{report}` in: {text}");
}

#[cfg(sanitizer = "address")]
fn stops(report: &str, probe: Probe) {
    reports("threads", report, || drop(probe.run(4)));
}

#[test]
#[cfg(sanitizer = "address")]
fn one_byte_past_shared_memory() {
    let mut probe = Probe::new("write_shared_byte", ThirtyTwo).n(13);
    probe.grid.shared_bytes = 13;
    stops("heap-buffer-overflow", probe);
}

#[test]
#[cfg(sanitizer = "address")]
fn one_word_past_global_memory() {
    stops("heap-buffer-overflow", Probe::new("write_word_at_byte", SixtyFour).n(16));
}

#[test]
#[cfg(sanitizer = "address")]
fn a_misaligned_word() {
    stops("misaligned address", Probe::new("write_word_at_byte", ThirtyTwo).n(2));
}

#[cfg(sanitizer = "thread")]
fn races(among: &str, probe: Probe) {
    reports(among, "ThreadSanitizer: data race", || drop(probe.run(1024)));
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_shuffle_orders_no_memory() {
    races("threads", Probe::new("after_shuffle", SixtyFour).n(1));
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_wave_barrier_orders_only_its_wave() {
    races("threads", Probe::new("after_sync_wave", ThirtyTwo).n(32));
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_race_in_a_block_larger_than_the_slots() {
    let mut probe = Probe::new("after_sync_wave", SixtyFour).n(512);
    (probe.grid.threads, probe.grid.shared_bytes) = (1024, 4096);
    races("threads", probe);
}

#[test]
#[cfg(sanitizer = "thread")]
fn copies_of_structs_are_watched() {
    races("threads", Probe::new("copies_collide", ThirtyTwo));
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_block_barrier_orders_only_its_block() {
    let mut probe = Probe::new("blocks_collide", SixtyFour).blocks(2);
    probe.grid.threads = 1024;
    races("blocks", probe);
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_relaxed_flag_publishes_nothing() {
    reports("threads", "ThreadSanitizer: data race", || {
        super::waiting::handshake("relaxed_signal", |_| ());
    });
}

#[test]
#[cfg(sanitizer = "address")]
fn a_copy_past_shared_memory() {
    let mut probe = Probe::on("neighbours_copy", Nvidia);
    probe.grid.shared_bytes -= 1;
    reports("threads", "heap-buffer-overflow", || drop(probe.run_aligned(&[0; 640])));
}

#[test]
#[cfg(sanitizer = "address")]
fn an_operand_past_shared_memory() {
    let probe = Probe::on("product_bf16", Nvidia).n(16);
    reports("threads", "heap-buffer-overflow", || drop(probe.run_aligned(&[0; 1536])));
}

#[test]
#[cfg(sanitizer = "thread")]
fn a_copy_that_lands_after_the_barrier() {
    let probe = Probe::on("neighbours_copy", Nvidia).n(1);
    reports("threads", "ThreadSanitizer: data race", || drop(probe.run_aligned(&[0; 640])));
}
