//! Compiling with nvcc, hipcc or clang.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use moeity_core::{Error, Result};
use moeity_kernels::Kernel;

use crate::flags::{deny_warnings, flags};
use crate::search::{Places, expand, name_of, numbers, toolkit_variables};
use crate::{Target, Vendor};

/// What a compiler is to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// A cubin or a code object, which a driver loads.
    Image,
    /// The text of PTX or of LLVM IR.
    Intermediate,
}

/// A compiler program that knows one target.
#[derive(Clone, Debug)]
pub struct Offline {
    program: PathBuf,
    target: Target,
    deny_warnings: bool,
    driver_major: u32,
}

impl Offline {
    /// The environment variables that decide which compiler [`Self::find`] takes, besides `PATH`.
    pub fn variables(vendor: Vendor) -> [&'static str; 3] {
        let [first, second] = toolkit_variables(vendor);
        [if vendor == Vendor::Nvidia { "MOEITY_NVCC" } else { "MOEITY_HIPCC" }, first, second]
    }

    /// Takes the first compiler that builds an empty source for `target`.
    pub fn find(target: Target) -> Result<Self> {
        let vendor = target.vendor();
        let [variable, root, _] = Self::variables(vendor);
        let places = Places::of_process();
        let programs =
            places.path(variable).map_or_else(|| installed(&places, vendor), |p| vec![p]);
        let mut refusals = String::new();
        for program in programs {
            match Self::probe(&program, target) {
                Ok(compiler) => return Ok(compiler),
                Err(reason) => refusals += &format!("\n{}: {reason}", program.display()),
            }
        }
        let needed = if vendor == Vendor::Nvidia { "an nvcc" } else { "a hipcc or clang" };
        Err(vendor.unavailable(format!(
            "compiling ahead of time needs {needed} that knows {target}; \
             put it on PATH, or set {root} or {variable}{refusals}"
        )))
    }

    /// Makes warnings errors.
    #[must_use]
    pub fn deny_warnings(self) -> Self {
        Self { deny_warnings: true, ..self }
    }

    /// The compiler's file.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The lowest major version of the driver that loads this compiler's images.
    pub fn driver_major(&self) -> u32 {
        self.driver_major
    }

    /// Compiles `kernels` as one translation unit.
    pub fn compile(&self, kernels: &[Kernel], output: Output) -> Result<Vec<u8>> {
        let name = if let [kernel] = kernels { kernel.name() } else { "source" };
        self.compile_source(name, &moeity_kernels::source(kernels), output)
    }

    /// Compiles any source with the kernels' flags. `name` is for errors.
    pub fn compile_source(
        &self,
        name: &'static str,
        source: &str,
        output: Output,
    ) -> Result<Vec<u8>> {
        let target = self.target.to_string();
        self.run(source, output).map_err(|reason| Error::Compile { kernel: name, target, reason })
    }

    fn probe(program: &Path, target: Target) -> Result<Self, String> {
        let mut compiler =
            Self { program: program.into(), target, deny_warnings: false, driver_major: 0 };
        compiler.run("", Output::Image)?;
        if target.vendor() == Vendor::Nvidia {
            let banner = execute(Command::new(program).arg("--version"))?;
            let release = banner.split_once("release ").map(|(_, rest)| numbers(rest));
            let major = release.and_then(|numbers| numbers.first().copied());
            compiler.driver_major = major.ok_or("`--version` names no release")?;
        }
        Ok(compiler)
    }

    fn run(&self, source: &str, output: Output) -> Result<Vec<u8>, String> {
        let scratch = |error| format!("cannot use a temporary directory: {error}");
        let directory = tempfile::tempdir().map_err(scratch)?;
        let (input, result) = (directory.path().join("kernel.cu"), directory.path().join("out"));
        fs::write(&input, source).map_err(scratch)?;

        let vendor = self.target.vendor();
        let mut command = Command::new(&self.program);
        if vendor == Vendor::Amd {
            // A fixed unit id, since the default depends on the temporary path.
            command.args(["-x", "hip", "--cuda-device-only", "-cuid=moeity"]);
            // hipcc would otherwise turn to nvcc on a machine that has both.
            command.env("HIP_PLATFORM", "amd");
        }
        command.args::<&[&str], _>(match (vendor, output) {
            (Vendor::Nvidia, Output::Image) => &["--cubin"],
            (Vendor::Nvidia, Output::Intermediate) => &["--ptx"],
            (Vendor::Amd, Output::Image) => &["--no-gpu-bundle-output", "-c"],
            (Vendor::Amd, Output::Intermediate) => &["-S", "-emit-llvm"],
        });
        command.args(flags(self.target));
        if self.deny_warnings {
            command.args(deny_warnings(vendor));
        }
        execute(command.arg(&input).arg("-o").arg(&result))?;
        fs::read(result).map_err(|error| format!("the compiler wrote nothing: {error}"))
    }
}

fn installed(places: &Places, vendor: Vendor) -> Vec<PathBuf> {
    let patterns: &[_] = match vendor {
        Vendor::Nvidia => &["nvcc"],
        Vendor::Amd => &["amdclang", "hipcc", "clang-*", "clang"],
    };
    let is_compiler = |program: &PathBuf| {
        name_of(program).strip_prefix("clang-").is_none_or(|version| version.parse::<u32>().is_ok())
    };
    let directories = places.program_directories(vendor);
    let named = |pattern| directories.iter().flat_map(move |directory| expand(directory, pattern));
    patterns.iter().copied().flat_map(named).filter(is_compiler).collect()
}

/// Returns what the command printed.
fn execute(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("does not start: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    if output.status.success() { Ok(text) } else { Err(format!("{text} ({})", output.status)) }
}
