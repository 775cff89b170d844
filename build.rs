//! With the feature `aot`, compiles every kernel for the targets in `MOEITY_TARGETS`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "aot")]
    if let Err(reason) = aot::embed() {
        // A directive ends with its line.
        reason.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg(feature = "aot")]
mod aot {
    use std::error::Error;
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    use moeity_gpu::{Offline, Target, Vendor, in_parallel};
    use moeity_kernels::Kernel;

    type Result<T> = std::result::Result<T, Box<dyn Error>>;

    /// Writes `cuda.rs` and `rocm.rs`, each one expression of type `&[Embedded]`.
    pub fn embed() -> Result<()> {
        let directory = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
        // Every compiler is found before the first one runs for long.
        let find = |target| Ok((target, compiler(target)?));
        let compilers = targets()?.into_iter().map(find).collect::<Result<Vec<_>>>()?;
        for vendor in [Vendor::Nvidia, Vendor::Amd] {
            let sets = (compilers.iter().filter(|(target, _)| target.vendor() == vendor))
                .map(|(target, compiler)| compile(*target, compiler, &directory))
                .collect::<Result<String>>()?;
            fs::write(directory.join(format!("{}.rs", vendor.backend())), format!("&[{sets}]"))?;
        }
        Ok(())
    }

    /// Those of the named targets whose backend is being built.
    fn targets() -> Result<Vec<Target>> {
        println!("cargo::rerun-if-env-changed=MOEITY_TARGETS");
        let list = env::var_os("MOEITY_TARGETS").unwrap_or_default();
        let named = Target::list(&list.to_string_lossy());
        let named = named.map_err(|error| format!("MOEITY_TARGETS: {error}"))?;
        if named.is_empty() {
            return Err("the feature `aot` needs targets: set MOEITY_TARGETS=sm_90,gfx942".into());
        }
        let (built, skipped): (Vec<_>, Vec<_>) =
            named.into_iter().partition(|target| match target.vendor() {
                Vendor::Nvidia => cfg!(feature = "cuda"),
                Vendor::Amd => cfg!(feature = "rocm"),
            });
        for target in skipped {
            let feature = target.vendor().backend();
            let note = format!("MOEITY_TARGETS: {target} needs the feature `{feature}`");
            if built.is_empty() {
                return Err(note.into());
            }
            println!("cargo::warning={note}, and is left out");
        }
        Ok(built)
    }

    fn compiler(target: Target) -> Result<Offline> {
        for variable in Offline::variables(target.vendor()) {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        let compiler = Offline::find(target)?;
        // A bare name is no file here, and Cargo would run this script for every build.
        if compiler.program().is_absolute() {
            println!("cargo::rerun-if-changed={}", compiler.program().display());
        }
        Ok(compiler)
    }

    /// Writes one target's images, and returns the `Embedded` that includes them.
    fn compile(target: Target, compiler: &Offline, directory: &Path) -> Result<String> {
        let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
        let built = in_parallel(Kernel::ALL, jobs, |&kernel| {
            if kernel.exists_on(target) { compiler.compile(&[kernel]) } else { Ok(Vec::new()) }
        });
        let mut images = String::new();
        for (kernel, image) in Kernel::ALL.iter().zip(built) {
            let name = format!("{}.{target}", kernel.name());
            fs::write(directory.join(&name), image?)?;
            images += &format!("include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{name}\")),\n");
        }
        let major = compiler.driver_major();
        Ok(format!(
            "Embedded {{ target: \"{target}\", driver_major: {major}, images: &[\n{images}] }},\n"
        ))
    }
}
