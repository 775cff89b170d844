//! Matrix instructions, asynchronous copies, and what is counted of them.

use std::slice;

use half::{bf16, f16};
use moeity_ptx::{Counts, Launch, Module, Report, Result};
use moeity_sim::POISON;

use crate::{HEAD, TAIL};

const POISONED: u32 = POISON as u32 * 0x1_0001;
const MMA: &str = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32";

#[repr(align(16))]
struct Words([u32; 256]);

/// Runs one warp on these words, with 4 KB of shared memory. `%e` points to a chunk of the words
/// for each thread, and `%s` to one of shared memory. Only the first 128 words are watched.
fn run(target: &str, body: &str, words: [u32; 256]) -> Result<([u32; 256], Report)> {
    let mut words = Words(words);
    let start = (&raw mut words).expose_provenance();
    let (argument, global) = (&start.to_le_bytes(), start..start + 1024);
    let global = slice::from_ref(&global);
    let launch = Launch { blocks: 1, threads: 32, shared_bytes: 4096, argument, global, seed: 0 };
    let head = HEAD.replace("sm_90", target);
    let more = ".reg .b32 %x<10>; mad.wide.u32 %e, %t, 16, %words; shl.b32 %s, %t, 4;";
    let kernel = Module::load(&[&head, more, body, TAIL].concat())?.kernel("probe")?;
    // SAFETY: the words are left to the kernel.
    let report = unsafe { kernel.count(&launch, start..start + 512) }?;
    Ok((words.0, report))
}

fn counts(body: &str) -> Counts {
    run("sm_90", body, [0; 256]).unwrap().1.all
}

/// The 16 x 8 sums of `a(row, k) b(column, k)`, from row-major operands, as the manual lays them out.
fn product(
    (target, kind): (&str, &str),
    a: impl Fn(usize, usize) -> f32,
    b: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let narrow =
        |x| if kind == "f16" { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() };
    let value = |row, k| u32::from(narrow(if row < 16 { a(row, k) } else { b(row - 16, k) }));
    let words =
        std::array::from_fn(|at| value(at / 8, at % 8 * 2) | value(at / 8, at % 8 * 2 + 1) << 16);
    let body = "cp.async.cg.shared.global.L2::128B [%s], [%e], 16;
        cp.async.ca.shared.global [%s+512], [%e+512], 16; cp.async.wait_all; bar.sync 0;
        and.b32 %x8, %t, 15; shr.u32 %x9, %t, 4; mad.lo.u32 %x8, %x8, 2, %x9; shl.b32 %x8, %x8, 4;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%x0, %x1, %x2, %x3}, [%x8];
        and.b32 %x8, %t, 7; shr.u32 %x9, %t, 3; mad.lo.u32 %x8, %x8, 2, %x9; shl.b32 %x8, %x8, 4;
        ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%x4, %x5}, [%x8+512]; mov.b32 %r, 0f3F800000;
        MMA {%x6, %x7, %x8, %x9}, {%x0, %x1, %x2, %x3}, {%x4, %x5}, {%r, %r, %r, %r};
        mad.wide.u32 %d, %t, 8, %words;
        st.global.v2.u32 [%d], {%x6, %x7}; st.global.v2.u32 [%d+256], {%x8, %x9}; ret;";
    let body = body.replace("MMA", &MMA.replace("bf16", kind));
    run(target, &body, words).unwrap().0[..128].iter().map(|&x| f32::from_bits(x)).collect()
}

#[test]
fn a_product_of_small_integers_is_exact() {
    let a = |row: usize, k: usize| ((row * 37 + k * k * 11) % 61) as f32 - 30.0;
    let b = |column: usize, k: usize| ((column * column * 7 + k * 29) % 53) as f32 - 26.0;
    let sum = |at: usize| (0..16).fold(1.0, |sum, k| sum + a(at / 8, k) * b(at % 8, k));
    for kind in ["bf16", "f16"] {
        assert_eq!(product(("sm_90", kind), a, b), Vec::from_iter((0..128).map(sum)), "{kind}");
    }
}

#[test]
fn the_target_decides_which_bits_of_a_term_count() {
    for (target, units) in [("sm_80", 0), ("sm_89", 0), ("sm_90a", 4), ("sm_120", 4)] {
        let sums = product((target, "bf16"), |_, _| 1.0, |_, _| 0.25 * f32::EPSILON);
        assert_eq!(sums[0].to_bits(), 1f32.to_bits() + units, "{target}");
    }
}

#[test]
fn a_copy_lands_at_the_wait_that_covers_it() {
    let copies = "st.shared.v4.u32 [%s], {1, 1, 1, 1};
        cp.async.ca.shared.global [%s], [%e], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%s+4], [%e+4096], 4, 0; cp.async.commit_group; cp.async.commit_group;
        cp.async.ca.shared.global [%s+8], [%e], 4, 4; cp.async.commit_group;
        cp.async.ca.shared.global [%s+12], [%e], 4;";
    let back =
        "ld.shared.v4.u32 {%x0, %x1, %x2, %x3}, [%s]; st.v4.u32 [%e], {%x0, %x1, %x2, %x3}; ret;";
    for (wait, expected) in [
        ("cp.async.wait_all;", [7, 0, 7, 7]),
        ("cp.async.wait_group 0;", [7, 0, 7, POISONED]),
        ("cp.async.wait_group 2;", [7, 0, POISONED, POISONED]),
        ("cp.async.wait_group 3;", [7, POISONED, POISONED, POISONED]),
        ("setp.ne.u32 %p, %t, 0; @%p cp.async.wait_all; bar.sync 0;", [POISONED; 4]),
    ] {
        let (words, _) = run("sm_90", &[copies, wait, back].concat(), [7; 256]).unwrap();
        assert_eq!(words[..4], expected, "{wait}");
    }
}

#[test]
fn misuse_is_reported() {
    let load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r}";
    let product =
        format!("{MMA} {{%r, %r, %r, %r}}, {{%r, %r, %r, %r}}, {{%r, %r}}, {{%r, %r, %r, %r}};");
    for (text, cause) in [
        (&format!("{load}, [%s+8];")[..], "misaligned 16-byte access"),
        (&format!("{load}, [%s+3984];"), "lane 7 overruns shared memory"),
        (&format!("setp.ne.u32 %p, %t, 9; @%p {product}"), "a divergent warp collective"),
        ("cp.async.cg.shared.global [%s], [%own], 16;", "lane 1 has a misaligned 16-byte access"),
        ("cp.async.cg.shared.global [%s], [%e+528], 16;", "lane 31 overruns a global allocation"),
        ("cp.async.cg.shared.global [%s], [%e], 16, 8;", "neither all of a copy nor none"),
        ("all: .branchtargets end; brx.idx %t, all; end: ret;", "lane 1 has no target 1"),
    ] {
        let error = run("sm_90", text, [0; 256]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn bank_conflicts_are_counted_by_phase() {
    let (word, pair) = ("ld.shared.u32 %r, [%s];", "st.shared.v2.u32 [%s], {%r, %r};");
    let chunk = "ld.shared.v4.u32 {%x0, %x1, %x2, %x3}, [%s];";
    let matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%x0, %x1, %x2, %x3}, [%s];";
    let copy = "cp.async.cg.shared.global [%s], [%e], 16;";
    for (access, stride, conflicts) in [
        ("ld.shared.u8 %r, [%s];", 1, 0),
        (word, 0, 0),
        (word, 4, 0),
        (word, 8, 1),
        (word, 128, 31),
        (word, 132, 0),
        (pair, 8, 0),
        (pair, 16, 2),
        (chunk, 16, 0),
        (chunk, 32, 4),
        (matrices, 80, 0),
        (matrices, 128, 28),
        (copy, 16, 0),
        (copy, 64, 12),
    ] {
        let found = counts(&format!("mul.lo.u32 %s, %t, {stride}; {access}")).bank_conflicts;
        assert_eq!(found, conflicts, "{access} at a stride of {stride}");
    }
}

#[test]
fn watched_loads_are_counted_by_width() {
    let body = "ld.global.u8 %r, [%own]; ld.global.u16 %r, [%words]; ld.global.u32 %r, [%own+448];
        cp.async.cg.shared.global [%s], [%e], 16; cp.async.cg.shared.global [%s], [%e], 16, 0;";
    assert_eq!(counts(body).loaded, [32, 2, 64, 0, 512]);
}

#[test]
fn the_main_loop_is_the_innermost_that_multiplies_and_loads() {
    // Two tiles of three steps of two products. Part of a step lies after the end.
    let body = format!(
        "mov.u32 %x0, 0;
        tile: mov.u32 %x1, 0; ld.global.u8 %r, [%own]; ld.shared.u32 %r, [%s];
        step: bra away;
        back: mov.u32 %x2, 0;
        inner: {MMA} {{%r, %r, %r, %r}}, {{%r, %r, %r, %r}}, {{%r, %r}}, {{%r, %r, %r, %r}};
        add.u32 %x2, %x2, 1; setp.lt.u32 %p, %x2, 2; @%p bra inner;
        add.u32 %x1, %x1, 1; setp.lt.u32 %p, %x1, 3; @%p bra step;
        add.u32 %x0, %x0, 1; setp.lt.u32 %p, %x0, 2; @%p bra tile; ret;
        away: ld.global.u32 %r, [%own]; st.shared.u32 [%s], %r; bra back;"
    );
    let Report { all, main_loop, conflicts } = run("sm_90", &body, [0; 256]).unwrap().1;
    let expected = Counts {
        instructions: 6 * 16,
        products: 12,
        loaded: [0, 0, 6 * 128, 0, 0],
        bank_conflicts: 18,
    };
    assert_eq!((main_loop, all.bank_conflicts, all.loaded[0]), (expected, 24, 64));
    assert_eq!(
        conflicts,
        ["probe, PTX line 22 `st.shared.u32 [%s], %r`: 18 bank conflicts in 6 runs"]
    );
}
