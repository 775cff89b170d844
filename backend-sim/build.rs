//! Compiles the kernel source as host C++, once for each kind of matrix core.

use std::path::{Path, PathBuf};
use std::{env, fs};

use moeity_kernels::{Kernel, Role};

/// As `MatrixCores` names them, with their lanes.
const CORES: [(&str, u32); 4] = [("Nvidia", 32), ("Gfx9", 64), ("Gfx11", 32), ("Gfx12", 32)];

const PRELUDE: &str = concat!(
    include_str!("device/prelude.h"),
    "#line 1 \"matrix.h\"\n",
    include_str!("device/matrix.h")
);
const TRAFFIC: &str = concat!("#line 1 \"traffic.h\"\n", include_str!("device/traffic.h"));
const PROBES: &str = concat!("#line 1 \"probes.h\"\n", include_str!("src/tests/probes.h"));
const MATRIX_PROBES: &str =
    concat!("#line 1 \"matrix_probes.h\"\n", include_str!("src/tests/matrix_probes.h"));

#[derive(Clone, Copy, Debug)]
enum Sanitizer {
    /// With UndefinedBehaviorSanitizer, whose runtime it includes.
    Address,
    Thread,
    /// Reports each access to the tests, which count them.
    Traffic,
}

fn main() {
    println!("cargo::rerun-if-env-changed=MOEITY_SANITIZER");
    println!("cargo::rustc-check-cfg=cfg(sanitizer, values(\"address\", \"thread\", \"traffic\"))");
    let name = env::var("MOEITY_SANITIZER").unwrap_or_default();
    let sanitizer = match name.as_str() {
        "" => None,
        "address" => Some(Sanitizer::Address),
        "thread" => Some(Sanitizer::Thread),
        "traffic" => Some(Sanitizer::Traffic),
        _ => {
            return println!(
                "cargo::error=MOEITY_SANITIZER is `{name}`, not address, thread or traffic"
            );
        }
    };
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(&name);
    fs::create_dir_all(&out).expect("OUT_DIR is writable");
    let build = compiler(sanitizer, &out);

    let hooks = if matches!(sanitizer, Some(Sanitizer::Traffic)) { TRAFFIC } else { "" };
    // Any other kernel is the same on all targets with 32 lanes.
    let tiled: Vec<_> = Kernel::ALL.iter().copied().filter(|it| it.role() == Role::Tiled).collect();
    let sources = [Kernel::ALL, Kernel::ALL, &tiled, &tiled].map(|some| kernels(some) + hooks);
    compile(&build, &out, "moeity_sim_kernels", &sources);
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-link-lib=static=moeity_sim_kernels");
    // Only the unit tests link this one.
    let probes = format!("{}{PROBES}{MATRIX_PROBES}{hooks}", moeity_kernels::matrix_source());
    compile(&build, &out, "moeity_sim_probes", &CORES.map(|_| probes.clone()));

    if let Some(sanitizer) = sanitizer {
        println!("cargo::rustc-cfg=sanitizer=\"{name}\"");
        link_runtime(&build, sanitizer);
    }
}

/// The source, then the entry points in the order of [`Kernel::index`], null for other kernels.
fn kernels(kernels: &[Kernel]) -> String {
    let mut entries = vec![String::from("nullptr"); Kernel::ALL.len()];
    for kernel in kernels {
        entries[kernel.index()] =
            format!("mo::sim::entry<mo::{}, {}>", kernel.argument_type(), kernel.name());
    }
    format!(
        "{}\nextern \"C\" void (*const MO_SIM_JOIN(moeity_sim_entries, MO_SIM_CORES)[])\
         (mo::sim::Thread*) = {{\n{}\n}};\n",
        moeity_kernels::source(kernels),
        entries.join(",\n"),
    )
}

fn compiler(sanitizer: Option<Sanitizer>, out: &Path) -> cc::Build {
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(2).debug(false).out_dir(out).cargo_metadata(false);
    build.warnings(true).extra_warnings(true).warnings_into_errors(true);
    build.flags(["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]);
    // Nothing needs the C++ library then.
    build.flags(["-fno-exceptions", "-fno-rtti"]);
    // Without cargo's metadata `cc` does not say what it reads.
    for variable in ["CXX", "CXXFLAGS"] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    let flags: &[&str] = match sanitizer {
        // A fiber's stack has no guard page of its own.
        None => return build.flag("-Wframe-larger-than=8192").clone(),
        Some(Sanitizer::Address) => &[
            "-fsanitize=address,undefined,float-cast-overflow",
            "-fno-sanitize-recover=all",
            // Its frames belong to an OS thread, not to a fiber.
            "-fsanitize-address-use-after-return=never",
        ],
        Some(Sanitizer::Thread) => &[
            "-fsanitize=thread",
            "-DMO_SIM_THREAD_SANITIZER",
            // Fibers may share an identity, and their call stacks would mix.
            "-fno-sanitize-thread-func-entry-exit",
        ],
        // Unoptimised, the accesses are those of the source, whatever the host's compiler.
        Some(Sanitizer::Traffic) => {
            build.opt_level(0);
            &["-fsanitize=thread", "-fno-sanitize-thread-func-entry-exit"]
        }
    };
    build.flags(flags).flag("-gline-tables-only");
    build
}

/// Builds a static library from a source for each of [`CORES`], unless it is there already: this
/// script runs again after any change to the crates that it depends on.
fn compile(build: &cc::Build, out: &Path, library: &str, sources: &[String; 4]) {
    let source = sources.concat();
    let recipe = format!("{:?}\n{PRELUDE}\n{source}", build.get_compiler().to_command());
    let stamp = out.join(format!("{library}.recipe"));
    if fs::read_to_string(&stamp).is_ok_and(|built| built == recipe) {
        return;
    }
    let write = |path: &Path, text: &str| fs::write(path, text).expect("OUT_DIR is writable");
    write(&stamp, "");
    let mut build = build.clone();
    for ((cores, lanes), source) in CORES.into_iter().zip(sources) {
        let file = out.join(format!("{library}{cores}.cpp"));
        let settings = format!("#define MO_SIM_LANES {lanes}\n#define MO_SIM_CORES {cores}");
        write(&file, &format!("{settings}\n{PRELUDE}\n{source}"));
        build.file(file);
    }
    build.compile(library);
    write(&stamp, &recipe);
}

/// Links clang's runtime into every program that uses this crate, so that no Rust flag changes.
fn link_runtime(build: &cc::Build, sanitizer: Sanitizer) {
    let runtime = match sanitizer {
        Sanitizer::Address => "asan",
        Sanitizer::Thread => "tsan",
        Sanitizer::Traffic => return,
    };
    let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets the target");
    let found = [format!("clang_rt.{runtime}"), format!("clang_rt.{runtime}-{arch}")]
        .into_iter()
        .find_map(|library| {
            let mut ask = build.get_compiler().to_command();
            let answer = ask.arg(format!("-print-file-name=lib{library}.a")).output().ok()?;
            let path = PathBuf::from(String::from_utf8(answer.stdout).ok()?.trim());
            Some((path.is_file().then_some(path.parent()?)?.to_owned(), library))
        });
    let Some((directory, library)) = found else {
        return println!("cargo::error=MOEITY_SANITIZER needs CXX to be clang, with compiler-rt");
    };
    println!("cargo::rustc-link-search=native={}", directory.display());
    println!("cargo::rustc-link-lib=static:+whole-archive,-bundle={library}");
}
