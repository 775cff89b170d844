//! `--model` as a hub id.

use std::collections::BTreeMap;
use std::fs;
use std::thread;

use serde_json::json;

use crate::mock_hub::{Hub, ID, OLD_ID, etag};
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
const FOLDER: &str = "hf/hub/models--owner--model";

struct Fixture {
    hub: Hub,
    sandbox: Sandbox,
    /// The output of the same checkpoint as a directory.
    expected: Vec<u8>,
}

fn files(model: &str) -> BTreeMap<String, Vec<u8>> {
    let file = |name| fs::read(data(&format!("checkpoints/{model}/{name}"))).unwrap();
    ["config.json", WEIGHTS].map(|name| (name.to_owned(), file(name))).into()
}

fn run(sandbox: &Sandbox) -> Call {
    let call = sandbox.moeity("run --backend reference --layer 1 --output out/result");
    call.flag("--input", data("checkpoints/mixtral/case.safetensors"))
}

fn local_output(model: &str) -> Vec<u8> {
    run(&Sandbox::new()).flag("--model", data(&format!("checkpoints/{model}"))).succeeds().bytes
}

impl Fixture {
    fn new() -> Self {
        let hub = Hub::serve(files("mixtral"));
        Self { hub, sandbox: Sandbox::new(), expected: local_output("mixtral") }
    }

    fn run(&self, id: &str) -> Call {
        let call = run(&self.sandbox).flag("--model", id);
        call.env("HF_ENDPOINT", &self.hub.url).env("HF_HUB_OFFLINE", "0")
    }

    /// Returns standard error.
    #[track_caller]
    fn succeeds(&self, call: Call) -> String {
        let done = call.succeeds();
        assert!(done.bytes == self.expected);
        done.stderr
    }

    /// Where each download since the last call started.
    fn starts(&self) -> Vec<Option<usize>> {
        self.hub.downloads().into_iter().map(|(_, start)| start).collect()
    }
}

#[test]
fn a_model_downloads_once_into_the_usual_cache_and_then_needs_no_hub() {
    let it = Fixture::new();
    assert!(it.succeeds(it.run(ID)).contains("downloading model.safetensors"));
    assert_eq!(it.starts(), [None]);
    let root = it.sandbox.path(FOLDER);
    let commit = fs::read_to_string(root.join("refs/main")).unwrap();
    let stored = root.join("snapshots").join(commit).join(WEIGHTS);
    assert!(fs::read(&stored).unwrap() == files("mixtral")[WEIGHTS]);
    #[cfg(unix)]
    assert!(fs::read_link(stored).unwrap().starts_with("../../blobs"));

    assert_eq!(it.succeeds(it.run(&format!("hf://{ID}"))), "");
    assert_eq!(it.starts(), []);
    it.succeeds(it.run(ID).env("HF_HUB_OFFLINE", "1"));
    assert!(it.hub.state().requests.is_empty());
    it.hub.state().is_down = true;
    it.succeeds(it.run(ID));
}

#[test]
fn the_cache_and_the_progress_follow_the_hubs_settings() {
    let it = Fixture::new();
    let call = it.run(ID).env("HF_HUB_CACHE", it.sandbox.path("elsewhere"));
    assert_eq!(it.succeeds(call.env("HF_HUB_DISABLE_PROGRESS_BARS", "true")), "");
    assert!(it.sandbox.path("elsewhere/models--owner--model/refs/main").exists());
    assert!(!it.sandbox.path("hf").exists());
}

#[test]
fn only_the_shards_of_the_layer_download() {
    let (it, mut index) = (Fixture::new(), json!({}));
    let tensors = read(data("checkpoints/mixtral/model.safetensors"));
    for (file, holds_layer) in [("one.safetensors", true), ("rest.safetensors", false)] {
        let mut shard = tensors.clone();
        shard.retain(|name, _| name.contains("layers.1.") == holds_layer);
        shard.keys().for_each(|name| index["weight_map"][name] = file.into());
        write(it.sandbox.path(file), &shard);
        it.hub.state().files.insert(file.to_owned(), fs::read(it.sandbox.path(file)).unwrap());
    }
    it.hub.state().files.remove(WEIGHTS);
    it.hub.state().files.insert(format!("{WEIGHTS}.index.json"), index.to_string().into());
    it.succeeds(it.run(ID));
    assert_eq!(it.hub.downloads(), [("one.safetensors".to_owned(), None)]);
}

#[test]
fn what_the_config_shows_to_be_wrong_is_refused_before_the_weights_download() {
    let it = Fixture::new();
    it.hub.state().files = files("deepseek_v3");
    let online = |call: Call| call.env("HF_ENDPOINT", &it.hub.url).env("HF_HUB_OFFLINE", "0");
    write(it.sandbox.path("good"), &[("hidden".to_owned(), zeros(&[1, 64]))].into());
    write(it.sandbox.path("bad"), &[("hidden".to_owned(), zeros(&[1, 65]))].into());
    for (flags, cause) in [
        ("--layer 0 --input good --output out/result", "is dense"),
        ("--layer 2 --input good --output out/result", "has no layer 2"),
        ("--layer 1 --input bad --output out/result", "expected [any, 64]"),
        ("--layer 1 --input good --output absent/result", "its directory does not exist"),
    ] {
        online(it.sandbox.moeity(&format!("run --model {ID} {flags}"))).fails(2, &[cause]);
    }
    assert_eq!(it.starts(), []);
}

#[test]
fn a_download_that_breaks_off_or_stalls_resumes() {
    for (stalls, ignores_ranges) in [(false, false), (true, false), (false, true)] {
        let it = Fixture::new();
        it.hub.state().cuts = vec![1000];
        it.hub.state().stalls = stalls;
        it.hub.state().ignores_ranges = ignores_ranges;
        it.succeeds(it.run(ID).env("HF_HUB_DOWNLOAD_TIMEOUT", if stalls { "2" } else { "60" }));
        assert_eq!(it.starts(), [None, Some(1000)]);
    }
}

#[test]
fn a_download_that_keeps_failing_is_an_error_and_the_next_run_resumes_it() {
    let it = Fixture::new();
    it.hub.state().cuts = vec![0, 0, 1000];
    it.run(ID).fails(1, &["cannot download model.safetensors"]);
    assert_eq!(it.starts(), [None, Some(1000), Some(1000)]);
    it.run(ID).env("HF_HUB_OFFLINE", "1").fails(2, &["the cache has no weights"]);
    it.succeeds(it.run(ID));
    assert_eq!(it.starts(), [Some(1000)]);
}

#[test]
fn the_token_goes_to_the_hub_and_never_to_its_cdn() {
    let it = Fixture::new();
    it.hub.state().token = Some("made-up");
    it.run(ID).fails(2, &["has no such model", "HF_TOKEN"]);
    assert!(!it.run(ID).env("HF_TOKEN", "mistaken").fails(2, &["401"]).contains("mistaken"));
    it.hub.downloads();
    fs::create_dir_all(it.sandbox.path("hf")).unwrap();
    fs::write(it.sandbox.path("hf/token"), "made-up\r\n").unwrap();
    it.succeeds(it.run(OLD_ID));
    let requests = it.hub.state().requests.clone();
    assert!(requests.iter().any(|request| request.is_cdn));
    assert!(requests.iter().all(|request| request.token.is_some() != request.is_cdn));
}

#[test]
fn a_new_commit_replaces_the_cached_one_and_shares_what_is_unchanged() {
    let it = Fixture::new();
    it.succeeds(it.run(ID));
    it.hub.state().commit = 1;
    it.succeeds(it.run(ID));
    assert_eq!(it.starts(), [None]);
    it.hub.state().commit = 2;
    it.hub.state().files = files("olmoe");
    assert!(it.run(ID).succeeds().bytes == local_output("olmoe"));
}

#[test]
fn commands_that_start_together_download_once() {
    let it = Fixture::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let sandbox = Sandbox::new();
                let call = run(&sandbox).flag("--model", ID).env("HF_HOME", it.sandbox.path("hf"));
                it.succeeds(call.env("HF_ENDPOINT", &it.hub.url).env("HF_HUB_OFFLINE", "0"));
            });
        }
    });
    assert_eq!(it.starts(), [None]);
}

#[test]
fn a_model_that_cannot_be_had_is_refused_with_the_reason() {
    let it = Fixture::new();
    it.run("owner/absent").fails(2, &["owner/absent: no such directory", "has no such model"]);
    it.run(ID).env("HF_HUB_OFFLINE", "1").fails(2, &["HF_HUB_OFFLINE is set"]);
    it.hub.state().is_down = true;
    it.run(ID).fails(1, &["cannot ask", &it.hub.url]);
    it.hub.state().is_down = false;
    it.hub.state().files.remove(WEIGHTS);
    it.run(ID).fails(2, &["has no weights in safetensors form"]);

    it.hub.downloads();
    for path in ["out/absent", "./owner/model", "absent", "a/b/c"] {
        it.run(path).fails(2, &["no such directory"]);
    }
    assert!(it.hub.state().requests.is_empty());
}

#[test]
fn content_with_another_hash_is_fetched_again_and_never_kept() {
    for file in [WEIGHTS, "config.json"] {
        let it = Fixture::new();
        it.hub.state().corrupt = vec![file; 3];
        it.run(ID).fails(1, &[file, "does not have the hash"]);
        let blobs = fs::read_dir(it.sandbox.path(FOLDER).join("blobs")).unwrap();
        assert_eq!(blobs.count(), usize::from(file == WEIGHTS));
        it.succeeds(it.run(ID));
        assert!(it.hub.state().corrupt.is_empty());
    }
}

#[test]
fn another_writers_unfinished_file_is_neither_trusted_nor_written_to() {
    let (it, weights) = (Fixture::new(), &files("mixtral")[WEIGHTS]);
    let blob = format!("{FOLDER}/blobs/{}", etag(weights));
    it.sandbox.put(&format!("{blob}.incomplete"), [7; 1000]);
    fs::hard_link(it.sandbox.path(&format!("{blob}.incomplete")), it.sandbox.path("theirs"))
        .unwrap();
    // As where there are no locks.
    it.sandbox.put("hf/hub/.locks", "");
    it.succeeds(it.run(ID));
    assert_eq!(it.starts(), [Some(1000), None]);
    assert!(it.sandbox.get(&blob) == *weights && it.sandbox.get("theirs") == [7; 1000]);
    assert_eq!(fs::read_dir(it.sandbox.path(FOLDER).join("blobs")).unwrap().count(), 2);
}

#[test]
fn a_busy_hub_is_asked_again_when_it_says() {
    let it = Fixture::new();
    let (at_once, reset) = ("retry-after: 0\r\n", "ratelimit: \"resolvers\";r=0;t=0\r\n");
    it.hub.state().refusals = vec![Some((429, at_once)); 7];
    it.run(ID).fails(1, &["429"]);
    assert_eq!(it.hub.state().refusals.len(), 1);
    // Each request is refused once.
    let refusals = [(429, ""), (503, at_once), (429, reset), (408, at_once)];
    it.hub.state().refusals = refusals.iter().rev().flat_map(|&it| [None, Some(it)]).collect();
    let log = it.succeeds(it.run(ID));
    assert_eq!(
        [log.matches("waiting 1s").count(), log.matches("waiting 0").count()],
        [1, 3],
        "{log}"
    );
    // What is cached does not wait.
    it.hub.state().refusals = vec![Some((429, ""))];
    assert_eq!(it.succeeds(it.run(ID)), "");
}

#[test]
fn a_redirect_within_the_hub_is_followed_however_it_is_spelt() {
    for scheme in ["http:", ""] {
        let it = Fixture::new();
        it.hub.state().redirect_prefix = it.hub.url.replace("http:", scheme);
        it.hub.state().token = Some("made-up");
        it.succeeds(it.run(OLD_ID).env("HUGGING_FACE_HUB_TOKEN", "made-up"));
    }
}

#[test]
fn the_offline_setting_of_transformers_counts_unless_the_hubs_is_set() {
    let it = Fixture::new();
    let call = || it.run(ID).env("TRANSFORMERS_OFFLINE", "1");
    call().env("HF_HUB_OFFLINE", "").fails(2, &["TRANSFORMERS_OFFLINE is set"]);
    assert!(it.hub.state().requests.is_empty());
    it.succeeds(call());
}

#[test]
fn a_revision_is_a_branch_a_tag_or_a_commit() {
    let (it, other, commit) = (Fixture::new(), local_output("olmoe"), format!("{:040x}", 5));
    it.hub.state().revisions.insert("refs%2Fpr%2F1".to_owned(), (5, files("olmoe")));
    assert!(it.run(ID).words("--revision refs/pr/1").succeeds().bytes == other);
    assert_eq!(it.sandbox.get(&format!("{FOLDER}/refs/refs/pr/1")), commit.as_bytes());
    it.succeeds(it.run(ID));
    it.hub.downloads();
    let offline = it.run(&format!("hf://{ID}@refs%2Fpr%2F1")).env("HF_HUB_OFFLINE", "1");
    assert!(offline.succeeds().bytes == other);
    assert!(it.run(&format!("{ID}@{commit}")).succeeds().bytes == other);
    assert!(it.hub.state().requests.is_empty());

    it.hub.state().revisions.clear();
    it.run(ID).words("--revision refs/pr/1").fails(2, &["has no revision refs/pr/1"]);
    it.run("out").words("--revision v2").fails(2, &["needs a hub id"]);
}

#[test]
fn nothing_is_written_into_the_cache() {
    let it = Fixture::new();
    it.succeeds(it.run(ID));
    let snapshot = format!("{FOLDER}/snapshots/{:040x}", 0);
    let blob = format!("{FOLDER}/blobs/{}", etag(&files("mixtral")[WEIGHTS]));
    fs::hard_link(it.sandbox.path(&blob), it.sandbox.path("hard")).unwrap();
    it.run(ID).words("--record hard").fails(2, &["both read and written"]);
    for path in [format!("{snapshot}/{WEIGHTS}"), blob, format!("{FOLDER}/refs/main")] {
        it.sandbox.moeity("run --output").words(&path).fails(2, &["Hugging Face cache"]);
    }
    it.succeeds(it.run(ID));
}
