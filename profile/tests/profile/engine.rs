//! Invented traces in the form that PyTorch's profiler gives an engine's.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::files::report_of;

/// One rank's events.
#[derive(Clone, Default)]
pub struct Events(pub Vec<Value>);

impl Events {
    pub fn host(&mut self, category: &str, name: &str, [ts, dur]: [f64; 2]) -> &mut Value {
        self.0.push(
            json!({"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 9, "ts": ts, "dur": dur}),
        );
        self.0.last_mut().unwrap()
    }

    /// A kernel that was launched at `launch`.
    pub fn kernel(&mut self, name: &str, launch: f64, time: [f64; 2]) -> &mut Value {
        let args = json!({"correlation": self.0.len()});
        self.host("cuda_runtime", "cudaLaunchKernel", [launch, 0.5])["args"] = args.clone();
        let kernel = self.host("kernel", name, time);
        (kernel["pid"], kernel["tid"], kernel["args"]) = (json!(0), json!(7), args);
        kernel
    }

    /// A step whose kernels run one after another, once its annotation on the host has ended.
    pub fn step(&mut self, annotation: &str, start: f64, kernels: &[(&str, f64)]) {
        self.host("user_annotation", annotation, [start, 10.0]);
        let mut time = start + 20.0;
        for &(name, us) in kernels {
            self.kernel(name, start + 1.0, [time, us]);
            time += us;
        }
    }

    pub fn save(&self, directory: &TempDir, name: &str, rank: usize) -> PathBuf {
        let trace = json!({"distributedInfo": {"rank": rank}, "traceEvents": self.0});
        fs::write(directory.path().join(name), trace.to_string()).unwrap();
        directory.path().join(name)
    }

    pub fn report(&self) -> Value {
        report_of_ranks(std::slice::from_ref(self))
    }
}

pub fn save_ranks(directory: &TempDir, ranks: &[Events]) -> Vec<PathBuf> {
    let save = |(rank, events): (usize, &Events)| events.save(directory, &format!("{rank}"), rank);
    ranks.iter().enumerate().map(save).collect()
}

pub fn report_of_ranks(ranks: &[Events]) -> Value {
    json!(report_of(&save_ranks(&tempfile::tempdir().unwrap(), ranks)))
}

/// The parts of a breakdown or a phase that have any time, as `experts 5, rest 1`.
pub fn parts(division: &Value) -> String {
    let busy = division["parts"].as_array().unwrap().iter().filter(|it| it["us"] != 0.0);
    let part =
        |it: &Value| format!("{} {}", it["part"].as_str().unwrap(), it["us"].as_f64().unwrap());
    Vec::from_iter(busy.map(part)).join(", ")
}

/// Each rank's number and own time.
pub fn own_times(report: &Value) -> Vec<(u64, f64)> {
    let rank = |it: &Value| (it["rank"].as_u64().unwrap(), it["own_us"].as_f64().unwrap());
    report["ranks"].as_array().unwrap().iter().map(rank).collect()
}
