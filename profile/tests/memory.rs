//! What the profiler allocates. Each thread is counted alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{BufWriter, Write};

use moeity::profile::{Analysis, Options, Profiler, Scope, Window};
use moeity::{DType, PassKind, View};

struct Counting;

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: it is the system's allocator. The other methods come to these two by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        LIVE.set(LIVE.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(LIVE.get()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn serving_allocates_nothing_while_a_window_opens_is_written_and_closes() {
    let (stream, directory) =
        (&moeity::backend::cpu().unwrap().stream().unwrap(), tempfile::tempdir().unwrap());
    let profiler = Profiler::new(stream, Options::new().ignore_environment()).unwrap();
    profiler
        .control()
        .start(Window::new().first_step(100).steps(500).directory(directory.path()))
        .unwrap();
    let tags: Vec<_> = (0..50).map(|tag| format!("tag {tag}")).collect();

    let before = CALLS.get();
    for step in 0..1000 {
        profiler.begin_step(stream, PassKind::Decode).unwrap();
        let scope =
            Scope::new(&tags[step % 50]).shape((DType::F32, 1, 1)).experts(View::vector(&[1, 2]));
        profiler.span(stream, scope, || profiler.next(stream, "next")).unwrap();
    }
    profiler.finish(stream).unwrap();
    assert_eq!(CALLS.get(), before);
    assert!(directory.path().join("rank0_trace.json").metadata().unwrap().len() > 100_000);
}

/// The most memory that it takes to report on about `megabytes` of events whose names repeat
/// after `names`.
fn peak_for(megabytes: usize, names: usize) -> usize {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut out = BufWriter::new(file.as_file());
    write!(out, "{{\"traceEvents\": [{{}}").unwrap();
    let events = megabytes * 1_000_000 / 140;
    for event in 0..events {
        let (name, cat) = (event % names, if event % 2 == 0 { "cpu_op" } else { "kernel" });
        let args =
            format_args!("{{\"correlation\": {event}, \"stream\": 7, \"grid\": [128, 1, 1]}}");
        let fields = format_args!("\"name\": \"kernel_{name}\", \"ts\": {event}.125, \"dur\": 0.5");
        writeln!(out, ",{{\"ph\": \"X\", \"cat\": \"{cat}\", {fields}, \"args\": {args}}}")
            .unwrap();
    }
    out.write_all(b"]}").and_then(|()| out.flush()).unwrap();

    let before = LIVE.get();
    PEAK.set(before);
    let mut analysis = Analysis::new();
    analysis.add_file(&file).unwrap();
    let report = serde_json::json!(analysis.report());
    assert_eq!(report["ranks"][0]["own_us"], (events / 2) as f64 * 0.5);
    (PEAK.get() - before) as usize
}

#[test]
fn reading_takes_no_more_memory_for_a_larger_trace() {
    let [small, large] = [1, 16].map(|megabytes| peak_for(megabytes, 100));
    assert!(large < small + 10_000 && large < 200_000, "{small}, {large}");
}

#[test]
#[ignore = "writes and reads 1 GB"]
fn a_gigabyte_of_different_names_is_read_in_a_hundredth_of_that() {
    let peak = peak_for(1000, usize::MAX);
    assert!(peak < 10_000_000, "{peak}");
}
