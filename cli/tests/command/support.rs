//! Runs the command in a directory of its own.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use moeity_formats::{OutputFile, Tensor, TensorFile};
use serde_json::Value;
use tempfile::TempDir;

/// The backends that every machine has.
pub const BACKENDS: [&str; 4] = ["reference", "cpu", "sim32", "sim64"];

pub type Tensors = BTreeMap<String, Tensor>;

pub fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(path)
}

pub fn read(path: impl AsRef<Path>) -> Tensors {
    parse(fs::read(path).unwrap())
}

fn parse(bytes: Vec<u8>) -> Tensors {
    let file = TensorFile::from_bytes("tensors", bytes).unwrap();
    file.names().into_iter().map(|name| (name.clone(), file.tensor(&name).unwrap())).collect()
}

pub fn write(path: impl AsRef<Path>, tensors: &Tensors) {
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    OutputFile::new(path).unwrap().write_tensors(&tensors).unwrap();
}

pub fn with(tensors: &Tensors, name: &str, tensor: Tensor) -> Tensors {
    let mut tensors = tensors.clone();
    tensors.insert(name.to_owned(), tensor);
    tensors
}

pub fn without(tensors: &Tensors, name: &str) -> Tensors {
    let mut tensors = tensors.clone();
    tensors.remove(name).unwrap();
    tensors
}

pub fn zeros(shape: &[usize]) -> Tensor {
    Tensor::new(vec![0_f32; shape.iter().product()], shape)
}

/// Each token's weights by id, since close scores may come in either order.
pub fn routes(tensors: &Tensors) -> Vec<BTreeMap<i64, f32>> {
    let (ids, weights) = (tensors["ids"].integers().unwrap(), tensors["weights"].floats().unwrap());
    let slots: Vec<_> = ids.into_iter().zip(weights).collect();
    slots.chunks(tensors["ids"].cols()).map(|row| row.iter().copied().collect()).collect()
}

pub fn assert_same_routes(ours: &Tensors, theirs: &Tensors, tolerance: f32, case: &str) {
    assert_eq!(ours["ids"].shape(), theirs["ids"].shape(), "{case}");
    for (token, (ours, theirs)) in routes(ours).iter().zip(routes(theirs)).enumerate() {
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * b.abs() + 1e-7;
        assert!(
            ours.keys().eq(theirs.keys()) && ours.values().zip(theirs.values()).all(is_close),
            "{case}, token {token}: {ours:?}, expected {theirs:?}"
        );
    }
}

/// A working directory, in which the output file is `out/result`.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("out")).unwrap();
        Self(directory)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// `moeity` with `words`, away from the user's hub settings and the network.
    pub fn moeity(&self, words: &str) -> Call {
        let mut command = Command::new(env!("CARGO_BIN_EXE_moeity"));
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if ["HF_", "HUGGING", "TRANSFORMERS_"].iter().any(|it| upper.starts_with(it))
                || upper.ends_with("_PROXY")
            {
                command.env_remove(name);
            }
        }
        command.env("HF_HOME", self.path("hf")).env("HF_HUB_OFFLINE", "1").current_dir(&self.0);
        Call { command, result: self.path("out/result") }.words(words)
    }
}

pub struct Call {
    pub command: Command,
    result: PathBuf,
}

impl Call {
    pub fn words(mut self, words: &str) -> Self {
        self.command.args(words.split_whitespace());
        self
    }

    pub fn flag(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg(name).arg(value);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Uses the user's own hub settings and cache.
    pub fn online(mut self) -> Self {
        self.command.env_remove("HF_HOME").env_remove("HF_HUB_OFFLINE").envs(std::env::vars_os());
        self
    }

    fn finish(&mut self, status: i32) -> (String, String) {
        let _ = fs::remove_file(&self.result);
        let Output { status: found, stdout, stderr } = self.command.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(found.code(), Some(status), "{:?}\n{stdout}{stderr}", self.command);
        (stdout, stderr)
    }

    #[track_caller]
    pub fn succeeds(mut self) -> Success {
        let (stdout, stderr) = self.finish(0);
        Success { stdout, stderr, bytes: fs::read(&self.result).unwrap_or_default() }
    }

    /// Checks that the error has all of `causes` and that nothing was written, and returns it.
    #[track_caller]
    pub fn fails(mut self, status: i32, causes: &[&str]) -> String {
        let (stdout, stderr) = self.finish(status);
        assert!(causes.iter().all(|cause| stderr.contains(cause)), "{causes:?} not in: {stderr}");
        assert_eq!(stdout, "");
        assert_eq!(fs::read_dir(self.result.parent().unwrap()).unwrap().count(), 0, "{stderr}");
        stderr
    }
}

pub struct Success {
    pub stdout: String,
    pub stderr: String,
    /// The output file.
    pub bytes: Vec<u8>,
}

impl Success {
    /// How many kernels the driver double ran, all of which must have been PTX.
    pub fn kernels_run_as_ptx(&self) -> &str {
        let census = self.stderr.lines().find_map(|line| line.strip_prefix("driver double: "));
        let (kernels, rest) = census.and_then(|it| it.split_once(' ')).expect("the double ran");
        assert_eq!(rest, format!("kernels run, 0 misuses, 0 objects leaked; {kernels} as PTX"));
        kernels
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    pub fn tensors(&self) -> Tensors {
        parse(self.bytes.clone())
    }
}
