//! The environment's variables.

use super::mock::{FIRST, Home, found, serve};
use super::text;

#[test]
fn the_cache_is_where_other_clients_look() {
    let home = Home::new();
    let server = serve(|_| found(FIRST, "e1", "text"));
    let root = |variables: &[(&str, &str)]| server.client(&home, variables).map(|hub| hub.cache.root);
    let cases: [(&[(&str, &str)], &str); 7] = [
        (&[("HF_HOME", "")], ".cache/huggingface/hub"),
        (&[("HF_HOME", "~/hf")], "hf/hub"),
        (&[("HF_HOME", "~")], "hub"),
        (&[("XDG_CACHE_HOME", "~/caches")], "caches/huggingface/hub"),
        (&[("HF_HOME", "~/hf"), ("HUGGINGFACE_HUB_CACHE", "~/old")], "old"),
        (&[("HF_HUB_CACHE", "~/new"), ("HUGGINGFACE_HUB_CACHE", "~/old")], "new"),
        (&[("HF_HUB_CACHE", "~/$JOB/${JOB}s/$UNSET/$"), ("JOB", "7")], "7/7s/$UNSET/$"),
    ];
    for (variables, expected) in cases {
        assert_eq!(root(variables).unwrap(), home.0.path().join(expected));
    }
    assert!(root(&[("HF_HOME", "~other/hf")]).unwrap_err().to_string().contains("give the full path"));
    assert!(server.client(&home, &[("TRANSFORMERS_OFFLINE", "yes")]).unwrap().remote.is_none());
}

#[test]
fn the_token_is_found_as_other_clients_find_it() {
    let home = Home::new();
    std::fs::write(home.0.path().join("token"), "stored\n").unwrap();
    std::fs::write(home.0.path().join("elsewhere"), "\u{feff}moved\r\n").unwrap();
    let server = serve(|_| found(FIRST, "e1", "text"));
    let cases: [(&[(&str, &str)], &str); 7] = [
        (&[], ""),
        (&[("HF_HOME", "~")], " stored"),
        (&[("HF_HOME", "~"), ("HF_TOKEN_PATH", "~/elsewhere")], " moved"),
        (&[("HF_HOME", "~"), ("HUGGING_FACE_HUB_TOKEN", "older")], " older"),
        (&[("HF_TOKEN", "given"), ("HUGGING_FACE_HUB_TOKEN", "older")], " given"),
        (&[("HF_HOME", "~"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], ""),
        (&[("HF_TOKEN", "given"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")], ""),
    ];
    for (variables, sent) in cases {
        text(&mut server.open(&home, variables), "a");
        assert_eq!(server.requests()[0], format!("HEAD /o/r/resolve/main/a{sent}"));
    }
}

#[test]
#[cfg(unix)]
fn a_snapshot_without_links_takes_no_blob_from_one_with_them() {
    let home = Home::new();
    let server = serve(|_| found(FIRST, "e1", "text"));
    text(&mut server.open(&home, &[]), "linked");
    let copy = server.open(&home, &[("HF_HUB_DISABLE_SYMLINKS", "1")]).download("copied").unwrap().unwrap();
    assert!(!copy.is_symlink());
    assert_eq!(["linked", "copied"].map(|file| home.read(&format!("snapshots/{FIRST}/{file}"))), ["text"; 2]);
}
