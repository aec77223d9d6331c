//! A mock hub on the loopback interface, and clients of it.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::hub::environment::Environment;
use crate::hub::{Hub, Repository};

pub const FIRST: &str = "1111111111111111111111111111111111111111";
pub const SECOND: &str = "2222222222222222222222222222222222222222";

pub struct Request {
    pub is_get: bool,
    pub path: String,
    /// From the `Range` header.
    pub first_byte: Option<usize>,
}

#[derive(Clone)]
pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// The connection closes after so many bytes of the body.
    sent_bytes: usize,
}

pub fn status(status: u16) -> Reply {
    Reply { status, headers: String::new(), body: Vec::new(), sent_bytes: usize::MAX }
}

pub fn found(commit: &str, etag: &str, body: impl Into<Vec<u8>>) -> Reply {
    status(200).header("x-repo-commit", commit).header("etag", &format!("\"{etag}\"")).body(body)
}

pub fn absent(commit: &str) -> Reply {
    status(404).header("x-error-code", "EntryNotFound").header("x-repo-commit", commit)
}

impl Reply {
    pub fn header(self, name: &str, value: &str) -> Reply {
        Reply { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Reply {
        Reply { body: body.into(), ..self }
    }

    pub fn cut_after(self, sent_bytes: usize) -> Reply {
        Reply { sent_bytes, ..self }
    }

    pub fn ranged(self, request: &Request) -> Reply {
        let Some(first) = request.first_byte else { return self };
        let range = format!("bytes {first}-{}/{}", self.body.len() - 1, self.body.len());
        Reply { status: 206, body: self.body[first..].to_vec(), ..self }.header("content-range", &range)
    }
}

pub struct Server {
    pub url: String,
    /// Each request's method and path, then its range and its token if it had them.
    log: Arc<Mutex<Vec<String>>>,
}

pub fn serve(mut reply_to: impl FnMut(&Request) -> Reply + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
    let log = server.log.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { continue };
            let after = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
            let range = after("range: bytes=");
            let entry = [Some(method), Some(path), range, after("authorization: Bearer ")];
            log.lock().unwrap().push(entry.into_iter().flatten().collect::<Vec<_>>().join(" "));

            let first_byte = range.map(|range| range.trim_end_matches('-').parse().unwrap());
            let request = Request { is_get: method == "GET", path: path.to_owned(), first_byte };
            let Reply { status, headers, mut body, sent_bytes } = reply_to(&request);
            let length = body.len();
            body.truncate(if request.is_get { sent_bytes } else { 0 });
            let head = format!(
                "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
            );
            let _ = stream.write_all(&[head.into_bytes(), body].concat());
        }
    });
    server
}

thread_local! {
    static WAITS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

/// The seconds of each wait that this thread's clients have skipped since the last call.
pub fn waits() -> Vec<u64> {
    WAITS.take()
}

impl Server {
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    pub fn client(&self, home: &Home, variables: &[(&str, &str)]) -> crate::Result<Hub> {
        let endpoint = [("HF_ENDPOINT", &*self.url)];
        let variable =
            |name: &str| Some(variables.iter().chain(&endpoint).find(|pair| pair.0 == name)?.1.into());
        let user_home = Some(home.0.path().to_owned());
        let mut hub = Environment { variable: &variable, user_home, proxy: None }.hub()?;
        if let Some(remote) = &mut hub.remote {
            remote.sleep = |wait| WAITS.with_borrow_mut(|waits| waits.push(wait.as_secs()));
        }
        Ok(hub)
    }

    /// The repository `o/r`.
    pub fn open(&self, home: &Home, variables: &[(&str, &str)]) -> Repository {
        Repository::on(self.client(home, variables).unwrap(), "o/r").unwrap()
    }
}

/// A user's home folder.
pub struct Home(pub TempDir);

impl Home {
    pub fn new() -> Home {
        Home(TempDir::new().unwrap())
    }

    /// A path in the default cache's folder for `o/r`.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.0.path().join(".cache/huggingface/hub/models--o--r").join(path)
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.cached(path)).unwrap()
    }

    pub fn write(&self, path: &str, text: &str) {
        std::fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        std::fs::write(self.cached(path), text).unwrap();
    }

    pub fn blobs(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.cached("blobs")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}
