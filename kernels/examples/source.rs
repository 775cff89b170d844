//! Prints the device source of the kernels whose names contain the argument, or of all.

use moeity_kernels::{Kernel, source};

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let named = Kernel::ALL.iter().copied().filter(|kernel| kernel.name().contains(&filter));
    print!("{}", source(&named.collect::<Vec<_>>()));
}
