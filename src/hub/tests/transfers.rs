//! A hub that is busy, and transfers that break off.

use super::mock::{FIRST, Home, Server, found, serve, status, waits};
use super::{read, text};

const DIGITS: &str = "0123456789";
const DIGITS_SHA256: &str = "84d89877f0d4041efb6bf91a16f0248f2fd573e6af05c19f96bedb9f882f7882";

/// The ranges that were asked for.
fn ranges(server: &Server) -> Vec<String> {
    let gets = server.requests().into_iter().filter(|request| request.starts_with("GET"));
    gets.map(|request| request.split(' ').nth(2).unwrap_or("all").to_owned()).collect()
}

#[test]
fn a_busy_hub_is_tried_again_when_it_says() {
    let mut replies = vec![
        status(429).header("retry-after", "20"),
        status(503),
        status(429).header("ratelimit", "\"resolvers\";r=0;t=40"),
        found(FIRST, "e1", "text"),
        status(429),
        found(FIRST, "e1", "text"),
    ];
    let home = Home::new();
    assert_eq!(text(&mut serve(move |_| replies.remove(0)).open(&home, &[]), "a"), "text");
    assert_eq!(waits(), [21, 2, 41, 1]);

    assert!(read(&mut serve(|_| status(500)).open(&home, &[]), "b").is_err());
    assert_eq!(waits(), [1, 2, 4, 8, 8]);
    assert!(read(&mut serve(|_| status(429).header("retry-after", "86400")).open(&home, &[]), "b").is_err());
    assert!(waits().is_empty());
}

#[test]
fn a_transfer_goes_on_from_where_it_broke_off() {
    let server = serve(|request| found(FIRST, "e1", DIGITS).ranged(request).cut_after(1));
    assert_eq!(text(&mut server.open(&Home::new(), &[]), "a"), DIGITS);
    assert_eq!(ranges(&server)[..3], ["all", "1-", "2-"]);

    let mut sent_bytes = 0;
    let without_ranges = serve(move |_| {
        sent_bytes += 3;
        found(FIRST, "e1", DIGITS).cut_after(sent_bytes)
    });
    assert_eq!(text(&mut without_ranges.open(&Home::new(), &[]), "a"), DIGITS);
    assert_eq!(ranges(&without_ranges), ["all", "6-", "9-"]);
}

#[test]
fn the_next_run_uses_what_arrived_if_it_is_intact() {
    let failing = serve(|request| match request.first_byte {
        None => found(FIRST, DIGITS_SHA256, DIGITS).cut_after(4),
        Some(_) => status(503),
    });
    let server = serve(|request| found(FIRST, DIGITS_SHA256, DIGITS).ranged(request));
    let partial = format!("blobs/{DIGITS_SHA256}.tensmith.incomplete");
    let cases: [(&str, &[&str]); 4] =
        [("0123", &["4-"]), ("0\0\0\0", &["4-", "all"]), (DIGITS, &[]), ("far too many bytes", &["all"])];
    for (left, expected) in cases {
        let home = Home::new();
        assert!(read(&mut failing.open(&home, &[]), "a").is_err());
        assert_eq!(home.read(&partial), "0123");
        home.write(&partial, left);
        assert_eq!(text(&mut server.open(&home, &[]), "a"), DIGITS);
        assert_eq!(ranges(&server), expected);
        assert!(!home.cached(&partial).exists());
    }
}

#[test]
fn a_page_in_place_of_the_file_is_not_cached() {
    let portal = serve(|request| match request.is_get {
        true => status(200).body("<html>Sign in</html>"),
        false => found(FIRST, DIGITS_SHA256, DIGITS),
    });
    let home = Home::new();
    assert!(read(&mut portal.open(&home, &[]), "a").unwrap_err().to_string().contains("another size"));
    assert!(home.blobs().is_empty());
}

#[test]
fn clients_that_want_one_file_download_it_once() {
    let home = Home::new();
    let server = serve(|_| found(FIRST, "e1", DIGITS));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(text(&mut server.open(&home, &[]), "a"), DIGITS));
        }
    });
    assert_eq!(ranges(&server), ["all"]);
}
