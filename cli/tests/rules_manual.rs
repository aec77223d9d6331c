//! The manual of rules is true: its files load, its rules hold, and its commands print what it shows.

use std::process::Command;

const MANUAL: &str = include_str!("../../docs/rules.md");

/// The fenced blocks, each with the words after its opening fence.
fn blocks() -> impl Iterator<Item = (&'static str, &'static str)> {
    let blocks = MANUAL.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    blocks.map(|(heading, body)| (heading.trim(), body))
}

#[test]
fn each_command_prints_what_the_manual_shows() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tensmith"));
        let done = command.args(line.split_whitespace()).current_dir(&folder).output().unwrap();
        (done.status.success(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    };
    let mut commands = 0;
    for (heading, body) in blocks() {
        if let Some((language, file)) = heading.split_once(' ') {
            std::fs::write(folder.path().join(file), body).unwrap();
            // A rule that the manual does not check in sight must be right.
            if language == "rules" && !MANUAL.contains(&format!("$ tensmith check {file}")) {
                let (passed, report) = run(&format!("check {file} --programs 50"));
                assert!(passed, "{report}");
            }
        }
        for transcript in body.split("$ tensmith ").skip(1).filter(|_| heading == "console") {
            let (line, shown) = transcript.split_once('\n').unwrap();
            let (succeeded, printed) = run(line);
            assert_eq!(succeeded, !shown.contains("error:"), "tensmith {line}\n{printed}");
            // `...` stands for whatever is left out, such as a time.
            let mut rest = &printed[..];
            for piece in shown.lines().flat_map(|line| line.split("...")) {
                let after = rest.split_once(piece).map(|(_, after)| after);
                rest =
                    after.unwrap_or_else(|| panic!("`tensmith {line}` does not print `{piece}`:\n{printed}"));
            }
            commands += 1;
        }
    }
    assert!(commands >= 5, "only {commands} commands were found");
}
