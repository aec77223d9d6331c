//! Downloads from mock hubs on the loopback interface.

mod absence;
mod mock;
mod settings;
mod transfers;

use super::Repository;
use crate::Result;
use mock::{FIRST, Home, SECOND, absent, found, serve, status};

fn read(repository: &mut Repository, file: &str) -> Result<Option<String>> {
    Ok(repository.download(file)?.map(|path| std::fs::read_to_string(path).unwrap()))
}

#[track_caller]
fn text(repository: &mut Repository, file: &str) -> String {
    read(repository, file).unwrap().unwrap()
}

#[test]
fn a_file_is_downloaded_once_into_the_standard_layout() {
    let home = Home::new();
    let server = serve(|_| found(FIRST, "e1", "text"));
    for _ in 0..2 {
        assert_eq!(text(&mut server.open(&home, &[]), "in/a b"), "text");
    }
    let head = "HEAD /o/r/resolve/main/in/a%20b";
    assert_eq!(server.requests(), [head, &format!("GET /o/r/resolve/{FIRST}/in/a%20b"), head]);
    assert_eq!(home.read("refs/main"), FIRST);
    assert_eq!(home.read(&format!("snapshots/{FIRST}/in/a b")), "text");
    #[cfg(unix)]
    assert_eq!(home.blobs(), ["e1"]);

    let mut pinned = Repository::on(server.client(&home, &[]).unwrap(), &format!("o/r@{FIRST}")).unwrap();
    assert_eq!(text(&mut pinned, "in/a b"), "text");
    assert!(server.requests().is_empty(), "a commit never changes");
    let moved = serve(|_| found(SECOND, "e2", "newer"));
    assert_eq!(text(&mut moved.open(&home, &[]), "in/a b"), "newer");
    assert_eq!(home.read("refs/main"), SECOND);
}

#[test]
fn a_push_between_two_files_mixes_no_commits() {
    let mut is_pushed = false;
    let server = serve(move |request| {
        let is_new = std::mem::replace(&mut is_pushed, true) && !request.path.contains(FIRST);
        if is_new { found(SECOND, "e2", "new") } else { found(FIRST, "e1", "old") }
    });
    let home = Home::new();
    let mut repository = server.open(&home, &[]);
    assert_eq!(["a", "b"].map(|file| text(&mut repository, file)), ["old", "old"]);
    assert_eq!(text(&mut server.open(&home, &[]), "b"), "new");

    // The commit that the cache stood in for binds a hub that comes back.
    let mut is_back = false;
    let recovering = serve(move |request| match std::mem::replace(&mut is_back, true) {
        false => status(503),
        true if request.path.contains(SECOND) => found(SECOND, "e2", "new"),
        true => found(FIRST, "e1", "old"),
    });
    let mut repository = recovering.open(&home, &[]);
    assert_eq!(["b", "c"].map(|file| text(&mut repository, file)), ["new", "new"]);
}

#[test]
fn without_the_hub_the_cache_answers() {
    let home = Home::new();
    let server = serve(
        |request| if request.path.ends_with("/a") { found(FIRST, "e1", "text") } else { absent(FIRST) },
    );
    let check = |mut repository: Repository| {
        assert_eq!(text(&mut repository, "a"), "text");
        assert_eq!(read(&mut repository, "absent").unwrap(), None);
        assert!(mock::waits().is_empty());
        repository
    };
    check(server.open(&home, &[]));
    let mut offline = check(server.open(&home, &[("HF_HUB_OFFLINE", "1")]));
    assert!(read(&mut offline, "b").unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(server.requests().len(), 3);

    let gated = status(401).header("x-error-code", "GatedRepo");
    for (reply, code) in [(gated, "401"), (status(403), "403"), (status(404), "404"), (status(429), "429")] {
        let mut repository = check(serve(move |_| reply.clone()).open(&home, &[]));
        assert!(read(&mut repository, "b").unwrap_err().to_string().contains(code));
    }
    let deleted = serve(|_| status(404).header("x-error-code", "RevisionNotFound"));
    assert!(read(&mut deleted.open(&home, &[]), "a").unwrap_err().to_string().contains("the revision"));
}

#[test]
fn the_token_does_not_follow_a_redirect() {
    for etag_header in ["x-linked-etag", "etag"] {
        let store = serve(|_| status(200).body("large"));
        let location = format!("{}/blob", store.url.trim_start_matches("http:"));
        let server = serve(move |request| match request.path.strip_prefix("/o/r") {
            Some(rest) => status(307).header("location", &format!("/o/new{rest}")),
            None => {
                let link = status(302).header("location", &location).header("x-linked-size", "5");
                link.header("x-repo-commit", FIRST).header(etag_header, "\"e1\"")
            }
        });
        let home = Home::new();
        assert_eq!(text(&mut server.open(&home, &[("HF_TOKEN", "secret")]), "a"), "large");
        assert_eq!(server.requests().iter().filter(|request| request.ends_with(" secret")).count(), 4);
        assert_eq!(store.requests(), ["GET /blob"]);
    }
}

#[test]
fn a_failure_names_its_cause_and_caches_nothing() {
    for (reply, cause) in [
        (status(401), "needs HF_TOKEN"),
        (status(404).header("x-error-code", "RevisionNotFound"), "check the repository"),
        (status(404), "check HF_ENDPOINT"),
        (status(200), "does not answer as a hub"),
        (found(FIRST, "../e1", "text"), "does not answer as a hub"),
        (found(FIRST, "e1", "text").header("content-encoding", "br"), "other than the file"),
        (status(302).header("location", "again"), "lead nowhere"),
        (found(FIRST, "e1", "text").cut_after(2), "broke off"),
    ] {
        let home = Home::new();
        let error = read(&mut serve(move |_| reply.clone()).open(&home, &[]), "a").unwrap_err().to_string();
        assert!(error.contains("`a` of `o/r`") && error.contains(cause), "{error}");
        assert!(home.blobs().is_empty() && !home.cached("refs").exists(), "{error}");
    }
}

#[test]
fn a_name_cannot_leave_its_folder() {
    let home = Home::new();
    let server = serve(|_| found(FIRST, "e1", "text"));
    let names =
        [("o/r", "../a"), ("o/r", "/a"), ("o/..", "a"), ("o/r/s", "a"), ("o/r@..", "a"), ("o--r", "a")];
    for (name, file) in names {
        let repository = Repository::on(server.client(&home, &[]).unwrap(), name);
        assert!(repository.and_then(|mut repository| repository.download(file)).is_err(), "{name} {file}");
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
    let server = serve(move |request| match request.path.split_once("/onnx/") {
        Some((_, "m.onnx")) => found(FIRST, "e1", onnx.clone()),
        Some((_, "w.bin")) => found(FIRST, "e2", 2.5f32.to_le_bytes()),
        _ => absent(FIRST),
    });
    let home = Home::new();
    let download = |address: &str| server.client(&home, &[]).unwrap().model(address);
    let model = crate::Model::open(download("o/r/onnx/m.onnx").unwrap()).unwrap();
    let outputs = crate::compile(model, &crate::Options::new()).unwrap().run(&[]).unwrap();
    assert_eq!(outputs["w"].as_slice::<f32>().unwrap(), [2.5]);
    assert!(download("o/r/m.onnx").unwrap_err().to_string().contains("`o/r` has no file `m.onnx`"));
    assert!(download("o/r").unwrap_err().to_string().contains("hf:OWNER/REPO/FILE"));
}
