//! The flags that shape the code. Every compiler of a vendor takes the same ones.

use crate::{Target, Vendor};

const NVIDIA: &[&str] =
    &["--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"];

const AMD: &[&str] = &[
    "-std=c++17",
    "-O3",
    "-ffp-contract=off",
    "-fno-gpu-flush-denormals-to-zero",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    // The newest version that all of ROCm 6 loads.
    "-mcode-object-version=5",
    "-nogpuinc",
    "-nogpulib",
];

pub(crate) fn flags(target: Target) -> Vec<String> {
    let (fixed, select) = match target.vendor() {
        Vendor::Nvidia => (NVIDIA, "--gpu-architecture"),
        Vendor::Amd => (AMD, "--offload-arch"),
    };
    fixed.iter().map(|&flag| flag.to_owned()).chain([format!("{select}={target}")]).collect()
}

/// For CI only: a newer compiler's new warning must not stop a user.
pub(crate) fn deny_warnings(vendor: Vendor) -> &'static [&'static str] {
    match vendor {
        Vendor::Nvidia => &["--Werror=all-warnings"],
        // Each image leaves most of the shared helpers unused.
        Vendor::Amd => &["-Wall", "-Wextra", "-Werror", "-Wno-unused-const-variable"],
    }
}
