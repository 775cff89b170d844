use moeity::profile::TraceFile;

use super::*;

/// Ten steps, of which every third reads prompts.
fn serve(profiler: &Profiler, stream: &Stream) {
    for number in 0..10 {
        let kind = if number % 3 == 0 { PassKind::Prefill } else { PassKind::Decode };
        profiler.begin_step(stream, kind).unwrap();
        profiler.begin(stream, "forward").unwrap();
        profiler.end_step(stream).unwrap();
    }
}

fn numbers(trace: &Trace) -> Vec<u64> {
    trace.steps.iter().map(|step| step.number).collect()
}

#[test]
fn a_window_chooses_steps_phases_and_ranks() {
    let [stream, ..] = &streams();
    for (window, expected) in [
        ("first=8", &[8, 9][..]),
        ("first=2, steps=3,phase=decode", &[2, 4, 5]),
        ("phase=prefill,ranks=0+4-6", &[0, 3, 6, 9]),
        ("ranks=0-4+6", &[]),
    ] {
        let profiler = idle(stream, Options::new().rank(5, 8));
        profiler.control().start(window.parse().unwrap()).unwrap();
        serve(&profiler, stream);
        assert_eq!(numbers(&profiler.collect(stream).unwrap()), expected, "{window}");
    }
}

#[test]
fn a_wrong_window_is_explained() {
    let [stream, ..] = &streams();
    let profiler = idle(stream, Options::new().rank(0, 2));
    let file = tempfile::NamedTempFile::new().unwrap();
    for (window, cause) in [
        ("steps=many", "a whole number"),
        ("steps=0", "no steps"),
        ("phase=both", "prefill or decode"),
        ("ranks=3-1", "such as 0-3+8"),
        ("ranks=2", "there are 2 ranks"),
        ("step=1", "\"step=1\""),
        (&format!("dir={}", file.path().display()), "cannot be a directory"),
    ] {
        let error = window.parse().and_then(|window| profiler.control().start(window)).unwrap_err();
        assert!(error.to_string().contains(cause), "{window}: {error}");
        assert!(!profiler.control().is_busy());
    }
}

#[test]
fn another_thread_starts_and_stops_a_running_engine() {
    let [stream, ..] = &streams();
    let profiler = idle(stream, Options::new());
    let control = profiler.control().clone();
    serve(&profiler, stream);
    std::thread::scope(|scope| _ = scope.spawn(|| control.start(Window::new()).unwrap()));
    assert!(control.start(Window::new()).unwrap_err().to_string().contains("another is open"));
    profiler.begin_step(stream, PassKind::Decode).unwrap();
    std::thread::scope(|scope| _ = scope.spawn(|| control.stop()));
    serve(&profiler, stream);
    assert_eq!(numbers(&profiler.collect(stream).unwrap()), [10]);
    drop(profiler);
    assert!(control.start(Window::new().log()).is_err());
}

#[test]
fn each_window_writes_its_file_with_no_further_call() {
    for stream in &streams() {
        let directory = tempfile::tempdir().unwrap();
        let profiler = idle(stream, Options::new().rank(1, 2));
        for (window, name, expected) in [
            (Window::new().first_step(4), "rank1_trace.json", [4, 5]),
            (Window::new().gzip(), "rank1_trace.json.gz", [10, 11]),
        ] {
            profiler
                .control()
                .start(window.steps(2).directory(directory.path().join("new")))
                .unwrap();
            serve(&profiler, stream);
            // It counts its naps, which a busy machine lengthens along with the writer's work.
            let is_written = |_| {
                std::thread::sleep(std::time::Duration::from_millis(1));
                !profiler.control().is_busy()
            };
            assert!((0..120_000).any(is_written), "{name} is never written");
            let traces = TraceFile::read(directory.path().join("new").join(name)).unwrap();
            assert_eq!((traces[0].rank, numbers(&traces[0])), (1, expected.into()));
        }
    }
}

#[test]
fn an_open_window_is_bounded_and_written_when_the_profiler_goes() {
    let ([stream, ..], directory) = (&streams(), tempfile::tempdir().unwrap());
    let profiler = idle(stream, Options::new().capacity(6));
    profiler.control().start(Window::new().directory(directory.path())).unwrap();
    serve(&profiler, stream);
    drop(profiler);
    let traces = TraceFile::read(directory.path().join("rank0_trace.json")).unwrap();
    assert_eq!((numbers(&traces[0]), traces[0].lost), (vec![0, 1, 2], 7));
}

#[test]
fn finishing_reports_a_file_that_could_not_be_written() {
    let ([stream, ..], directory) = (&streams(), tempfile::tempdir().unwrap());
    let profiler = idle(stream, Options::new());
    profiler.control().start(Window::new().directory(directory.path())).unwrap();
    drop(directory);
    serve(&profiler, stream);
    assert!(profiler.finish(stream).unwrap_err().to_string().contains("cannot write"));
}
