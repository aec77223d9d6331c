//! When a file counts as missing, and when the cache is told so.

use super::mock::{FIRST, Home, Reply, SECOND, Server, absent, found, serve, status};
use super::{read, text};

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

/// A hub that has `config` at the first commit, and gives `otherwise` for other files.
fn with_config(otherwise: Reply) -> Server {
    serve(
        move |request| {
            if request.path.ends_with("/config") { found(FIRST, "e1", "{}") } else { otherwise.clone() }
        },
    )
}

fn home_with_config() -> Home {
    let home = Home::new();
    text(&mut with_config(absent(FIRST)).open(&home, &[]), "config");
    home
}

#[test]
fn only_the_hubs_own_word_is_recorded() {
    let home = home_with_config();
    let proxy = serve(|_| status(404).header("x-repo-commit", FIRST));
    assert_eq!(text(&mut proxy.open(&home, &[]), "config"), "{}");
    assert!(read(&mut proxy.open(&home, &[]), "other").is_err());

    let mut mirror = with_config(status(404)).open(&home, &[]);
    text(&mut mirror, "config");
    assert_eq!(read(&mut mirror, "other").unwrap(), None);
    assert!(!home.cached(".no_exist").exists());

    // The file has gone from a later commit, of which nothing is cached.
    assert_eq!(read(&mut serve(|_| absent(SECOND)).open(&home, &[]), "other").unwrap(), None);
    assert!(home.cached(&format!(".no_exist/{SECOND}/other")).is_file());
    assert!(!home.cached(&format!(".no_exist/{FIRST}")).exists());
    assert_eq!(home.read("refs/main"), FIRST);
}

#[test]
fn a_false_mark_is_removed() {
    let home = home_with_config();
    let marks = ["config", "other"].map(|file| format!(".no_exist/{FIRST}/{file}"));
    marks.iter().for_each(|mark| home.write(mark, ""));
    let mut repository = with_config(found(FIRST, "e2", "there")).open(&home, &[]);
    assert_eq!(["config", "other"].map(|file| text(&mut repository, file)), ["{}", "there"]);
    assert!(marks.iter().all(|mark| !home.cached(mark).exists()));
}

#[test]
fn an_optional_file_is_done_without_only_if_the_hub_cannot_be_asked() {
    let home = home_with_config();
    for (code, variables) in [(200, OFFLINE), (401, &[]), (503, &[])] {
        let mut repository = serve(move |_| status(code)).open(&home, variables);
        text(&mut repository, "config");
        assert_eq!(repository.download_optional("template").unwrap(), None);
        assert_eq!(repository.assumed_absent(), ["template"]);
    }
    assert!(!home.cached(".no_exist").exists());

    let mut faltering = with_config(status(503)).open(&home, &[]);
    text(&mut faltering, "config");
    assert!(faltering.download_optional("template").is_err());
    assert!(serve(|_| status(200)).open(&Home::new(), OFFLINE).download_optional("template").is_err());
}

#[test]
fn a_list_of_the_commits_files_settles_it() {
    let home = home_with_config();
    let listing = r#"{"format_version": 1, "files": {"config": {}, "template": {}}}"#;
    home.write(&format!("trees/{FIRST}.json"), listing);
    let mut repository = serve(|_| status(200)).open(&home, OFFLINE);
    assert_eq!(repository.download("other").unwrap(), None);
    assert!(repository.download_optional("template").unwrap_err().to_string().contains("is not cached"));
    assert!(repository.assumed_absent().is_empty());
}
