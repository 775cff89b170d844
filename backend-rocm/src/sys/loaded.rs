//! The table of functions, filled from a library that is found at run time.

use moeity_gpu::{SharedLibrary, Vendor, Wanted};

use super::Hip;

const HIP: Wanted =
    Wanted { vendor: Vendor::Amd, stem: "libamdhip64", majors: &[7, 6], variable: "MOEITY_HIP" };

/// Takes the first file only, which is the engine's if it has one: a second runtime in the process
/// would know neither its memory nor its streams.
pub fn table() -> Result<Hip, String> {
    let path = HIP.files().next().ok_or_else(|| format!("no HIP runtime: {}", HIP.not_found()))?;
    // Keeps it loaded even if a function is missing.
    SharedLibrary::open(&path)?;
    // SAFETY: the bindings are those of this library, which is loaded already.
    unsafe { Hip::new(&path) }.map_err(|error| {
        format!("{}; ROCm 6 or 7 is needed", SharedLibrary::failure(&path, &error))
    })
}
