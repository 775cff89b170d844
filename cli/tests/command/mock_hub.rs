//! A hub and its CDN on two loopback ports, answering as huggingface.co does.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};

pub const ID: &str = "owner/model";
/// An earlier name of the model.
pub const OLD_ID: &str = "owner/renamed";

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Debug)]
pub struct Request {
    pub is_cdn: bool,
    pub is_get: bool,
    pub path: String,
    pub token: Option<String>,
    pub start: Option<usize>,
}

impl Request {
    fn file(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }
}

#[derive(Default)]

pub struct State {
    pub files: Files,
    pub commit: u32,
    /// Other revisions, as a URL spells them, each with its commit and its files.
    pub revisions: BTreeMap<String, (u32, Files)>,
    /// What comes before the path in the redirect of a renamed model.
    pub redirect_prefix: String,
    /// The status and the headers of the next answers, last first. `None` is the usual answer.
    pub refusals: Vec<Option<(u16, &'static str)>>,
    /// The files whose next downloads have one wrong bit, last first.
    pub corrupt: Vec<&'static str>,
    /// The token that the model needs.
    pub token: Option<&'static str>,
    /// Closes every connection without an answer.
    pub is_down: bool,
    pub ignores_ranges: bool,
    /// How many bytes each of the CDN's next answers sends before it breaks off, last first.
    pub cuts: Vec<usize>,
    /// Whether an answer that breaks off keeps its connection open.
    pub stalls: bool,
    pub requests: Vec<Request>,
    stalled: Vec<TcpStream>,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn serve(files: Files) -> Self {
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, cdn] =
            listeners.each_ref().map(|l| format!("http://{}", l.local_addr().unwrap()));
        for (listener, is_cdn) in listeners.into_iter().zip([false, true]) {
            let (state, cdn) = (state.clone(), cdn.clone());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    // A client may hang up at any point.
                    let _ = read_request(&stream, is_cdn)
                        .and_then(|request| state.lock().unwrap().answer(stream, request, &cdn));
                }
            });
        }
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The CDN's requests since the last call: each one's file, and where its range starts.
    pub fn downloads(&self) -> Vec<(String, Option<usize>)> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        requests.filter(|r| r.is_cdn).map(|r| (r.file().to_owned(), r.start)).collect()
    }
}

fn read_request(stream: &TcpStream, is_cdn: bool) -> io::Result<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = lines.first().and_then(|line| line.split(' ').nth(1));
    let after = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Ok(Request {
        is_cdn,
        path: path.ok_or(io::ErrorKind::UnexpectedEof)?.to_owned(),
        is_get: lines[0].starts_with("GET"),
        token: after("authorization: Bearer ").map(str::to_owned),
        start: after("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap()),
    })
}

impl State {
    fn answer(&mut self, mut stream: TcpStream, request: Request, cdn: &str) -> io::Result<()> {
        self.requests.push(request.clone());
        if self.is_down {
            return Ok(());
        }
        let (status, headers, mut body) = match self.refusals.pop().flatten() {
            Some((status, headers)) => (status, headers.to_owned(), vec![]),
            None => self.response(&request, cdn),
        };
        if request.is_get
            && status < 300
            && self.corrupt.pop_if(|it| *it == request.file()).is_some()
        {
            *body.last_mut().unwrap() ^= 1;
        }
        let length = format!("content-length: {}", body.len());
        write!(stream, "HTTP/1.1 {status} \r\n{headers}{length}\r\nconnection: close\r\n\r\n")?;
        if request.is_cdn
            && let Some(cut) = self.cuts.pop()
        {
            body.truncate(cut);
            if self.stalls {
                self.stalled.push(stream.try_clone()?);
            }
        }
        if request.is_get { stream.write_all(&body) } else { Ok(()) }
    }

    fn response(&self, request: &Request, cdn: &str) -> (u16, String, Vec<u8>) {
        let path = &request.path[1..];
        if request.is_cdn {
            let (revision, name) = path.split_once('/').unwrap();
            let file = &self.revision(revision).unwrap().1[name];
            return match request.start.filter(|_| !self.ignores_ranges) {
                Some(start) => (206, String::new(), file[start..].to_vec()),
                None => (200, String::new(), file.clone()),
            };
        }
        if let Some(rest) = path.strip_prefix(OLD_ID) {
            return (307, format!("location: {}/{ID}{rest}\r\n", self.redirect_prefix), vec![]);
        }
        let is_allowed = self.token.is_none() || request.token.as_deref() == self.token;
        let Some(rest) = path.strip_prefix(&format!("{ID}/resolve/")).filter(|_| is_allowed) else {
            return (401, String::new(), vec![]);
        };
        let (revision, name) = rest.split_once('/').unwrap();
        let Some((commit, files)) = self.revision(revision) else {
            return (404, "x-error-code: RevisionNotFound\r\n".to_owned(), vec![]);
        };
        let Some(file) = files.get(name) else { return (404, String::new(), vec![]) };
        let commit = format!("x-repo-commit: {commit:040x}\r\n");
        if name.ends_with(".json") {
            let blob = [format!("blob {}\0", file.len()).as_bytes(), file].concat();
            let etag = hex(digest(&SHA1, &blob).as_ref());
            return (200, format!("{commit}etag: \"{etag}\"\r\n"), file.clone());
        }
        let linked =
            format!("x-linked-etag: \"{}\"\r\nx-linked-size: {}\r\n", etag(file), file.len());
        (302, format!("{commit}{linked}location: {cdn}/{rest}\r\n"), b"Found".to_vec())
    }

    fn revision(&self, wanted: &str) -> Option<(u32, &Files)> {
        let others = self.revisions.iter().map(|(name, (commit, files))| (&**name, *commit, files));
        let mut all = others.chain([("main", self.commit, &self.files)]);
        let found =
            all.find(|(name, commit, _)| *name == wanted || format!("{commit:040x}") == wanted);
        found.map(|(_, commit, files)| (commit, files))
    }
}

/// Of a large file.
pub fn etag(file: &[u8]) -> String {
    hex(digest(&SHA256, file).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
