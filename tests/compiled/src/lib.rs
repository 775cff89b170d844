//! Compiles the kernels with the real compilers, and checks what no simulator can see.

mod checks;

use std::path::PathBuf;
use std::process::Command;

pub use checks::{Assumed, Check, Compiled};
use moeity_gpu::{Offline, Target, Vendor};
use moeity_image::Image;

/// The error is for a person to read.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The compiler and the disassembler of one target.
pub struct Toolchain {
    target: Target,
    compiler: Offline,
    disassembler: PathBuf,
}

impl Toolchain {
    /// Finds the compiler as the feature `aot` does, and the disassembler beside it.
    pub fn find(target: Target) -> Result<Self> {
        let compiler = Offline::find(target)?.deny_warnings();
        let program = compiler.program();
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        let disassembler = program.with_file_name(match target.vendor() {
            Vendor::Nvidia => "nvdisasm".into(),
            Vendor::Amd => format!("llvm-objdump{}", name.strip_prefix("clang").unwrap_or("")),
        });
        Ok(Self { target, compiler, disassembler })
    }

    /// Compiles a source whose one kernel is `name`, with warnings as errors.
    pub fn compile(&self, name: &'static str, source: &str) -> Result<Compiled> {
        let (image, intermediate) = self.compiler.compile_with_intermediate(name, source)?;
        Ok(Compiled { intermediate, ..self.inspect(name, &image)? })
    }

    /// Reads an image whose one kernel is `name`.
    pub fn inspect(&self, name: &str, bytes: &[u8]) -> Result<Compiled> {
        let (image, target) = (Image::parse(bytes)?, self.target.to_string());
        if image.target != target {
            return Err(format!("the image of {name} is for {}, not {target}", image.target).into());
        }
        let entry = image.entry(name).ok_or_else(|| format!("the image holds no {name}"))?.clone();
        let instructions = self.disassemble(bytes)?;
        Ok(Compiled { target, entry, instructions, intermediate: String::new() })
    }

    fn disassemble(&self, image: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, image)?;
        let flag = if self.target.vendor() == Vendor::Nvidia { "--print-code" } else { "-d" };
        let program = self.disassembler.display();
        let output = Command::new(&self.disassembler).arg(flag).arg(file.path()).output();
        let output = output.map_err(|error| format!("cannot run {program}: {error}"))?;
        if !output.status.success() {
            return Err(format!("{program}: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }
}
