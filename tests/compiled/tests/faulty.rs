//! Each check fails on a small kernel with that one fault, and passes on its sound twin.

use std::sync::LazyLock;

use moeity_compiled::{Assumed, Check, Toolchain};
use moeity_kernels::Role;

const TARGETS: [&str; 3] = ["sm_90", "gfx942", "gfx1201"];

const ASSUMED: Assumed =
    Assumed { role: Role::Routing, max_threads: 256, max_shared_bytes: 0, argument_bytes: 32 };

/// The body has the kernels' helpers, and `a`.
fn source(body: &str) -> String {
    moeity_kernels::source(&[]) + &probe(body)
}

fn probe(body: &str) -> String {
    "using namespace mo;
           struct alignas(16) Wide { u32 words[4]; };
           struct Probe { float* x; u64* flag; Wide* rows; u32 n; };
           MO_KERNEL(256) void probe(const Probe a) { const u32 i = thread_index();"
        .to_owned()
        + body
        + "}"
}

fn toolchain(target: &str) -> &'static Toolchain {
    static FOUND: LazyLock<[Toolchain; 3]> =
        LazyLock::new(|| TARGETS.map(|target| Toolchain::find(target.parse().unwrap()).unwrap()));
    &FOUND[TARGETS.iter().position(|&known| known == target).unwrap()]
}

fn failed(target: &str, assumed: Assumed, body: &str) -> Vec<Check> {
    let compiled = toolchain(target).compile("probe", &source(body)).unwrap();
    let mut checks = Vec::from_iter(compiled.faults(assumed).into_iter().map(|(check, _)| check));
    checks.dedup();
    // LLVM leaves volatile accesses flat, so the faults that need one cannot help having two.
    if checks.len() > 1 && body.contains("volatile") {
        checks.retain(|&check| check != Check::AddressSpaces);
    }
    checks
}

/// `faulty` holds NVIDIA's bodies, and then AMD's.
fn check(check: Check, role: Role, sound: &str, faulty: [&[&str]; 2]) {
    let assumed = Assumed { role, ..ASSUMED };
    for target in TARGETS {
        assert_eq!(failed(target, assumed, sound), [], "{target}: {sound}");
        for body in faulty[usize::from(target.starts_with("gfx"))] {
            assert_eq!(failed(target, assumed, body), [check], "{target}: {body}");
        }
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn local_memory() {
    let indexed = "volatile float own[256]; own[a.n] = 1; a.x[i] = own[i];";
    check(Check::Spills, Role::Routing, "a.x[i] = a.x[a.n];", [&[indexed]; 2]);
}

#[test]
#[ignore = "needs nvcc and clang"]
fn spilled_registers() {
    let crowded = "float held[600]; volatile float* x = a.x + i;
                   MO_UNROLL for (u32 k = 0; k < 600; ++k) held[k] = x[k];
                   MO_UNROLL for (u32 k = 0; k < 600; ++k) x[k] = held[k];";
    for target in TARGETS {
        assert_eq!(failed(target, ASSUMED, crowded), [Check::Spills], "{target}");
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn shared_memory() {
    let exchange = "at[i] = i; sync_block(); a.flag[i] = at[a.n];";
    let dynamic = format!("u32* at = shared_memory(); {exchange}");
    let fixed = format!("__attribute__((shared)) u32 at[256]; {exchange}");
    check(Check::SharedMemory, Role::Sorting, &dynamic, [&[&fixed]; 2]);
}

#[test]
#[ignore = "needs nvcc and clang"]
fn what_the_host_assumes() {
    for (target, shared_limit) in TARGETS.into_iter().zip([227 << 10, 64 << 10, 64 << 10]) {
        let mut compiled = toolchain(target).compile("probe", &source("a.x[i] = 1;")).unwrap();
        assert_eq!(compiled.faults(Assumed { max_shared_bytes: shared_limit, ..ASSUMED }), []);
        for (assumed, check) in [
            (Assumed { max_shared_bytes: shared_limit + 1, ..ASSUMED }, Check::SharedMemory),
            (Assumed { argument_bytes: 28, ..ASSUMED }, Check::Argument),
            (Assumed { argument_bytes: 40, ..ASSUMED }, Check::Argument),
            (Assumed { max_threads: 512, ..ASSUMED }, Check::Launch),
        ] {
            assert!(matches!(compiled.faults(assumed)[..], [(found, _)] if found == check));
        }
        compiled.entry.lanes = 96 - compiled.entry.lanes;
        assert!(matches!(compiled.faults(ASSUMED)[..], [(Check::Launch, _)]));
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn narrow_accesses() {
    let narrow_loads = "a.rows[i] = Wide{{as_u32(a.x[i]), i, i, i}};";
    let narrow_stores = "const Wide row = a.rows[i];
                         MO_UNROLL for (u32 k = 0; k < 4; ++k) a.flag[k * a.n] = row.words[k];";
    let sound = "a.rows[i] = a.rows[a.n + i];";
    check(Check::WideAccess, Role::MovingRows, sound, [&[narrow_loads, narrow_stores]; 2]);
}

#[test]
#[ignore = "needs nvcc and clang"]
fn weak_flags() {
    let signal = "a.x[i] = 1; sync_block(); store_release(a.flag, 1);";
    let wait = "while (load_acquire(a.flag + 1) < a.n) pause();";
    let sound = format!("{signal} {wait}");
    let ptx = |store| format!(r#"asm volatile("{store} [%0], 1;" :: "l"(a.flag)); {wait}"#);
    let hip = |order, scope| format!("__hip_atomic_store(a.flag + i, 1, {order}, {scope}); {wait}");
    let (agent, system) = (4, 5);
    let plain = "a.flag[i] = 1;";
    let volatile = format!("{signal} while (*(volatile u64*)a.flag < a.n) pause();");
    let nvidia = [
        &ptx("st.release.gpu.u64"),
        &ptx("st.relaxed.sys.u64"),
        &format!("__threadfence(); {sound}"),
        &volatile,
        plain,
    ];
    let amd = [
        &hip("__ATOMIC_RELEASE", agent),
        &hip("__ATOMIC_RELAXED", system),
        &format!(r#"__builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); {sound}"#),
        &volatile,
        plain,
    ];
    let nvidia = nvidia.map(|body: &str| format!("(void)i; {body}"));
    let nvidia = nvidia.each_ref().map(String::as_str);
    check(Check::SystemScope, Role::Signalling, &sound, [&nvidia, &amd]);
}

#[test]
#[ignore = "needs nvcc and clang"]
fn a_fence_that_the_machine_code_lacks() {
    let assumed = Assumed { role: Role::Signalling, ..ASSUMED };
    for target in TARGETS {
        let compile = |body| toolchain(target).compile("probe", &source(body)).unwrap();
        let mut compiled = compile("store_release(a.flag + i, 1);");
        compiled.instructions = compile("a.flag[i] = 1;").instructions;
        assert!(matches!(compiled.faults(assumed)[..], [(Check::SystemScope, _)]), "{target}");
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn a_write_back_that_nothing_waits_for() {
    let assumed = Assumed { role: Role::Signalling, ..ASSUMED };
    for target in ["gfx942", "gfx1201"] {
        let source = source("store_release(a.flag + i, 1);");
        let mut compiled = toolchain(target).compile("probe", &source).unwrap();
        assert_eq!(compiled.faults(assumed), [], "{target}");
        compiled.instructions =
            compiled.instructions.replace("vmcnt(0)", "").replace("s_wait_storecnt", "");
        assert!(matches!(compiled.faults(assumed)[..], [(Check::SystemScope, _)]), "{target}");
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn flat_accesses_and_the_dispatch_packet() {
    let sound = "global_bytes(a.flag[0])[i] = u8(grid_blocks());";
    let flat = "reinterpret_cast<u8*>(a.flag[0])[i] = 1;";
    let packet = "a.flag[i] = ((Constant<u64>)__builtin_amdgcn_dispatch_ptr())[4];";
    check(Check::AddressSpaces, Role::Sorting, sound, [&[], &[flat, packet]]);
}

#[test]
#[ignore = "needs nvcc"]
fn a_suffix_reaches_the_compiler() {
    let source = source(r#"a.x[i] = 1; asm volatile("wgmma.fence.sync.aligned;");"#);
    Toolchain::find("sm_90a".parse().unwrap()).unwrap().compile("probe", &source).unwrap();
    assert!(
        toolchain("sm_90").compile("probe", &source).unwrap_err().to_string().contains("wgmma")
    );
}

#[test]
#[ignore = "needs nvcc and clang"]
fn inexact_arithmetic() {
    let sound = "a.flag[i] = f32_to_f16(a.x[i] * a.x[1]);
                 a.x[i] = square_root(a.x[0] / a.x[1] + fused(a.x[2], a.x[3], a.x[4]));";
    let ptx = |op| format!(r#"asm("{op} %0, %0, %1;" : "+f"(a.x[i]) : "f"(a.x[0]));"#);
    let nvidia = ["div.approx.f32", "div.full.f32", "add.rn.ftz.f32", "mul.f32"].map(ptx);
    let amd = [
        "a.x[i] = __builtin_amdgcn_rcpf(a.x[i]);",
        "{\n#pragma clang fp contract(fast)\na.x[i] = a.x[0] * a.x[1] + a.x[2]; }",
        "{\n#pragma clang fp contract(on)\na.x[i] = a.x[0] * a.x[1] + a.x[2]; }",
        "{\n#pragma clang fp reciprocal(on)\na.x[i] = a.x[0] / a.x[1]; }",
        "a.flag[i] = __builtin_bit_cast(u16, _Float16(a.x[i] * a.x[1]));",
    ];
    let nvidia = nvidia.each_ref().map(String::as_str);
    check(Check::ExactArithmetic, Role::Routing, sound, [&nvidia, &amd]);
}

#[test]
#[ignore = "needs nvcc and clang"]
fn warnings_are_errors() {
    for target in TARGETS {
        let error = toolchain(target).compile("probe", &source("int idle; a.x[i] = 1;"));
        assert!(error.unwrap_err().to_string().contains("idle"), "{target}");
    }
}

#[test]
#[ignore = "needs nvcc and clang"]
fn a_main_loop_without_matrix_instructions_or_wide_loads() {
    let failed = |target, (repeat, load, multiply): (&str, &str, &str)| {
        let body = format!(
            "float sums[Fragments::SUMS] = {{}}; Chunk x[Fragments::LOADS] = {{}}; u32 k = i;
             {repeat} {{ x[0] = {load}; {multiply}; k += 256; }}
             a.x[i] = sums[0];"
        );
        let source = moeity_kernels::matrix_source() + &probe(&body);
        let compiled = toolchain(target).compile("probe", &source).unwrap();
        Vec::from_iter(
            compiled.faults(Assumed { role: Role::Tiled, ..ASSUMED }).into_iter().map(|it| it.0),
        )
    };
    let (repeat, wide) =
        ("MO_NO_UNROLL for (u32 n = 0; n < a.n; ++n)", "*reinterpret_cast<Chunk*>(a.rows + k)");
    let multiply = "multiply_add<false>(sums, x, x)";
    let narrow = "Chunk{{a.rows[k].words[0], 0, 0, 0}}";
    let scalar = "sums[0] += as_f32(x[0].words[0] ^ x[0].words[1] ^ x[0].words[2] ^ x[0].words[3])";
    for target in TARGETS {
        assert_eq!(failed(target, (repeat, wide, multiply)), [], "{target}");
        for faulty in [("", wide, multiply), (repeat, narrow, multiply), (repeat, wide, scalar)] {
            assert_eq!(failed(target, faulty), [Check::MatrixLoop], "{target}: {faulty:?}");
        }
    }
}
