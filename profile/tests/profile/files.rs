use std::collections::HashSet;
use std::fs;
use std::path::Path;

use moeity::profile::{Analysis, Capability, Report, TraceFile};
use rusqlite::Connection;
use serde_json::{Value, json};

use super::*;
use crate::planted::*;

/// Two ranks with a hostile tag, a span around the rest, and something in every field.
fn traces() -> Vec<Trace> {
    let mut cluster = Cluster::balanced(2, 2);
    cluster.route_pace[1] = 20.0;
    let mut traces = cluster.traces();
    for trace in &mut traces {
        (trace.device, trace.lost, trace.missing) =
            (HOSTILE.into(), 3, vec![Capability::GraphTiming]);
        for step in &mut trace.steps {
            let mut outer = step.spans[0].clone();
            (outer.tag, outer.time, outer.queued) =
                ("forward".into(), step.time.clone(), Some(step.queued.clone()));
            step.spans.iter_mut().for_each(|span| span.depth = 1);
            step.spans.iter_mut().step_by(4).for_each(|span| span.tag = HOSTILE.into());
            step.spans.insert(0, outer);
        }
    }
    traces
}

pub fn report_of(paths: &[impl AsRef<Path>]) -> Report {
    let mut analysis = Analysis::new();
    paths.iter().for_each(|path| analysis.add_file(path).unwrap());
    analysis.report()
}

#[test]
fn json_reads_back_as_it_was_written() {
    let (directory, traces) = (tempfile::tempdir().unwrap(), traces());
    for name in ["merged.json", "merged.json.gz"] {
        let path = directory.path().join(name);
        TraceFile::new(&path).unwrap().nccl_names().write(&traces).unwrap();
        assert_eq!(TraceFile::read(&path).unwrap(), traces);
        assert_eq!(fs::read(&path).unwrap().starts_with(&[0x1f, 0x8b]), name.ends_with(".gz"));
        assert_eq!(report_of(&[&path]).to_string(), of_traces(&traces).report().to_string());
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 2);
}

#[test]
fn json_has_what_other_tools_need() {
    let (directory, mut ids) = (tempfile::tempdir().unwrap(), HashSet::new());
    let recording = Cluster::balanced(2, 2).with_rows(0, 0, 900).recording();
    for trace in traces() {
        let (rank, file) =
            (trace.rank, TraceFile::for_rank(&directory, trace.rank, false).unwrap());
        file.nccl_names().traffic(&recording).write(&[trace]).unwrap();
        let text =
            fs::read_to_string(directory.path().join(format!("rank{rank}_trace.json"))).unwrap();
        assert!(text.contains(&format!("\"distributedInfo\": {{\"rank\": {rank}, ")));
        let document: Value = serde_json::from_str(&text).unwrap();
        let all = |cat: &'static str| {
            document["traceEvents"].as_array().unwrap().iter().filter(move |it| it["cat"] == cat)
        };
        let time = |event: &Value| [event["ts"].as_f64().unwrap(), event["dur"].as_f64().unwrap()];

        assert_eq!(all("kernel").count(), 8 * STEPS as usize);
        assert_eq!(all("user_annotation").filter(|it| it["name"] == "ProfilerStep#7").count(), 1);
        for ((kernel, launch), operator) in
            all("kernel").zip(all("cuda_runtime")).zip(all("cpu_op"))
        {
            let id = &kernel["args"]["correlation"];
            assert!(ids.insert(id.as_u64().unwrap()) && *id == launch["args"]["correlation"]);
            assert_eq!(
                Vec::from_iter(all("ac2g").filter(|it| it["id"] == *id).map(|it| &it["ph"])),
                ["s", "f"]
            );
            let ([outer, long], [inner, short]) = (time(operator), time(launch));
            assert!(outer <= inner && inner + short <= outer + long && outer < 1e11);
            assert_eq!(operator["args"]["Input Dims"], json!([[400, 1024]]));
        }
        for category in ["kernel", "cpu_op"] {
            let mut pairs = all(category).map(time).zip(all(category).skip(1).map(time));
            assert!(pairs.all(|([ts, dur], [next, _])| ts + dur < next), "{category}");
        }
        let dispatch = all("kernel").find(|it| it["name"] == "ncclKernel_moe_dispatch").unwrap();
        let sizes: [u64; 2] =
            serde_json::from_str(dispatch["args"]["In split size"].as_str().unwrap()).unwrap();
        assert!(sizes[0] > sizes[1] && sizes[0] + sizes[1] == 400 * 1024, "{dispatch}");
        assert_eq!(all("kernel").next().unwrap()["name"], HOSTILE);
    }
}

#[test]
fn rpd_has_its_views_and_gives_the_same_top_operations() {
    let (directory, traces) = (tempfile::tempdir().unwrap(), traces());
    let path = directory.path().join("all.rpd");
    TraceFile::new(&path).unwrap().write(&traces).unwrap();
    let database = Connection::open(&path).unwrap();
    let count = |query: &str| database.query_row(query, [], |row| row.get::<_, i64>(0)).unwrap();
    assert_eq!(count("SELECT count(*) FROM op JOIN rocpd_api_ops ON op_id = op.id"), 128);
    assert_eq!(
        count("SELECT count(*) FROM api WHERE apiName = 'UserMarker' AND args = 'forward'"),
        16
    );
    assert_eq!(count("SELECT count(*) FROM busy WHERE Busy = 1"), 2);
    assert_eq!(count("SELECT CAST(round(sum(Percentage)) AS INTEGER) FROM top"), 100);

    let spans = traces.iter().flat_map(|it| &it.steps).flat_map(|it| &it.spans);
    let total_ns: u128 =
        spans.filter(|it| &*it.tag == HOSTILE).map(|it| it.duration().as_nanos()).sum();
    let top = "SELECT TotalCalls, TotalDuration_us FROM top WHERE Name = ?";
    let found = database.query_row(top, [HOSTILE], |row| <(i64, i64)>::try_from(row)).unwrap();
    assert_eq!(found, (32, total_ns as i64 / 1000));

    let [theirs, ours] = [report_of(&[path]), of_traces(&traces).report()].map(|it| json!(it));
    assert_eq!(theirs["slowest_rank"], 1);
    for (index, field) in (0..4).flat_map(|index| ["name", "calls"].map(|field| (index, field))) {
        assert_eq!(theirs["operations"][index][field], ours["operations"][index][field]);
    }
}

#[test]
fn a_hostile_tag_stays_text() {
    let report = of_traces(&traces()).report();
    let (html, text) = (report.html(), report.to_string());
    assert!(report.findings[0].message.contains("<script>"));
    assert!(html.contains("&quot;a&quot; &lt;/title&gt;&lt;script&gt;alert(&#39;é&#39;)"));
    assert!(!html.contains("<script") && !html.contains("\"a\"") && html.contains("&amp;amp;"));
    assert!(!text.contains('\x1b') && text.contains(r"--\n\u{1b}[2J"), "{text}");
    assert!(json!(report)["operations"].as_array().unwrap().iter().any(|it| it["name"] == HOSTILE));
}

#[test]
fn a_file_cut_anywhere_is_refused_as_truncated() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["a.json", "a.json.gz", "a.rpd"] {
        let path = directory.path().join(name);
        TraceFile::new(&path).unwrap().write(&traces()).unwrap();
        let whole = fs::read(&path).unwrap();
        for length in (17..whole.len() - 2).step_by(whole.len() / 23).chain([whole.len() - 2]) {
            fs::write(&path, &whole[..length]).unwrap();
            let error = Analysis::new()
                .add_file(&path)
                .expect_err(&format!("{name}, {length}"))
                .to_string();
            assert!(error.contains(name) && error.contains("truncated"), "{length}: {error}");
        }
    }
}

#[test]
fn a_file_saved_again_reads_the_same() {
    fn as_floats(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(as_floats),
            Value::Object(fields) => fields.values_mut().for_each(as_floats),
            Value::Number(number) => *value = json!(number.as_f64()),
            _ => {}
        }
    }
    let (file, trace) = (tempfile::NamedTempFile::new().unwrap(), traces().remove(1));
    let mut document = serde_json::from_slice(&trace.to_json()).unwrap();
    as_floats(&mut document);
    fs::write(&file, format!("\u{feff}{document:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(TraceFile::read(&file).unwrap(), [trace]);
}

#[test]
fn a_trace_that_a_tool_renumbered_is_of_that_rank_in_the_report_and_in_a_merge() {
    let (file, mut trace) = (tempfile::NamedTempFile::new().unwrap(), traces().remove(0));
    let mut document: Value = serde_json::from_slice(&trace.to_json()).unwrap();
    (document["distributedInfo"]["rank"], trace.rank) = (json!(1), 1);
    fs::write(&file, document.to_string()).unwrap();
    assert_eq!(report_of(&[&file]).slowest_rank, Some(1));
    assert_eq!(TraceFile::read(&file).unwrap(), [trace]);
}

#[test]
fn a_later_version_is_refused_as_such() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = String::from_utf8(traces()[0].to_json()).unwrap();
    let later = text.replace("\"moeity_trace_version\": 1", "\"moeity_trace_version\": 2");
    // The second is one that this version cannot even parse.
    for text in [later.clone(), later.replace("\"depth\":1", "\"depth\":[]")] {
        fs::write(&file, text).unwrap();
        for error in [TraceFile::read(&file).err(), Analysis::new().add_file(&file).err()] {
            assert!(error.unwrap().to_string().contains("is a trace of version 2"));
        }
    }
}

#[cfg(unix)]
#[test]
fn a_link_is_written_through() {
    let directory = tempfile::tempdir().unwrap();
    let [file, link] = ["file.json", "link.json"].map(|name| directory.path().join(name));
    fs::write(&file, "old").unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    TraceFile::new(&link).unwrap().write(&traces()).unwrap();
    assert!(link.is_symlink());
    assert_eq!(TraceFile::read(&file).unwrap().len(), 2);
}
