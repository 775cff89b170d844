//! `size`, `check` and `bench`.

use crate::support::*;

#[test]
fn size_gives_one_ranks_memory_and_its_parts() {
    let sandbox = Sandbox::new();
    std::fs::write(
        sandbox.path("config.json"),
        "\u{feff}{\"model_type\": \"deepseek_v3\", \"hidden_size\": 7168.0,\r\n\"n_routed_experts\": 256, \
         \"num_experts_per_tok\": 8, \"n_group\": 8, \"topk_group\": 4, \"routed_scaling_factor\": 2.5}",
    )
    .unwrap();
    let call = |flags| sandbox.moeity("size --json --config config.json").words(flags);
    let size = call("--ranks 32 --tokens 4096 --capacity 40960").succeeds().json();
    let bytes = |key: &str| size[key].as_u64().unwrap();
    assert_eq!(
        bytes("total_bytes"),
        bytes("peer_bytes") + bytes("workspace_bytes") + bytes("expert_row_bytes")
    );
    assert_eq!((bytes("total_bytes") >> 20, bytes("worst_case_rounds")), (1572, 26));
    // Far more than the machine has, since nothing is allocated.
    assert!(
        call("--ranks 1024 --tokens 200000 --capacity 2000000000").succeeds().json()["total_bytes"]
            .as_u64()
            > Some(1 << 45)
    );
    call("--ranks 0 --tokens 1").fails(2, &["`ranks` must be at least 1"]);
    call("--ranks 1024 --tokens 9999999999999999").fails(2, &["above the limit"]);
    call("--ranks 2 --tokens 1 --capacity 0").fails(2, &["`capacity` must be at least 1"]);
}

#[test]
fn check_names_the_device_and_each_case() {
    let sandbox = Sandbox::new();
    let report = sandbox.moeity("check --json --backend sim64 --only one_expert").succeeds().json();
    let cases =
        report["cases"].as_array().unwrap().iter().map(|case| {
            ["mode", "name", "result"].map(|key| case[key].as_str().unwrap()).join(" ")
        });
    let expected = ["direct", "graphs"].map(|mode| {
        ["broke", "exchange", "low_latency"].map(|it| format!("{mode} {it}::one_expert passed"))
    });
    assert_eq!(
        (Vec::from_iter(cases), &report["device"]["target"]),
        (expected.concat(), &"64 lanes".into())
    );
    let text = sandbox.moeity("check --backend cpu --only fp8 --threads 3").succeeds().stdout;
    assert!(text.contains("3 threads") && text.ends_with("3 passed, 0 failed\n"), "{text}");
    let names = sandbox.moeity("check --list --only one_expert").succeeds().stdout;
    assert_eq!(names, "broke::one_expert\nexchange::one_expert\nlow_latency::one_expert\n");
    sandbox.moeity("check --only nonsense").fails(2, &["no case has `nonsense`"]);
}

#[test]
fn bench_gives_a_limit_where_there_is_one() {
    for (backend, with_limits) in [("cpu", 19), ("sim32", 18)] {
        let report = Sandbox::new()
            .moeity("bench --json --small")
            .flag("--backend", backend)
            .succeeds()
            .json();
        let results = report["results"].as_array().unwrap();
        assert!(results.iter().all(|it| it["backend"] == backend
            && it["median_us"].is_f64()
            && it["name"].is_string()));
        let limits = |is_given| {
            results.iter().filter(|it| it.get("limit_us").unwrap().is_f64() == is_given).count()
        };
        assert_eq!((limits(true), limits(false)), (with_limits, 24 - with_limits));
        assert_eq!(report["simulated"], backend == "sim32");
    }
}

#[test]
fn bench_runs_only_what_is_named() {
    let sandbox = Sandbox::new();
    let call = |only| sandbox.moeity("bench --json --small --backend cpu").flag("--only", only);
    let report = call("pre-reduced, 4 rounds").succeeds().json();
    let results = report["results"].as_array().unwrap();
    assert_eq!(results.len(), 2);
    assert!(results.iter().all(|it| it["limit"] == "one round"));
    call("nothing").fails(2, &["no benchmark has `nothing`"]);
}

#[test]
fn bench_times_the_experts_in_every_format() {
    let ran = Sandbox::new().moeity("bench --json --small --backend cpu --experts").succeeds();
    let (report, mut rows) = (ran.json(), Vec::new());
    for row in report["rows"].as_array().unwrap() {
        let figure = |key: &str| row["figures"][key].as_f64().unwrap();
        // Rounding to bf16 leaves some error, so none would mean that nothing was compared.
        assert!((1e-4..1e-2).contains(&figure("error")) && row["failure"].is_null(), "{row}");
        let bytes = 1e3 * figure("gb_per_s") * figure("experts_us") / figure("experts_hit");
        let bits = 8.0 * bytes / f64::from(3 * 512 * 256);
        let (format, hit) = (row["format"].as_str().unwrap(), figure("experts_hit"));
        rows.push(format!("{format} {}: {hit} of {bits:.2} bits", row["tokens"]));
        assert!(row.get("aim").is_none(), "{row}");
    }
    let formats = [("bf16", 16.0), ("fp8", 8.0), ("mxfp4", 4.25), ("q4_k", 4.5)];
    let expected = formats.map(|(format, bits)| {
        ["1: 8", "20: 16"].map(|batch| format!("{format} {batch} of {bits:.2} bits"))
    });
    assert_eq!(rows, expected.as_flattened());
    assert!(ran.stderr.contains("\nq4_k       20 "), "{}", ran.stderr);
}

#[test]
fn bench_goes_on_after_a_row_of_experts_fails() {
    let sandbox = Sandbox::new();
    let call = |flags| sandbox.moeity("bench --small --backend cpu").words(flags);
    let ran = call("--experts fp8 --tokens 9999999999,65").command.output().unwrap();
    let [text, errors] = [ran.stdout, ran.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!((ran.status.code(), errors.as_str()), (Some(1), "error: 1 of 2 rows failed\n"));
    let rows: Vec<_> = text.lines().filter(|line| line.starts_with("fp8")).collect();
    assert!(rows[0].contains("FAILED") && rows[0].contains("above the limit"), "{text}");
    assert!(rows[1].contains(" 65 ") && !rows[1].contains("FAILED"), "{text}");
    assert!(text.contains("of the copy  layer (us)") && !text.contains("aim"), "{text}");
    call("--experts int3").fails(2, &["bf16, fp8, mxfp4, q4_k"]);
    call("--experts --tokens 0").fails(2, &["--tokens"]);
    call("--tokens 4").fails(2, &["--experts"]);
    call("--experts --only layer").fails(2, &["cannot be used with"]);
}

#[test]
fn a_missing_runtime_is_named() {
    let sandbox = Sandbox::new();
    let call = sandbox
        .moeity("run --backend rocm --output out/result")
        .env("MOEITY_HIP", sandbox.path("absent.so"));
    call.fails(1, &["the rocm backend is unavailable", "absent.so"]);
}
