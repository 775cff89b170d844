//! Compiles the kernels with the real compilers, and checks what no simulator can see.

mod checks;
mod loops;

use std::process::Command;

pub use checks::{Assumed, Check, Compiled};
use moeity_gpu::{Images, Offline, Target, Vendor};
use moeity_image::Image;
use moeity_kernels::Kernel;

/// The error is for a person to read.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The compiler and the disassemblers of one target.
pub struct Toolchain {
    target: Target,
    compiler: Offline,
}

impl Toolchain {
    /// Finds the compiler as the feature `aot` does, and the disassemblers beside it.
    pub fn find(target: Target) -> Result<Self> {
        Ok(Self { target, compiler: Offline::find(target)?.deny_warnings() })
    }

    /// Compiles a source whose one kernel is `name`, with warnings as errors.
    pub fn compile(&self, name: &'static str, source: &str) -> Result<Compiled> {
        let (image, intermediate) = self.compiler.compile_with_intermediate(name, source)?;
        self.inspect(name, &image, intermediate)
    }

    /// Compiles a kernel with NVRTC or hiprtc.
    pub fn compile_at_run_time(&self, images: &Images, kernel: Kernel) -> Result<Compiled> {
        let code = images.intermediate(kernel)?;
        let intermediate = match self.target.vendor() {
            Vendor::Nvidia => String::from_utf8(code)?,
            Vendor::Amd => self.disassemble("llvm-dis", "-o=-", &code)?,
        };
        self.inspect(kernel.name(), &images.get(&[kernel])?[0], intermediate)
    }

    /// Reads an image whose one kernel is `name`.
    fn inspect(&self, name: &str, bytes: &[u8], intermediate: String) -> Result<Compiled> {
        let (image, target) = (Image::parse(bytes)?, self.target.plain().to_string());
        // A cubin's header has no suffix, but its PTX has.
        let ptx_target = intermediate.lines().find_map(|line| line.strip_prefix(".target "));
        let built = ptx_target.unwrap_or(&image.target);
        if built != self.target.to_string() || !image.target.starts_with(&target) {
            return Err(format!("the image of {name} is for {built}, not {}", self.target).into());
        }
        let entry = image.entry(name).ok_or_else(|| format!("the image holds no {name}"))?.clone();
        let instructions = match self.target.vendor() {
            Vendor::Nvidia => self.disassemble("nvdisasm", "--print-code", bytes)?,
            Vendor::Amd => self.disassemble("llvm-objdump", "-d", bytes)?,
        };
        Ok(Compiled { target, entry, instructions, intermediate })
    }

    fn disassemble(&self, tool: &str, flag: &str, code: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, code)?;
        let compiler = self.compiler.program();
        let name = compiler.file_name().unwrap_or_default().to_string_lossy();
        let version = name.strip_prefix("clang").unwrap_or("");
        let program = compiler.with_file_name(format!("{tool}{version}"));
        let output = Command::new(&program).arg(flag).arg(file.path()).output();
        let output =
            output.map_err(|error| format!("cannot run {}: {error}", program.display()))?;
        if !output.status.success() {
            return Err(format!("{tool}: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }
}
