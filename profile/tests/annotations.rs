//! NVTX and ROCTx, against a library that stands in for the vendors' tools.
#![cfg(target_os = "linux")]

use std::process::Command;

use moeity::PassKind;
use moeity::profile::{Capability, Options, Profiler, Window};

const CHILD: &str = "MOEITY_TEST_ANNOTATE";

/// The libraries are looked for once in a process, so each case has its own.
#[test]
fn ranges_reach_whichever_tool_is_there() {
    if std::env::var_os(CHILD).is_some() {
        return annotate();
    }
    let directory = tempfile::tempdir().unwrap();
    let [tool, old, new, absent] =
        ["tool.so", "libroctx64.so.4", "librocprofiler-sdk-roctx.so.1", "absent.so"];
    for name in [tool, old, new] {
        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
        compiler.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "tests/tool.c", "-o"]);
        compiler
            .arg(directory.path().join(name))
            .args([format!("-DNAME=\"{name}\""), format!("-Wl,-soname,{name}")]);
        assert!(compiler.status().unwrap().success());
    }
    for (settings, hears) in [
        (&[("NVTX_INJECTION64_PATH", tool), ("MOEITY_ROCTX", absent)][..], Some(tool)),
        (&[("MOEITY_ROCTX", tool)], Some(tool)),
        (&[], Some(new)),
        (&[("LD_PRELOAD", old)], Some(old)),
        (&[("NVTX_INJECTION64_PATH", absent), ("MOEITY_ROCTX", absent)], None),
    ] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("--nocapture").env(CHILD, "1").env("LD_LIBRARY_PATH", directory.path());
        let output = child
            .envs(settings.iter().map(|&(key, name)| (key, directory.path().join(name))))
            .output()
            .unwrap();
        let ranges = ["push ProfilerStep#1", "push \"a\" <b>", "pop", "push next", "pop", "pop"];
        let expected = match hears {
            Some(name) => ranges.map(|range| format!("{name} {range}\n")).concat() + "missing []\n",
            None => "missing [Annotations]\n".to_owned(),
        };
        assert_eq!(String::from_utf8_lossy(&output.stderr), expected, "{settings:?}");
    }
}

fn annotate() {
    let stream = &moeity::backend::reference().stream().unwrap();
    let options = Options::new().with(Capability::Annotations).ignore_environment();
    let profiler = Profiler::new(stream, options).unwrap();
    profiler.control().start(Window::new().first_step(1).steps(1)).unwrap();
    for _ in 0..3 {
        profiler.begin_step(stream, PassKind::Decode).unwrap();
        profiler.begin(stream, "\"a\" <b>").unwrap();
        profiler.next(stream, "next").unwrap();
    }
    eprintln!("missing {:?}", profiler.collect(stream).unwrap().missing);
}
