//! A hub and its CDN on two loopback ports, answering as huggingface.co does.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

pub const ID: &str = "owner/model";
/// An earlier name of the model.
pub const OLD_ID: &str = "owner/renamed";

#[derive(Clone, Debug)]
pub struct Request {
    pub is_cdn: bool,
    pub is_get: bool,
    pub path: String,
    pub token: Option<String>,
    pub start: Option<usize>,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub commit: u32,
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
    pub fn serve(files: BTreeMap<String, Vec<u8>>) -> Self {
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
        requests.filter(|r| r.is_cdn).map(|r| (r.path[1..].to_owned(), r.start)).collect()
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
        let (status, headers, mut body) = self.response(&request, cdn);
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
            return match request.start.filter(|_| !self.ignores_ranges) {
                Some(start) => (206, String::new(), self.files[path][start..].to_vec()),
                None => (200, String::new(), self.files[path].clone()),
            };
        }
        if let Some(rest) = path.strip_prefix(OLD_ID) {
            return (307, format!("location: /{ID}{rest}\r\n"), vec![]);
        }
        let is_allowed = self.token.is_none() || request.token.as_deref() == self.token;
        let Some(name) = path.strip_prefix(&format!("{ID}/resolve/main/")).filter(|_| is_allowed)
        else {
            return (401, String::new(), vec![]);
        };
        let Some(file) = self.files.get(name) else { return (404, String::new(), vec![]) };
        let mut hasher = DefaultHasher::new();
        file.hash(&mut hasher);
        let etag = format!("etag: \"{:x}\"\r\n", hasher.finish());
        let commit = format!("x-repo-commit: {:040x}\r\n", self.commit);
        if name.ends_with(".json") {
            return (200, commit + &etag, file.clone());
        }
        let linked = format!("x-linked-{etag}x-linked-size: {}\r\n", file.len());
        (302, format!("{commit}{linked}location: {cdn}/{name}\r\n"), b"Found".to_vec())
    }
}
