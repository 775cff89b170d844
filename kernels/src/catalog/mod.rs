//! The entry points: a finite list of families, each with one or more variants.

mod families;

use std::fmt;

use moeity_core::{Error, Result};

use self::families::FAMILIES;
pub use self::families::Family;
use crate::{Target, Vendor};

/// What a kernel is for, and so what its compiled code must show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Exact arithmetic on logits.
    Routing,
    /// Integer work on ids.
    Sorting,
    /// Rows in 16-byte loads and stores.
    MovingRows,
    /// Rows into peers' memory, likewise, and then a fence and a flag at system scope.
    MovingToPeers,
    /// Flags at system scope, and then the rows that peers have written, likewise.
    MovingFromPeers,
    /// Matrix products.
    Multiplying,
    /// Matrix products on matrix cores.
    Tiled,
    /// Flags between devices, at system scope.
    Signalling,
    /// The clock, into memory that the host reads meanwhile. It waits for nothing.
    Timing,
}

impl Role {
    /// Whether the kernel may signal other devices, or wait for them.
    pub fn meets_peers(self) -> bool {
        matches!(self, Self::Signalling | Self::MovingToPeers | Self::MovingFromPeers)
    }
}

/// What the variants of a family have in common.
struct Description {
    family: Family,
    file: &'static str,
    role: Role,
    argument_type: &'static str,
    argument_bytes: usize,
    find_pointers: fn(usize, &mut Vec<usize>),
    variants: &'static [Variant],
}

struct Variant {
    name: &'static str,
    /// What the entry point calls, with its template arguments.
    function: &'static str,
    max_threads: u32,
    max_shared_bytes: u32,
    targets: fn(Target) -> bool,
}

impl Family {
    /// The variant at this place in the family's table.
    pub const fn variant(self, variant: usize) -> Kernel {
        assert!(variant < FAMILIES[self as usize].variants.len(), "the family has fewer variants");
        let (mut index, mut earlier) = (variant, 0);
        while earlier < self as usize {
            index += FAMILIES[earlier].variants.len();
            earlier += 1;
        }
        Kernel { family: self, variant: variant as u16, index: index as u16 }
    }

    /// The first variant.
    pub const fn kernel(self) -> Kernel {
        self.variant(0)
    }
}

/// An entry point of the device source: one variant of a family.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    family: Family,
    variant: u16,
    index: u16,
}

const COUNT: usize = {
    let last = &FAMILIES[FAMILIES.len() - 1];
    last.family.kernel().index() + last.variants.len()
};

impl Kernel {
    /// Every kernel of any target, in the order of [`Self::index`].
    pub const ALL: &[Self] = &{
        let (mut all, mut family) = ([Family::Route.kernel(); COUNT], 0);
        while family < FAMILIES.len() {
            let mut variant = 0;
            while variant < FAMILIES[family].variants.len() {
                let kernel = FAMILIES[family].family.variant(variant);
                all[kernel.index()] = kernel;
                variant += 1;
            }
            family += 1;
        }
        all
    };

    /// The kernels that `target` has.
    pub fn of(target: Target) -> Vec<Self> {
        Self::ALL.iter().copied().filter(|kernel| kernel.exists_on(target)).collect()
    }

    /// Whether it can be compiled for `target`, and launched there.
    pub fn exists_on(self, target: Target) -> bool {
        (self.variant().targets)(target)
    }

    /// Refuses a target that lacks it.
    pub fn check_target(self, target: Target) -> Result<()> {
        let reason = || format!("{} does not exist on {target}", self.name());
        if self.exists_on(target) { Ok(()) } else { Err(Error::invalid("kernel", reason())) }
    }

    /// Its place in [`Self::ALL`].
    pub const fn index(self) -> usize {
        self.index as usize
    }

    /// The symbol in a compiled image.
    pub const fn name(self) -> &'static str {
        self.variant().name
    }

    /// What it is for.
    pub const fn role(self) -> Role {
        self.description().role
    }

    /// The most threads that a block has.
    pub const fn max_threads(self) -> u32 {
        self.variant().max_threads
    }

    /// The most dynamic shared memory that a launch asks for on `target`.
    pub fn shared_bytes_on(self, target: Target) -> u32 {
        // The table has NVIDIA's stages of a tiled product. AMD has one.
        let stages = match (self.family, target.vendor()) {
            (Family::Gemm, Vendor::Amd) => 3,
            (Family::DecodingGemm, Vendor::Amd) => 2,
            _ => 1,
        };
        self.max_shared_bytes() / stages
    }

    /// The most dynamic shared memory that a launch asks for on any target.
    pub const fn max_shared_bytes(self) -> u32 {
        self.variant().max_shared_bytes
    }

    /// The C++ struct, in namespace `mo`, that is its one argument.
    pub const fn argument_type(self) -> &'static str {
        self.description().argument_type
    }

    /// The size of that struct.
    pub const fn argument_bytes(self) -> usize {
        self.description().argument_bytes
    }

    /// Where that struct holds device pointers. One is null if it would point at nothing.
    pub fn pointer_offsets(self) -> Vec<usize> {
        let mut found = Vec::new();
        (self.description().find_pointers)(0, &mut found);
        found
    }

    /// Whether the compiler must leave registers for a second block. Decoding waits at barriers, which that
    /// block fills, but the largest tile would spill.
    pub(crate) fn is_paired(self) -> bool {
        self.family == Family::DecodingGemm && self.variant < 2
    }

    /// The file of the device source, and the function in it that the entry point calls.
    pub(crate) const fn definition(self) -> (&'static str, &'static str) {
        (self.description().file, self.variant().function)
    }

    const fn description(self) -> &'static Description {
        &FAMILIES[self.family as usize]
    }

    const fn variant(self) -> &'static Variant {
        &self.description().variants[self.variant as usize]
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_kernel_has_its_own_place_and_name() {
        assert!(Kernel::ALL.iter().enumerate().all(|(place, kernel)| kernel.index() == place));
        let names: BTreeSet<_> = Kernel::ALL.iter().map(|kernel| kernel.name()).collect();
        assert_eq!(names.len(), Kernel::ALL.len());
    }

    #[test]
    fn only_large_sorts_and_matrix_cores_depend_on_the_target() {
        for (name, has_large, has_cores) in [
            ("sm_75", false, false),
            ("sm_80", true, true),
            ("sm_90a", true, true),
            ("gfx908", false, false),
            ("gfx90a", false, true),
            ("gfx90c", false, false),
            ("gfx942", false, true),
            ("gfx950", true, true),
            ("gfx1030", false, false),
            ("gfx1151", false, true),
            ("gfx1201", false, true),
        ] {
            for &kernel in Kernel::ALL {
                let expected = match kernel.role() {
                    Role::Tiled => has_cores,
                    _ => has_large || kernel != Family::Sort.variant(1),
                };
                assert_eq!(
                    kernel.exists_on(name.parse().unwrap()),
                    expected,
                    "{kernel:?} on {name}"
                );
            }
        }
    }
}
