//! No command destroys a file that it reads, writes twice, or may not write.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::Value;

use crate::support::*;

const RUN: &str = "run --backend reference --model ck --layer 1 --input in";
const PLAN: &str = "plan l.json --ranks 2 --slots 4";
const SUM: &str = "{\"logical_count\": [\n  [9, 8, 1, 1]\n]}\n";

/// Has a checkpoint, its input, and a load.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let copy =
        |from, to| sandbox.put(to, fs::read(data("checkpoints/mixtral").join(from)).unwrap());
    copy("config.json", "ck/config.json");
    copy("model.safetensors", "ck/model.safetensors");
    copy("case.safetensors", "in");
    sandbox.put("l.json", r#"{"logical_count": [[9, 8, 1, 1]]}"#);
    sandbox
}

/// `words` ends in a flag, which is given `victim` in every spelling.
#[track_caller]
fn assert_kept(sandbox: &Sandbox, words: &str, victim: &str) {
    let (before, path) = (sandbox.get(victim), sandbox.path(victim));
    symlink(&path, sandbox.path("soft")).unwrap();
    symlink(".", sandbox.path("here")).unwrap();
    fs::hard_link(&path, sandbox.path("hard")).unwrap();
    let spellings =
        [victim, "soft", "hard", &format!("out/../here/{victim}"), path.to_str().unwrap()];
    for spelling in spellings {
        let mut call = sandbox.moeity(words);
        call.command.arg(spelling);
        call.fails(2, &["both read and written"]);
        assert!(sandbox.get(victim) == before, "{words} {spelling}");
    }
    ["soft", "here", "hard"].iter().for_each(|link| fs::remove_file(sandbox.path(link)).unwrap());
}

#[test]
fn run_and_route_keep_their_inputs() {
    let sandbox = sandbox();
    sandbox.put("p.json", "{}");
    for victim in ["ck/model.safetensors", "ck/config.json", "in", "p.json"] {
        for flag in ["--output", "--record"] {
            assert_kept(&sandbox, &format!("{RUN} --placement p.json {flag}"), victim);
        }
    }
    for victim in ["ck/config.json", "in"] {
        assert_kept(&sandbox, "route --config ck --input in --output", victim);
    }
    sandbox.put("t/load.safetensors", sandbox.get("in"));
    let words = "run --model ck --layer 1 --input t/load.safetensors --trace t";
    sandbox.moeity(words).fails(2, &["both read and written, by --trace"]);
    for _ in 0..2 {
        sandbox.moeity(RUN).words("--output ck/out.safetensors").succeeds();
    }
}

#[test]
fn every_shard_is_kept_and_none_is_hidden() {
    let sandbox = sandbox();
    let mut index = serde_json::json!({"weight_map": {"other.layer": "b"}});
    read(sandbox.path("ck/model.safetensors"))
        .keys()
        .for_each(|it| index["weight_map"][it] = "a".into());
    fs::rename(sandbox.path("ck/model.safetensors"), sandbox.path("ck/a")).unwrap();
    sandbox.put("ck/b", "another layer");
    sandbox.put("ck/model.safetensors.index.json", index.to_string());
    for victim in ["ck/a", "ck/b", "ck/model.safetensors.index.json"] {
        assert_kept(&sandbox, &format!("{RUN} --output"), victim);
    }
    sandbox.moeity(RUN).words("--output ck/model.safetensors").fails(2, &["both read"]);
}

#[test]
fn load_plan_and_report_keep_their_inputs() {
    let sandbox = sandbox();
    sandbox.put("d/a.json", sandbox.get("l.json"));
    sandbox.put("d/b.json", r#"{"logical_count": [[1, 1, 1, 1]]}"#);
    sandbox.put("d/meta_info.json", r#"{"num_experts": 4}"#);
    for command in ["load", "plan --ranks 2 --slots 4", "report"] {
        assert_kept(&sandbox, &format!("{command} l.json --output"), "l.json");
        assert_kept(&sandbox, &format!("{command} d --output"), "d/a.json");
        assert_kept(&sandbox, &format!("{command} d --output"), "d/meta_info.json");
    }
    assert_kept(&sandbox, "load l.json --config ck --output", "ck/config.json");
    assert_kept(&sandbox, &format!("{PLAN} --config ck/config.json --output"), "ck/config.json");
}

#[test]
fn report_replaces_its_own_files_in_a_folder_and_no_others() {
    let sandbox = sandbox();
    sandbox.moeity(RUN).words("--ranks 2 --trace t").succeeds();
    for victim in ["t/rank1_trace.json", "t/load.safetensors"] {
        assert_kept(&sandbox, "report t --merge", victim);
        assert_kept(&sandbox, "report t --output", victim);
    }
    let report = || sandbox.moeity("report t --json --merge t/all.json --output t/page.json");
    assert_eq!(report().succeeds().stdout, report().succeeds().stdout);
    assert_kept(&sandbox, "report t --merge", "t/rank1_trace.json");
}

#[test]
fn a_placement_is_updated_in_place_unless_its_file_holds_more() {
    let sandbox = sandbox();
    for format in ["sglang", "ascend", "trtllm"] {
        let plan = |words| sandbox.moeity(PLAN).flag("--format", format).words(words).succeeds();
        plan("--from trivial --max-moves 0 --output p");
        let before = sandbox.get("p");
        assert_eq!(plan("--from p --output ./p --json").json()["moves"], 2);
        assert_ne!(sandbox.get("p"), before);
    }
    sandbox.put("dump", r#"{"records": [], "last_physical_to_logical_map": [[0, 1, 2, 3]]}"#);
    sandbox.put(
        "options",
        "moe_config: {load_balancer: {initial_global_assignments: {0: [0, 1, 2, 3]}}}",
    );
    sandbox.put(
        "online",
        "{layer_updates_per_iter: 2, initial_global_assignments: {0: [0, 1, 2, 3]}}",
    );
    for (victim, format) in [
        ("dump", "sglang"),
        ("options", "trtllm"),
        ("online", "trtllm"),
        ("p", "sglang"),
        ("p", "ascend"),
    ] {
        let words = format!("{PLAN} --format {format} --from {victim} --output");
        sandbox.moeity(&words).words("another").succeeds();
        assert_kept(&sandbox, &words, victim);
    }
}

#[test]
fn two_outputs_are_never_one_file() {
    let sandbox = sandbox();
    symlink("out/x", sandbox.path("dangling")).unwrap();
    for flags in [
        "--output out/x --record out/x",
        "--output out/x --record ./ck/../out/x",
        "--output out/x --record dangling",
        "--output out/load.safetensors --trace out",
        "--record out/rank1_trace.json.gz --trace out --gzip --ranks 2",
        "--output out/x --trace out/x/y",
        "--output /dev/stdout --record /dev/fd/1",
    ] {
        sandbox.moeity(RUN).words(flags).fails(2, &["written twice"]);
    }
    sandbox.moeity("report l.json --output out/x --merge dangling").fails(2, &["written twice"]);
    sandbox.moeity(RUN).words("--output /dev/null --record /dev/null").succeeds();
}

#[test]
fn a_write_protected_file_is_kept() {
    let sandbox = sandbox();
    sandbox.put("t/rank0_trace.json", "kept");
    let path = sandbox.path("t/rank0_trace.json");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o444)).unwrap();
    for (words, flag) in [
        (RUN, "--output"),
        (RUN, "--record"),
        (PLAN, "--output"),
        ("route --config ck --input in", "--output"),
        ("load l.json", "--output"),
        ("report l.json", "--output"),
        ("report l.json", "--merge"),
    ] {
        sandbox.moeity(words).flag(flag, &path).fails(2, &["write-protected"]);
    }
    sandbox.moeity(RUN).words("--trace t").fails(2, &["write-protected"]);
    assert!(moeity::profile::TraceFile::new(&path).is_err());
    assert_eq!(sandbox.get("t/rank0_trace.json"), b"kept");
}

#[test]
fn a_link_is_followed_even_if_its_file_is_new() {
    let sandbox = sandbox();
    symlink("sum.json", sandbox.path("link")).unwrap();
    sandbox.moeity("load l.json --output link").succeeds();
    assert!(sandbox.path("link").is_symlink() && sandbox.get("sum.json") == SUM.as_bytes());
    symlink("circle", sandbox.path("circle")).unwrap();
    sandbox.moeity("load l.json --output circle").fails(2, &["leads in a circle"]);
}

/// The call with `>> name`.
fn appending(sandbox: &Sandbox, words: &str, name: &str) -> Call {
    let mut call = sandbox.moeity(words);
    call.command.stdout(File::options().append(true).open(sandbox.path(name)).unwrap());
    call
}

#[test]
fn standard_output_is_written_through() {
    let sandbox = sandbox();
    for name in ["/dev/stdout", "/dev/fd/1"] {
        sandbox.put("log", "before\n");
        let done = appending(&sandbox, "load l.json", "log").flag("--output", name).succeeds();
        assert_eq!(sandbox.get("log"), format!("before\n{SUM}").as_bytes());
        assert!(done.stderr.contains("1 layer of 4 experts"));
    }
    // With `>`, the report follows the file instead of overwriting it.
    let mut call = sandbox.moeity("load l.json --json --output /dev/stdout");
    call.command.stdout(File::create(sandbox.path("log")).unwrap());
    call.succeeds();
    let report = sandbox.moeity("load l.json --json").succeeds().stdout;
    assert_eq!(sandbox.get("log"), format!("{SUM}{report}").as_bytes());

    sandbox.moeity(RUN).words("--trace t").succeeds();
    let merged = sandbox.moeity("report t --merge /dev/stdout").succeeds().json();
    assert!(matches!(merged["traceEvents"], Value::Array(_)));
}

#[test]
fn standard_output_is_an_output_too() {
    let sandbox = sandbox();
    sandbox.put("log", "before\n");
    appending(&sandbox, "load l.json", "l.json").fails(2, &["written, by standard output"]);
    appending(&sandbox, "load l.json --output log", "log").fails(2, &["written twice"]);
    assert_eq!(sandbox.get("log"), b"before\n");
}
