//! How the command chooses a device, and what it says of each.

use std::process::Command;

/// Runs a command line with `TENSMITH_DEVICE` set to `forced`. It gives the exit status and all the output.
fn tensmith(line: &str, forced: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensmith"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).env("TENSMITH_DEVICE", forced);
    // This hides any real GPU, so the answers are the same on every machine.
    let done = command.env("CUDA_VISIBLE_DEVICES", "-1").args(line.split_whitespace()).output().unwrap();
    (done.status.code().unwrap(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
}

#[test]
fn each_choice_is_said_once() {
    let cases = [
        ("run baddbmm_gelu.tir --device auto", "", 0, "`auto` chose cpu, because there is no CUDA GPU"),
        ("run baddbmm_gelu.tir --device gpu", "", 0, "the soft GPU stands in"),
        ("ops --device gpu --op neg --dtype f32,i8 --test", "", 0, "the soft GPU stands in"),
        (
            "explain baddbmm_gelu.tir --device gpu",
            "soft:xpu",
            0,
            "chose soft:xpu, because TENSMITH_DEVICE says so",
        ),
        ("run baddbmm_gelu.tir --device auto", "tpu", 1, "TENSMITH_DEVICE: there is no device named `tpu`"),
        ("run baddbmm_gelu.tir --device cuda", "soft", 1, "help: "),
        ("ops --device soft --op exp --test", "", 0, "4 cases on soft: 4 passed, 0 failed"),
        ("ops --device gpu --op exp --test", "soft:xpu", 0, "4 cases on soft:xpu"),
        ("ops --op exp", "", 0, "| `exp` | floats | full |"),
        ("ops --op exp --dtype f32 --bench", "", 0, "exp on f32"),
        ("ops --op exq", "", 1, "no op named `exq`"),
        ("ops --op exp --dtype i8 --test", "", 1, "none of these ops takes"),
    ];
    for (line, forced, status, expected) in cases {
        let (actual, output) = tensmith(line, forced);
        assert_eq!((actual, output.matches(expected).count()), (status, 1), "{line}\n{output}");
    }
}
