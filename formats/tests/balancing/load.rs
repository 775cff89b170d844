use std::fs;

use moeity_balance::Load;
use moeity_formats::{LoadFormat, OutputFile, Tensor, read_load};

use crate::support::*;

#[test]
fn every_engines_file_gives_the_same_load() {
    for (format, names) in [
        (LoadFormat::LogicalCount, &["stat.pt", "cuda.pt", "view.pt", "uint32.pt", "lists.pt"][..]),
        (LoadFormat::SglangPasses, &["per_pass", "per_token.pt", "ids_only.pt"]),
        (LoadFormat::TrtllmStatistics, &["trtllm", "trtllm/meta_info.json"]),
        (LoadFormat::Recording, &["recording_v1.safetensors"]),
    ] {
        for (name, config) in names.iter().flat_map(|name| [(name, None), (name, Some(config()))]) {
            let found = read_load(&[data(name)], config.as_ref()).unwrap();
            assert_eq!((found.load, found.files[0].1), (expected(1), format), "{name}");
        }
    }
}

#[test]
fn files_add_up_and_a_wildcard_counts_each_rank_once() {
    let names = ["meta_info.json", "rank0.safetensors", "rank1.safetensors", "../stat.pt"];
    let paths = names.map(|name| data("trtllm").join(name));
    assert_eq!(read_load(&paths, None).unwrap().load, expected(2));
    let scratch = Scratch::new();
    let paths = [data("stat.pt"), scratch.file(r#"{"logical_count": [[1, 2, 3, 4]]}"#)];
    assert_refused(
        read_load(&paths, None),
        "stat.pt: `load` has [layers, experts] = [1, 4], not [3, 4]",
    );
}

#[test]
fn json_reads_alike_however_it_was_saved() {
    let plain = r#"{"logical_count": [[0,0,0,0], [9,1,4,2], [3,3,8,2]]}"#;
    let steps = r#"{"é": NaN, "logical_count": [[[0,0,0,0], [4.5,1,4,2], [3,3,8,0]],
                                                 [[0,0,0,-0.0], [45e-1,0,0,0], [0,0,0,2.0]]]}"#;
    let scratch = Scratch::new();
    for bytes in [
        steps.as_bytes().to_vec(),
        format!("\u{feff} {}\r\n", plain.replace(',', " ,\r\n\t")).into_bytes(),
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert_eq!(load(scratch.file(bytes)).unwrap(), expected(1));
    }
}

#[test]
fn an_export_is_exact_and_has_no_other_key() {
    let (scratch, values) = (Scratch::new(), vec![9_007_199_254_740_991.0, 0.1, 0.0, 3.0]);
    let (path, exported) = (scratch.path("counts.json"), Load::new(2, 2, values).unwrap());
    OutputFile::new(&path).unwrap().write_load(&exported).unwrap();
    let json: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(
        json,
        serde_json::json!({"logical_count": [[9_007_199_254_740_991_u64, 0.1], [0, 3]]})
    );
    assert_eq!(load(path).unwrap(), exported);
}

#[test]
fn bad_json_is_refused_by_name() {
    let (scratch, deep) = (Scratch::new(), "[".repeat(100_000) + &"]".repeat(100_000));
    for (counts, cause) in [
        ("[[1, 2], [3, -4]]", "negative (-4) for expert 1 of layer 1"),
        ("[[[5]], [[-1]]]", "negative (-1)"),
        ("[[NaN]]", "not finite (NaN)"),
        ("[[1, Infinity]]", "not finite (inf) for expert 1"),
        ("[[1e999]]", "not finite"),
        ("[[[1e308]], [[1e308]]]", "not finite"),
        ("[[1, 2], [3]]", "ragged: row 1 has 1 values, row 0 has 2"),
        ("[[[1, 2]], [[1, 2], [3, 4]]]", "ragged: a pass has shape [2, 2], not [1, 2]"),
        ("[[1, null]]", "null where a number belongs"),
        (r#"[[1, "2"]]"#, r#""2" where a number belongs"#),
        ("[1, 2]", "1 where a list belongs"),
        ("[]", "empty"),
        ("[[]]", "empty"),
        (&deep, "a list where a number belongs"),
        (&format!("[{}[1]]", "[1],".repeat(1024)), "layers is 1025, above the limit of 1024"),
        (r#"[[1]], "logical_count": [[2]]"#, "the key `logical_count` twice"),
    ] {
        assert_refused(load(scratch.file(format!(r#"{{"logical_count": {counts}}}"#))), cause);
    }
    for (text, cause) in [
        ("", "is empty"),
        (r#"{"logical_count": [[1"#, "truncated"),
        (r#"{"counts": 1}"#, "it has `counts`"),
        (r#"{"records": []}"#, "lacks the key `last_physical_to_logical_map`"),
        (r#"{"records": [], "last_physical_to_logical_map": [[0, -1]]}"#, "expert -1 in slot 1"),
    ] {
        assert_refused(load(scratch.file(text)), cause);
    }
    assert_refused(load(data("map.yaml")), "is a placement, not a load");
    assert_refused(load(data("absent")), "no such file");
    assert_refused(load(scratch.path("")), "has no .pt");
}

#[test]
fn statistics_are_checked_and_may_end_at_different_layers() {
    let scratch = Scratch::new();
    let write = |rank: u8, name: &str, counts: &[i64]| {
        let file = OutputFile::new(scratch.path(&format!("rank{rank}.safetensors"))).unwrap();
        file.write_tensors(&[(name, &Tensor::new(counts.to_vec(), &[counts.len()]))]).unwrap();
        load(scratch.path(""))
    };
    write(0, "7_1", &[9, 1, 4, 2]).unwrap();
    assert_eq!(write(1, "7_2", &[3, 3, 8, 2]).unwrap(), expected(1));
    assert_refused(write(1, "7_2", &[3, -3, 8, 2]), "`7_2` is negative (-3) for expert 1");
    assert_refused(write(1, "7_99999999999", &[1; 4]), "beyond the limit");
    assert_refused(write(1, "weight", &[1; 4]), "has no load");
    fs::write(scratch.path("meta_info.json"), r#"{"num_experts": 5}"#).unwrap();
    assert_refused(write(1, "7_2", &[1; 4]), "has shape [4], expected [5]");
}

#[test]
fn a_config_numbers_the_layers_and_refuses_another_models_load() {
    let scratch = Scratch::new();
    let read = |counts: &str| {
        let file = scratch.file(format!(r#"{{"logical_count": {counts}}}"#));
        read_load(&[file], Some(&config())).map(|found| found.load)
    };
    assert_eq!(read("[[9,1,4,2], [3,3,8,2]]").unwrap(), expected(1));
    assert_eq!(read("[[0,0,0,0], [1,1,1,1], [1,1,1,1], [1,1,1,1]]").unwrap().layers(), 4);
    assert_refused(read("[[1,1,1,1]]"), "has 1 layers, but the config has 3, of which 2");
    assert_refused(read("[[1,1], [1,1]]"), "has 2 experts, but the config has 4");
    assert_refused(read("[[1,0,0,0], [1,1,1,1], [1,1,1,1]]"), "load in layer 0, which is dense");
}
