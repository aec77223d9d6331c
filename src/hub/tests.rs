//! Downloads from mock hubs on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use super::*;

const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";

/// A status, headers, and a body.
type Answer = (u16, String, Vec<u8>);

struct Server {
    url: String,
    /// Each request's method and path, then `+token` if it had one.
    log: Arc<Mutex<Vec<String>>>,
}

fn serve(answer: impl Fn(&str) -> Answer + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
    let log = server.log.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let [method, path, _] = request[0].split(' ').collect::<Vec<_>>()[..] else { continue };
            let has_token = request.iter().any(|line| line.ends_with(": Bearer secret"));
            log.lock().unwrap().push(format!("{method} {path}{}", if has_token { " +token" } else { "" }));
            let (status, mut headers, body) = answer(path);
            if !headers.contains("content-length") {
                headers += &format!("content-length: {}\r\n", body.len());
            }
            let _ = write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
            let _ = stream.write_all(if method == "GET" { &body } else { &[] });
        }
    });
    server
}

impl Server {
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    fn client(&self, home: &TempDir, variables: &[(&str, &str)]) -> Hub {
        let defaults = [("HF_ENDPOINT", &*self.url), ("HF_HOME", home.path().to_str().unwrap())];
        let find = |name: &str| Some(variables.iter().chain(&defaults).find(|pair| pair.0 == name)?.1.into());
        Hub::configured(find, None).unwrap()
    }
}

fn found(commit: &str, etag: &str, body: impl Into<Vec<u8>>) -> Answer {
    (200, format!("x-repo-commit: {commit}\r\netag: \"{etag}\"\r\n"), body.into())
}

fn status(code: u16) -> Answer {
    (code, String::new(), Vec::new())
}

fn read(hub: &Hub, repo: &str, file: &str) -> Result<Option<String>> {
    Ok(hub.fetch(&File::new(repo, file)?)?.map(|found| std::fs::read_to_string(found.path).unwrap()))
}

#[test]
fn a_file_is_downloaded_once_into_the_standard_layout() {
    let (home, server) = (TempDir::new().unwrap(), serve(|_| found(FIRST, "e1", "text")));
    let hub = server.client(&home, &[]);
    for _ in 0..2 {
        assert_eq!(read(&hub, "o/r", "in/a b").unwrap().unwrap(), "text");
    }
    let head = "HEAD /o/r/resolve/main/in/a%20b";
    assert_eq!(server.requests(), [head, &format!("GET /o/r/resolve/{FIRST}/in/a%20b"), head]);
    let stored =
        |path: &str| std::fs::read_to_string(home.path().join("hub/models--o--r").join(path)).unwrap();
    assert_eq!([stored("refs/main"), stored(&format!("snapshots/{FIRST}/in/a b"))], [FIRST, "text"]);
    #[cfg(unix)]
    assert_eq!(stored("blobs/e1"), "text");

    assert_eq!(read(&hub, &format!("o/r@{FIRST}"), "in/a b").unwrap().unwrap(), "text");
    assert!(server.requests().is_empty(), "a commit never changes");
    let moved = serve(|_| found(SECOND, "e2", "newer"));
    assert_eq!(read(&moved.client(&home, &[]), "o/r", "in/a b").unwrap().unwrap(), "newer");
    assert_eq!(stored("refs/main"), SECOND);
}

#[test]
fn without_the_hub_the_cache_answers() {
    let (home, cache) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let cache = ("HF_HUB_CACHE", cache.path().to_str().unwrap());
    let server = serve(|path| if path.ends_with("/a") { found(FIRST, "e1", "text") } else { status(404) });
    let (online, offline) = (server.client(&home, &[cache]), [cache, ("HF_HUB_OFFLINE", "1")]);
    let (offline, down) = (server.client(&home, &offline), serve(|_| status(503)).client(&home, &[cache]));
    for hub in [&online, &offline, &down] {
        assert_eq!(read(hub, "o/r", "a").unwrap().unwrap(), "text");
        assert_eq!(read(hub, "o/r", "absent").unwrap(), None);
    }
    assert!(read(&offline, "o/r", "b").unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    assert!(read(&down, "o/r", "b").unwrap_err().to_string().contains("503"));
    assert_eq!(server.requests().len(), 3);
    assert!(!home.path().join("hub").exists());
}

#[test]
fn the_token_does_not_follow_a_redirect() {
    let (home, store) = (TempDir::new().unwrap(), serve(|_| (200, String::new(), b"large".into())));
    let link = format!("location: {}/blob\r\nx-linked-etag: \"e1\"\r\nx-linked-size: 5\r\n", store.url);
    let server = serve(move |path| match path.strip_prefix("/o/old") {
        Some(rest) => (307, format!("location: /o/new{rest}\r\n"), Vec::new()),
        None => (302, format!("x-repo-commit: {FIRST}\r\n{link}"), Vec::new()),
    });
    assert_eq!(
        read(&server.client(&home, &[("HF_TOKEN", "secret")]), "o/old", "a").unwrap().unwrap(),
        "large"
    );
    assert_eq!(server.requests().iter().filter(|request| request.ends_with("+token")).count(), 4);
    assert_eq!(store.requests(), ["GET /blob"]);
}

#[test]
fn a_failure_names_its_cause_and_caches_nothing() {
    let short = (200, found(FIRST, "e1", "").1 + "content-length: 9\r\n", b"half".into());
    for (answer, cause) in [
        (status(401), "needs HF_TOKEN"),
        ((404, "x-error-code: RevisionNotFound\r\n".into(), Vec::new()), "check the repository"),
        (status(200), "does not answer as a hub"),
        (found(FIRST, "../e1", "text"), "does not answer as a hub"),
        ((302, "location: /again\r\n".into(), Vec::new()), "lead nowhere"),
        (short, "broke off"),
    ] {
        let (home, server) = (TempDir::new().unwrap(), serve(move |_| answer.clone()));
        let error = read(&server.client(&home, &[]), "o/r", "a").unwrap_err().to_string();
        assert!(error.contains("`a` of `o/r`") && error.contains(cause), "{error}");
        let blobs = std::fs::read_dir(home.path().join("hub/models--o--r/blobs"));
        assert_eq!(blobs.map_or(0, Iterator::count), 0);
    }
    for (repo, file) in [("o/r", "../a"), ("o/r", "/a"), ("o/..", "a"), ("o/r/s", "a"), ("o/r@..", "a")] {
        assert!(File::new(repo, file).is_err(), "{repo} {file}");
    }
}

#[test]
fn a_model_comes_with_its_external_data() {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let location = field(13, &[field(1, b"location"), field(2, b"w.bin")].concat());
    // An f32[1] named `w`, stored externally, is the graph's output.
    let weight = [&[0x08, 1, 0x10, 1, 0x70, 1][..], &field(8, b"w"), &location].concat();
    let graph = [field(5, &weight), field(12, &field(1, b"w"))].concat();
    let onnx = [&[0x08, 8][..], &field(7, &graph), &field(8, &[0x10, 17])].concat();
    let server = serve(move |path| match path.split_once("/onnx/") {
        Some((_, "m.onnx")) => found(FIRST, "e1", onnx.clone()),
        Some((_, "w.bin")) => found(FIRST, "e2", 2.5f32.to_le_bytes()),
        _ => status(404),
    });
    let home = TempDir::new().unwrap();
    let hub = server.client(&home, &[]);
    let model = crate::Model::open(hub.model("o/r/onnx/m.onnx").unwrap()).unwrap();
    let outputs = crate::compile(model, &crate::Options::new()).unwrap().run(&[]).unwrap();
    assert_eq!(outputs["w"].as_slice::<f32>().unwrap(), [2.5]);
    assert!(hub.model("o/r/m.onnx").unwrap_err().to_string().contains("`o/r` has no file `m.onnx`"));
    assert!(hub.model("o/r").unwrap_err().to_string().contains("hf:OWNER/REPO/FILE"));
}
