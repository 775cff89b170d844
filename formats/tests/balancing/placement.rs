use std::fs;

use moeity_core::{Placement, Topology};
use moeity_formats::{OutputFile, PlacementFormat, read_placement, read_placement_for};
use serde_json::{Value, json};

use crate::support::*;

pub const FORMATS: [PlacementFormat; 3] =
    [PlacementFormat::Sglang, PlacementFormat::Ascend, PlacementFormat::Trtllm];

/// The placement of the data's files.
fn placement() -> Placement {
    let rows = [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 2], [2, 0, 3, 1, 2, 0]];
    Placement::new(Topology::new(2, 6).unwrap(), 4, rows.concat()).unwrap()
}

pub fn text(format: PlacementFormat) -> String {
    let scratch = Scratch::new();
    let file = OutputFile::new(scratch.path("map")).unwrap();
    file.write_placement(&placement(), format, &[0]).unwrap();
    fs::read_to_string(scratch.path("map")).unwrap()
}

#[test]
fn each_format_has_the_engines_keys() {
    let [sglang, ascend, trtllm] = FORMATS.map(text);
    let parsed = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let rows: Vec<_> = placement().rows().map(<[u32]>::to_vec).collect();
    assert_eq!(parsed(&sglang), json!({"physical_to_logical_map": rows}));
    let layer = |at: usize| {
        let device =
            |id: usize| json!({"device_id": id, "device_expert": rows[at + 1][3 * id..][..3]});
        json!({"layer_id": at, "device_count": 2, "device_list": [device(0), device(1)]})
    };
    assert_eq!(parsed(&ascend), json!({"moe_layer_count": 2, "layer_list": [layer(0), layer(1)]}));
    let head = "num_slots: 6\nlayer_updates_per_iter: 0\ninitial_global_assignments:\n";
    assert_eq!(trtllm, format!("{head}  1: [0, 1, 2, 3, 0, 2]\n  2: [2, 0, 3, 1, 2, 0]\n"));
}

#[test]
fn each_format_reads_back_by_layer_number() {
    let (scratch, topology) = (Scratch::new(), placement().topology());
    for text in FORMATS.map(text) {
        for text in
            [format!("\u{feff}{}", text.replace('\n', "\r\n")), text.replace("3,", "3.0,"), text]
        {
            let path = scratch.file(&text);
            assert_eq!(read_placement(&path, 2, Some(&config())).unwrap(), placement(), "{text}");
            for config in [None, Some(&config())] {
                assert_eq!(
                    read_placement_for(&path, topology, &expected(1), config).unwrap(),
                    placement()
                );
            }
        }
    }
    for name in ["map.pt", "map.yaml", "per_token.pt"] {
        assert_eq!(read_placement(data(name), 2, None).unwrap(), placement(), "{name}");
    }
}

#[test]
fn yaml_may_have_aliases_and_be_inside_the_engines_options() {
    let text = "moe_config:\n load_balancer:\n  initial_global_assignments: # by layer\n   \
                1: &id001 [1, 0]\n   '0': *id001\n";
    let found = read_placement(Scratch::new().file(text), 2, None).unwrap();
    assert_eq!(found.rows().collect::<Vec<_>>(), [[1, 0], [1, 0]]);
}

#[test]
fn bad_placements_are_refused_by_name() {
    let ([sglang, ascend, trtllm], scratch) = (FORMATS.map(text), Scratch::new());
    let mut laughs = "num_slots: 6\na0: &a0 [0, 0]\n".to_owned();
    (1..50).for_each(|at| laughs += &format!("a{at}: &a{at} [*a{0}, *a{0}]\n", at - 1));
    for (text, cause) in [
        (sglang.replace("[2, 0, 3", "[2, 0, 2"), "lacks expert 3 in layer 2"),
        (sglang.replace("[2, 0, 3", "[2, -1, 3"), "-1 in slot 1 of layer 2"),
        (sglang.replace("[2, 0, 3", "[2, 0.5, 3"), "0.5 in slot 1 of layer 2"),
        (sglang.replace("[2, 0, 3", "[2, 4, 3"), "expert 4 in slot 1 of layer 2, but there are 4"),
        (sglang.replace("[2, 0, 3", "[0, 3"), "ragged: row 2 has 5"),
        (r#"{"physical_to_logical_map": [[0, 1, 2, 3]]}"#.into(), "has 1 layers, expected 3"),
        (r#"{"physical_to_logical_map": [[0, 1], [0, 1]]}"#.into(), "too few for 4 experts"),
        (r#"{"physical_to_logical_map": [[]]}"#.into(), "empty"),
        (r#"{"logical_count": [[1]]}"#.into(), "it has `logical_count`"),
        (ascend.replace("[2, 0, 3]", "[2, 0]"), "device 0 of layer 1 has 2 experts"),
        (ascend.replace("count\": 2, \"layer", "count\": 3, \"layer"), "`moe_layer_count` is 3"),
        (trtllm.replace("num_slots: 6", "num_slots: 8"), "`num_slots` is 8, but it lists 6"),
        (trtllm.replace("  2:", "  3:"), "lacks layer 2"),
        (trtllm.replace("  2:", "  99999999:"), "expected a new layer below 1024"),
        (trtllm.replace("  2:", "  1:"), "not valid YAML"),
        (format!("num_slots: {}", "[".repeat(100_000)), "not valid YAML"),
        (laughs, "not valid YAML"),
    ] {
        assert_refused(read_placement(scratch.file(text), 2, Some(&config())), cause);
    }
    assert_refused(read_placement(scratch.file(ascend), 3, None), "is for 2 ranks, not 3");
    assert_refused(read_placement(scratch.file(sglang), 4, None), "4 ranks cannot share");
}

#[test]
fn no_map_with_a_duplicate_is_written_for_vllm_ascend() {
    let scratch = Scratch::new();
    let twice = Placement::trivial(Topology::new(1, 3).unwrap(), 1, 2).unwrap();
    let file = OutputFile::new(scratch.path("map")).unwrap();
    assert_refused(
        file.write_placement(&twice, PlacementFormat::Ascend, &[]),
        "expert 0 of layer 0 twice",
    );
    assert!(!scratch.path("map").exists());
}
