//! The device source as one text. Run-time compilers have no files, so includes are resolved here.

use std::fmt::Write;

use crate::{Kernel, arguments, constants};

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../device/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "arch/amd.h",
    "arch/amd_matrix.h",
    "arch/fragments.h",
    "arch/matrix.h",
    "arch/nvidia.h",
    "arch/nvidia_matrix.h",
    "arch/target.h",
    "arch/types.h",
    "common/access.h",
    "common/assignments.h",
    "common/index.h",
    "common/math.h",
    "common/record.h",
    "common/replicas.h",
    "common/threads.h",
    "exchange/collect.cu",
    "exchange/gate.h",
    "exchange/handshake.cu",
    "exchange/inbox.h",
    "exchange/outgoing.h",
    "exchange/peers.h",
    "exchange/post.cu",
    "exchange/receive.cu",
    "exchange/returns.cu",
    "exchange/send.cu",
    "exchange/shares.h",
    "gemm/activation.h",
    "gemm/decoded_rows.h",
    "gemm/epilogue.h",
    "gemm/float_rows.h",
    "gemm/formats.h",
    "gemm/operands.h",
    "gemm/pieces.h",
    "gemm/scalar.cu",
    "gemm/tile.h",
    "gemm/tiled.cu",
    "gemm/work.h",
    "routing/route.cu",
    "routing/select.h",
    "routing/sort.cu",
    "rows/combine.cu",
    "rows/copy.h",
    "rows/fp8.h",
    "rows/permute.cu",
    "rows/quantize.cu",
    "rows/share.h",
    "rows/spread.h",
    "rows/terms.h",
    "timeline/mark.cu",
];

/// The header that is made from Rust's declarations. Its copy in `device/` is only for editors.
pub fn generated_header() -> String {
    let (constants, arguments) = (constants::declarations(), arguments::declarations());
    format!(
        "// This file is generated: `cargo run -p moeity-kernels --example header > kernels/device/generated.h`.\n\n\
         #pragma once\n\n#include \"arch/target.h\"\n\n\
         namespace mo {{\n\n{constants}{arguments}\n}}  // namespace mo\n"
    )
}

/// One C++17 translation unit with these entry points. It includes nothing.
pub fn source(kernels: &[Kernel]) -> String {
    let mut unit = Unit::default();
    // It comes first, since what the vendors' branches include is seen only by them.
    unit.include("arch/target.h");
    kernels.iter().for_each(|kernel| unit.include(kernel.definition().0));
    unit.text += "#line 1 \"entries.cu\"\n";
    for kernel in kernels {
        let (name, argument, function) =
            (kernel.name(), kernel.argument_type(), kernel.definition().1);
        let _ = writeln!(
            unit.text,
            "{}({}) void {name}(const mo::{argument} args) \
             {{ mo::{function}(mo::argument(args)); }}",
            if kernel.is_paired() { "MO_PAIRED_KERNEL" } else { "MO_KERNEL" },
            kernel.max_threads()
        );
    }
    unit.text
}

/// `arch/matrix.h` with what it includes, for code that tests the matrix instructions alone.
pub fn matrix_source() -> String {
    let mut unit = Unit::default();
    unit.include("arch/matrix.h");
    unit.text
}

#[derive(Default)]
struct Unit {
    text: String,
    included: Vec<String>,
}

impl Unit {
    /// Appends a file unless it is there already, as `#pragma once` would have it.
    fn include(&mut self, name: &str) {
        if self.included.iter().any(|included| included == name) {
            return;
        }
        self.included.push(name.into());
        let body = match FILES.iter().find(|file| file.0 == name) {
            Some(&(_, body)) => body.into(),
            None if name == "generated.h" => generated_header(),
            None => format!("#error \"kernels/src/source.rs does not list {name}\""),
        };
        let _ = writeln!(self.text, "#line 1 \"{name}\"");
        for (next, line) in (2..).zip(body.lines()) {
            if let Some(included) = line.strip_prefix("#include ") {
                self.include(included.trim_matches('"'));
                let _ = writeln!(self.text, "#line {next} \"{name}\"");
            } else {
                // Compilers warn of this pragma in a main file.
                let _ = writeln!(self.text, "{}", if line == "#pragma once" { "" } else { line });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Family;

    #[test]
    fn the_editors_copy_of_the_generated_header_is_current() {
        let copy = include_str!("../device/generated.h");
        assert!(copy.lines().eq(generated_header().lines()), "its first line says how to renew it");
    }

    #[test]
    fn a_unit_holds_what_its_kernels_include_once_and_no_more() {
        let text = source(&[Family::Quantize.kernel(), Family::Permute.kernel()]);
        let times = |file| text.matches(&format!("#line 1 \"{file}\"")).count();
        assert_eq!(["rows/permute.cu", "rows/copy.h", "routing/sort.cu"].map(times), [1, 1, 0]);
        assert!(!text.contains("#include") && !text.contains("does not list"));
    }

    #[test]
    fn only_one_folder_names_a_vendor() {
        let names = ["__CUDA", "__AMDGCN", "__GFX", "__builtin_amdgcn", "__hip", "asm(", "asm "];
        for (file, body) in FILES.iter().filter(|file| !file.0.starts_with("arch/")) {
            assert_eq!(names.iter().find(|&name| body.contains(name)), None, "in {file}");
        }
    }
}
