//! Prints `device/generated.h`.

fn main() {
    print!("{}", moeity_kernels::generated_header());
}
