//! The vendors' real libraries, where `.ci/install` puts them, on a machine with no card.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use tempfile::TempDir;

fn tools(name: &str) -> PathBuf {
    Path::new(&env::var_os("MOEITY_TOOLS").expect("MOEITY_TOOLS is set")).join(name)
}

/// A home directory, with nothing else in the environment.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn probe(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_probe"));
        command.args(words.split(' ')).env_clear().env("HOME", self.0.path()).current_dir(&self.0);
        command
    }

    /// Gets one small kernel into `directory`, with both toolkits named.
    fn compile(&self, target: &str, directory: &str) -> Command {
        let mut command = self.probe(&format!("images {target} 13 {directory} count"));
        command.env("CUDA_HOME", tools("cuda")).env("ROCM_PATH", tools("rocm"));
        command
    }

    fn image(&self, directory: &str) -> Vec<u8> {
        let image = fs::read(self.path(directory).join("moeity_count")).unwrap();
        assert!(image.starts_with(b"\x7fELF"));
        image
    }

    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(self.path(".cache/moeity/v1"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }
}

#[track_caller]
fn ends(output: Output, status: i32, says: &str) {
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()).concat();
    assert!(
        output.status.code() == Some(status) && text.contains(says),
        "{}: no `{says}` in: {text}",
        output.status
    );
}

#[track_caller]
fn succeeds(command: &mut Command, says: &str) {
    ends(command.output().unwrap(), 0, says);
}

#[track_caller]
fn fails(command: &mut Command, says: &str) {
    ends(command.output().unwrap(), 1, says);
}

const TARGETS: [&str; 2] = ["sm_90", "gfx942"];

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn only_what_is_asked_for_is_compiled_and_only_once() {
    for target in TARGETS {
        let home = Home::new();
        succeeds(&mut home.compile(target, "cold"), "with the compiler");
        assert_eq!(home.entries().len(), 2, "the compiler's description, and one image");
        succeeds(&mut home.compile(target, "warm"), "from the cache alone");
        assert!(home.image("cold") == home.image("warm"));
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn eight_processes_start_together() {
    for target in TARGETS {
        let home = Home::new();
        let start = |index: usize| {
            home.compile(target, &index.to_string()).stdout(Stdio::piped()).spawn().unwrap()
        };
        for child in std::array::from_fn::<_, 8, _>(start) {
            ends(child.wait_with_output().unwrap(), 0, "1 images");
        }
        assert_eq!(home.entries().len(), 2);
        succeeds(&mut home.compile(target, "warm"), "from the cache alone");
        assert!((0..8).any(|index| home.image(&index.to_string()) == home.image("warm")));
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn a_corrupt_entry_is_made_again() {
    for target in TARGETS {
        let home = Home::new();
        succeeds(&mut home.compile(target, "first"), "with the compiler");
        for entry in home.entries() {
            let mut bytes = fs::read(&entry).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(entry, bytes).unwrap();
        }
        succeeds(&mut home.compile(target, "second"), "with the compiler");
        assert_eq!(home.image("first").len(), home.image("second").len());
        succeeds(&mut home.compile(target, "third"), "from the cache alone");
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn a_read_only_home_costs_only_time() {
    for target in TARGETS {
        let home = Home::new();
        // Not even root can write here.
        succeeds(home.compile(target, "out").env("HOME", "/proc/self"), "with the compiler");
        home.image("out");
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn compilers_are_found_where_pytorchs_wheels_put_them() {
    for (target, toolkit, wheel) in [
        ("sm_90", "cuda", "nvidia/cu13"),
        ("sm_90", "cuda", "nvidia/cuda_nvrtc"),
        ("gfx942", "rocm", "torch"),
    ] {
        let home = Home::new();
        let package = home.path("venv/lib/python3.12/site-packages").join(wheel);
        fs::create_dir_all(&package).unwrap();
        symlink(tools(toolkit).join("lib"), package.join("lib")).unwrap();
        succeeds(
            home.probe(&format!("images {target} 13 out count"))
                .env("VIRTUAL_ENV", home.path("venv")),
            wheel,
        );
    }
}

#[test]
#[ignore = "needs NVRTC and hiprtc"]
fn a_compiler_that_does_not_suit_the_card_says_so() {
    let home = Home::new();
    // Asked for it, this hiprtc would crash the process.
    fails(&mut home.compile("gfx950", "out"), "is too old for gfx950");
    fails(&mut home.compile("sm_200", "out"), "is too old for sm_200");
    fails(
        home.probe("images sm_90 12 out count").env("CUDA_HOME", tools("cuda")),
        "newer than the driver",
    );
}

#[test]
#[ignore = "needs the real libraries, and no card"]
fn what_is_missing_is_named() {
    let home = Home::new();
    fails(&mut home.probe("open cuda"), "no NVIDIA driver");
    fails(
        home.probe("open cuda").env("LD_LIBRARY_PATH", tools("cuda/lib/stubs")),
        "the toolkit's stub",
    );
    fails(
        home.probe("open rocm").env("MOEITY_HIP", home.path("absent.so")),
        "absent.so does not load",
    );
    fails(home.probe("open rocm").env("ROCM_PATH", tools("rocm")), "no AMD device is visible");
    fails(&mut home.probe("images sm_90 13 out"), "libnvrtc.so was not found");
    fails(&mut home.probe("nccl"), "libnccl.so was not found");
}

#[test]
#[ignore = "needs NVIDIA's wheel of NCCL"]
fn the_real_nccl_has_every_function() {
    succeeds(Home::new().probe("nccl").env("PYTHONPATH", tools("nccl")), "2");
}
