//! Compiling with nvcc, hipcc or clang.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use moeity_core::{Error, Result};
use moeity_kernels::Kernel;
use tempfile::TempDir;

use super::flags::{deny_warnings, flags};
use crate::search::{Places, expand, name_of, numbers, toolkit_variables};
use crate::{Target, Vendor};

const SOURCE: &str = "kernel.cu";
const AMD_IMAGE: &[&str] = &["--no-gpu-bundle-output", "-c"];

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
    pub fn compile(&self, kernels: &[Kernel]) -> Result<Vec<u8>> {
        let name = if let [kernel] = kernels { kernel.name() } else { "source" };
        self.image(&moeity_kernels::source(kernels)).map_err(|reason| self.failure(name, reason))
    }

    /// Compiles any source with the kernels' flags, to an image and to the text of its PTX or LLVM
    /// IR. `name` is for errors.
    pub fn compile_with_intermediate(
        &self,
        name: &'static str,
        source: &str,
    ) -> Result<(Vec<u8>, String)> {
        let both = || {
            let directory = directory_with(source)?;
            let directory = directory.path();
            if self.target.vendor() == Vendor::Nvidia {
                let image = self.run(directory, &["--cubin", "--keep"])?;
                return Ok((image, read(&directory.join("kernel.ptx"))?));
            }
            Ok((self.run(directory, AMD_IMAGE)?, self.run(directory, &["-S", "-emit-llvm"])?))
        };
        let (image, text) = both().map_err(|reason| self.failure(name, reason))?;
        Ok((image, String::from_utf8_lossy(&text).into_owned()))
    }

    fn failure(&self, kernel: &'static str, reason: String) -> Error {
        Error::Compile { kernel, target: self.target.to_string(), reason }
    }

    fn probe(program: &Path, target: Target) -> Result<Self, String> {
        let mut compiler =
            Self { program: program.into(), target, deny_warnings: false, driver_major: 0 };
        compiler.image("")?;
        if target.vendor() == Vendor::Nvidia {
            let banner = execute(Command::new(program).arg("--version"))?;
            let release = banner.split_once("release ").map(|(_, rest)| numbers(rest));
            let major = release.and_then(|numbers| numbers.first().copied());
            compiler.driver_major = major.ok_or("`--version` names no release")?;
        }
        Ok(compiler)
    }

    fn image(&self, source: &str) -> Result<Vec<u8>, String> {
        let output = if self.target.vendor() == Vendor::Nvidia { &["--cubin"] } else { AMD_IMAGE };
        self.run(directory_with(source)?.path(), output)
    }

    /// Compiles the source in `directory` to what the flags of `output` ask for.
    fn run(&self, directory: &Path, output: &[&str]) -> Result<Vec<u8>, String> {
        let (input, result) = (directory.join(SOURCE), directory.join("out"));
        let vendor = self.target.vendor();
        let mut command = Command::new(&self.program);
        if vendor == Vendor::Amd {
            // A fixed unit id, since the default depends on the temporary path.
            command.args(["-x", "hip", "--cuda-device-only", "-cuid=moeity"]);
            // hipcc would otherwise turn to nvcc on a machine that has both.
            command.env("HIP_PLATFORM", "amd");
        } else if output.contains(&"--keep") {
            command.arg("--keep-dir").arg(directory);
        }
        command.args(output);
        command.args(flags(self.target));
        if self.deny_warnings {
            command.args(deny_warnings(vendor));
        }
        execute(command.arg(&input).arg("-o").arg(&result))?;
        read(&result)
    }
}

fn directory_with(source: &str) -> Result<TempDir, String> {
    let unusable = |error| format!("cannot use a temporary directory: {error}");
    let directory = tempfile::tempdir().map_err(unusable)?;
    fs::write(directory.path().join(SOURCE), source).map_err(unusable)?;
    Ok(directory)
}

fn read(output: &Path) -> Result<Vec<u8>, String> {
    fs::read(output).map_err(|error| format!("the compiler wrote nothing: {error}"))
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
