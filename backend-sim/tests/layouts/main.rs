//! The layouts that the simulator and the PTX interpreter share are those of CuTe and Triton.

use moeity_sim::matrix::{MatrixCores, ldmatrix_source};

const TABLE: &str = include_str!("table.txt");

/// Our layout of an operand is the source's, with no element more or less.
fn compare(
    (source, cores, operand): (&str, MatrixCores, &str),
    elements: usize,
    place: impl Fn(usize, usize) -> (usize, usize),
) {
    let name = format!("{source} {} {operand} ", cores.target());
    let ours = (0..elements).map(|element| {
        let places = (0..cores.lanes() as usize).map(|lane| place(lane, element));
        places.fold(element.to_string(), |line, (i, j)| format!("{line} {i},{j}"))
    });
    let theirs = TABLE.lines().filter_map(|line| line.strip_prefix(&name));
    assert_eq!(Vec::from_iter(ours), Vec::from_iter(theirs), "{name}");
}

#[test]
fn products() {
    let of_triton = MatrixCores::ALL.iter().map(|&cores| ("triton", cores));
    for (source, cores) in of_triton.chain([("cute", MatrixCores::Nvidia)]) {
        let [a, b, d] = cores.elements();
        compare((source, cores, "a"), a, |lane, element| cores.a(lane, element));
        compare((source, cores, "b"), b, |lane, element| cores.b(lane, element));
        compare((source, cores, "d"), d, |lane, element| cores.d(lane, element));
    }
}

#[test]
fn ldmatrix() {
    compare(("cute", MatrixCores::Nvidia, "ldmatrix"), 4, ldmatrix_source);
}
