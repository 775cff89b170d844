//! What is refused, and what is reported.

use moeity_ptx::Module;

use crate::{HEAD, TAIL, run};

#[track_caller]
fn assert_names(error: Option<String>, causes: &[&str]) {
    let error = error.expect("it fails");
    assert!(error.starts_with("probe, "), "{error}");
    assert!(causes.iter().all(|cause| error.contains(cause)), "{causes:?} not in: {error}");
}

#[test]
fn what_is_unknown_is_refused_at_load_even_if_it_would_never_run() {
    for (text, cause) in [
        ("sad.u32 %r, %r, %r, %r;", "unknown instruction sad.u32"),
        ("add.sat.s32 %r, %r, %r;", "unknown instruction add.sat.s32"),
        ("add.f32 %r, %r, %r;", "unknown instruction add.f32"),
        ("mul.rn.ftz.f32 %r, %r, %r;", "unknown instruction mul.rn.ftz.f32"),
        ("div.approx.f32 %r, %r, %r;", "unknown instruction div.approx.f32"),
        ("mul.bf16x2 %r, %r, %r;", "unknown instruction mul.bf16x2"),
        ("add.rn.f64 %d, %d, %d;", "unknown instruction add.rn.f64"),
        ("cvt.rz.f16.f32 %h, %r;", "unknown instruction cvt.rz.f16.f32"),
        ("prmt.b32.f4e %r, %r, %r, %r;", "unknown instruction prmt.b32.f4e"),
        ("ld.local.u32 %r, [%d];", "unknown instruction ld.local.u32"),
        ("atom.global.add.f32 %r, [%d], %r;", "unknown instruction atom.global.add.f32"),
        ("bar.sync 1, 32;", "unknown operand 32"),
        ("mov.u32 %r, %tid.y;", "unknown operand %tid.y"),
        ("bra nowhere;", "unknown label"),
        (".shared .b8 fixed[4];", "unknown directive"),
    ] {
        let refusal = Module::load(&format!("{HEAD}ret;\n{text}{TAIL}")).err();
        assert_names(refusal, &["PTX line 15", cause]);
    }
}

#[test]
fn a_misaligned_access_is_reported() {
    for (text, cause) in [
        ("ld.global.v2.u32 {%r, %s}, [%own];", "lane 1 has a misaligned 8-byte access"),
        ("st.shared.u16 [shared+1], 0;", "lane 0 has a misaligned 2-byte access at 0x1"),
        ("atom.add.u32 %r, [%words+2], 1;", "misaligned 4-byte access"),
    ] {
        assert_names(run(text).err(), &["PTX line 14", cause]);
    }
}

#[test]
fn an_overrun_is_reported() {
    let shared = "overruns shared memory of 64 bytes";
    for (text, cause) in [
        ("ld.shared.u8 %r, [%t+1];", "lane 31 overruns shared memory of 64 bytes, at byte 64"),
        ("st.shared.u32 [shared+-4], 0;", shared),
        ("mov.u64 %d, shared; cvta.shared.u64 %d, %d; st.u64 [%d+64], 0;", shared),
        ("ld.param.u32 %r, [words+8];", "overruns the parameter of 8 bytes"),
        ("ld.global.u32 %r, [%own+4];", "overruns a global allocation of 256 bytes, at byte 256"),
        ("mov.u64 %d, 0; ld.u32 %r, [%d];", "overruns a global allocation of 0 bytes"),
    ] {
        assert_names(run(text).err(), &["block 0", "PTX line 14", cause]);
    }
}

#[test]
fn a_divergent_barrier_is_reported() {
    for (threads, rest, places) in [
        (32, "@%p ret;\nbar.sync 0;", ["of warp 1 at PTX line 15", "32 threads have exited"]),
        (4, "@%p ret;\nbar.sync 0;", ["0xfffffff0 of warp 0 at PTX line 15", "4 threads have"]),
        (32, "@%p bar.sync 0;\n@!%p bar.sync 0;", ["0 at PTX line 14", "1 at PTX line 15"]),
    ] {
        let error = run(&format!("setp.lt.u32 %p, %t, {threads}; {rest}")).err();
        assert_names(error, &["a divergent barrier", places[0], places[1]]);
    }
}

#[test]
fn a_divergent_or_wrongly_masked_collective_is_reported() {
    let divergent = "a divergent warp collective: lanes 0x000000ff of warp 0";
    for (text, cause) in [
        ("@%p shfl.sync.idx.b32 %r, %t, 0, 31, -1;", divergent),
        ("@%p bar.warp.sync -1; bar.sync 0;", divergent),
        (
            "selp.b32 %s, 0x1ff, -1, %p; redux.sync.max.u32 %r, %t, %s;",
            "a divergent warp collective",
        ),
        ("@%p vote.sync.ballot.b32 %r, %p, 0x7f;", "lane 7 is not in its own member mask"),
        ("@%p shfl.sync.down.b32 %r, %t, 1, 31, 0xff;", "lane 7 reads lane 8, which is not a"),
    ] {
        let error = run(&format!("setp.lt.u32 %p, %t, 8; {text}")).err();
        assert_names(error, &["PTX line 14", cause]);
    }
}

#[test]
fn a_wait_with_no_end_is_reported() {
    assert_names(run("again: nanosleep.u32 32; bra again;").err(), &["a deadlock", "PTX line 14"]);
}
