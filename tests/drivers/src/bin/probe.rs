//! Does one thing with the vendors' libraries in a fresh process, since what is loaded stays loaded.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use moeity_gpu::{Images, Vendor};
use moeity_kernels::Kernel;

const USAGE: &str = "usage: probe open cuda|rocm
       probe nccl
       probe images TARGET DRIVER_MAJOR DIRECTORY [KERNEL...]";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let done = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["open", "cuda"] => open(moeity::backend::cuda),
        ["open", "rocm"] => open(moeity::backend::rocm),
        ["nccl"] => moeity_gpu::nccl::version(Vendor::Nvidia)
            .map(|version| println!("{version}"))
            .map_err(Into::into),
        ["images", card, major, directory, ref names @ ..] => images(card, major, directory, names),
        _ => Err(USAGE.into()),
    };
    let Err(error) = done else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}

fn open(device: fn(usize) -> moeity::Result<moeity::Backend>) -> Result<()> {
    println!("{:?}", device(0)?);
    Ok(())
}

/// Gets images as a backend does (all, if none is named), and writes each under its kernel's name.
fn images(card: &str, driver_major: &str, directory: &str, names: &[&str]) -> Result<()> {
    let named = |name: &&str| {
        let is_named = |kernel: &Kernel| kernel.name().strip_prefix("moeity_") == Some(name);
        Kernel::ALL.iter().copied().find(is_named).ok_or(format!("there is no kernel {name}"))
    };
    let kernels = match names {
        [] => Kernel::of(card.parse()?),
        _ => names.iter().map(named).collect::<std::result::Result<_, _>>()?,
    };

    let start = Instant::now();
    let source = Images::new(card.parse()?, driver_major.parse()?, &[])?;
    let images = source.get(&kernels)?;
    let time = start.elapsed();

    fs::create_dir_all(directory)?;
    for (kernel, image) in kernels.iter().zip(images) {
        fs::write(Path::new(directory).join(kernel.name()), image)?;
    }
    let maps = fs::read_to_string("/proc/self/maps")?;
    let is_loaded = maps.contains("libnvrtc") || maps.contains("libhiprtc");
    let how = if is_loaded { "with the compiler" } else { "from the cache alone" };
    println!("{}: {} images {how} in {time:.1?}", source.origin(), kernels.len());
    Ok(())
}
