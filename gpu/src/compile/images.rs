use std::thread::available_parallelism;

use moeity_core::{Error, Result};
use moeity_kernels::Kernel;

use super::rtc::{Compiler, Form};
use crate::{Target, in_parallel};

/// Every kernel's image for one target, built ahead of time.
#[derive(Clone, Copy, Debug)]
pub struct Embedded {
    /// The name of a [`Target`].
    pub target: &'static str,
    /// See [`Offline::driver_major`](crate::Offline::driver_major).
    pub driver_major: u32,
    /// In the order of [`Kernel::index`]. One is empty if the target lacks that kernel.
    pub images: &'static [&'static [u8]; Kernel::ALL.len()],
}

/// Where one card's images come from.
pub struct Images(Origin);

enum Origin {
    Embedded(Target, Embedded),
    Compiled(Compiler),
}

impl Images {
    /// Takes embedded images that `card` and its driver can run, or else finds a compiler for them.
    pub fn new(card: Target, driver_major: u32, embedded: &[Embedded]) -> Result<Self> {
        let sets =
            embedded.iter().filter_map(|set| Some((set.target.parse::<Target>().ok()?, set)));
        let sets = sets.filter(|(target, _)| target.vendor() == card.vendor());
        let usable = (sets.clone())
            .filter(|(target, set)| target.runs_on(card) && set.driver_major <= driver_major);
        if let Some((target, &set)) = usable.max_by_key(|&(target, _)| target) {
            return Ok(Self(Origin::Embedded(target, set)));
        }
        let compiler = Compiler::find(card, driver_major).map_err(|mut reason| {
            for (target, set) in sets {
                reason += &match target.runs_on(card) {
                    true => format!(
                        "; the embedded {target} images need a driver for CUDA {}",
                        set.driver_major
                    ),
                    false => format!("; the embedded {target} images do not run on {card}"),
                };
            }
            card.vendor().unavailable(reason)
        })?;
        Ok(Self(Origin::Compiled(compiler)))
    }

    /// What the images are built for: the card's own target, or an earlier one that it runs.
    pub fn target(&self) -> Target {
        match &self.0 {
            Origin::Embedded(target, _) => *target,
            Origin::Compiled(compiler) => compiler.target,
        }
    }

    /// Names the compiler or the embedded images, for a bug report.
    pub fn origin(&self) -> String {
        match &self.0 {
            Origin::Embedded(target, _) => format!("embedded {target} images"),
            Origin::Compiled(compiler) => compiler.name.clone(),
        }
    }

    /// One image for each kernel. Those not in the disk cache are compiled side by side.
    pub fn get(&self, kernels: &[Kernel]) -> Result<Vec<Vec<u8>>> {
        kernels.iter().try_for_each(|kernel| kernel.check_target(self.target()))?;
        let compiler = match &self.0 {
            Origin::Compiled(compiler) => compiler,
            Origin::Embedded(_, set) => {
                return Ok(kernels
                    .iter()
                    .map(|kernel| set.images[kernel.index()].into())
                    .collect());
            }
        };
        let threads = available_parallelism().map_or(1, usize::from);
        in_parallel(kernels, threads, |&kernel| compile(compiler, kernel, Form::Image))
            .into_iter()
            .collect()
    }

    /// The PTX or the LLVM bitcode that the run-time compiler makes of a kernel, for checks of the code.
    pub fn intermediate(&self, kernel: Kernel) -> Result<Vec<u8>> {
        match &self.0 {
            Origin::Compiled(compiler) => compile(compiler, kernel, Form::Intermediate),
            Origin::Embedded(..) => Err(Error::invalid("images", "are embedded as machine code")),
        }
    }
}

fn compile(compiler: &Compiler, kernel: Kernel, form: Form) -> Result<Vec<u8>> {
    let code = compiler.compile(kernel.name(), &moeity_kernels::source(&[kernel]), form);
    code.map_err(|log| Error::Compile {
        kernel: kernel.name(),
        target: compiler.target.to_string(),
        reason: format!("{}: {log}", compiler.name),
    })
}
