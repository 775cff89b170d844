//! ggml's tensor types, as far as a file that has them must be understood.

use moeity_core::WeightFormat;

/// Those that cannot be run: the number, the name, and the values and bytes of a block.
const OTHERS: [(u32, &str, usize, usize); 23] = [
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
];

/// The values and the bytes of a block, unless the type is unknown.
pub(super) fn block(number: u32) -> Option<(usize, usize)> {
    match WeightFormat::from_gguf_type(number) {
        Some(format) => Some((format.block_values(), format.block_bytes())),
        None => OTHERS.iter().find(|it| it.0 == number).map(|it| (it.2, it.3)),
    }
}

pub(super) fn name(number: u32) -> String {
    match (WeightFormat::from_gguf_type(number), OTHERS.iter().find(|it| it.0 == number)) {
        (Some(format), _) => name_of(format),
        (None, Some(other)) => other.1.to_owned(),
        (None, None) => format!("number {number}"),
    }
}

/// A quantised format is in capitals, as in the names of GGUF files.
pub(super) fn name_of(format: WeightFormat) -> String {
    let name = format.to_string();
    match format.float_type() {
        Some(_) => name,
        None => name.trim_start_matches("gguf_").to_uppercase(),
    }
}

/// The names of the types that can be run.
pub(super) fn runnable() -> String {
    let numbers = (0..=u8::MAX.into()).filter(|&it| WeightFormat::from_gguf_type(it).is_some());
    numbers.map(name).collect::<Vec<_>>().join(", ")
}
