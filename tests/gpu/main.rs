//! The tests that need an NVIDIA GPU, or NVRTC. Where that is missing, the runner reports them as ignored,
//! unless `TENSMITH_REQUIRE` names it: `cuda` or `nvrtc`.

/// Lists functions with their names.
macro_rules! tests {
    ($($test:ident),* $(,)?) => { &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*] };
}

mod attention;
mod decoding;
mod layouts;
mod long_rows;
mod numbers;
mod nvrtc;
mod programs;
mod running;

use libtest_mimic::{Arguments, Trial};
use tensmith::{Model, Options, Program};

type Test = (&'static str, fn());

fn main() -> std::process::ExitCode {
    let probe = Model::parse("fn main(x: f32[1]) { return -x }").unwrap();
    let has_gpu = tensmith::compile(probe, &programs::on_gpu()).is_ok();
    let groups = [
        (attention::TESTS, "cuda", has_gpu),
        (decoding::TESTS, "cuda", has_gpu),
        (decoding::PLANNING_TESTS, "planning", true),
        (layouts::TESTS, "cuda", has_gpu),
        (layouts::PLANNING_TESTS, "planning", true),
        (long_rows::TESTS, "cuda", has_gpu),
        (attention::PLANNING_TESTS, "planning", true),
        (numbers::TESTS, "cuda", has_gpu),
        (running::TESTS, "cuda", has_gpu),
        (nvrtc::TESTS, "nvrtc", nvrtc::is_installed()),
    ];

    let required = std::env::var("TENSMITH_REQUIRE").unwrap_or_default();
    let mut trials = Vec::new();
    for (tests, needed, is_there) in groups {
        for &(name, test) in tests {
            let trial = Trial::test(name, move || {
                test();
                Ok(())
            });
            trials.push(trial.with_ignored_flag(!is_there && !required.contains(needed)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

#[track_caller]
fn compile(text: &str, options: &Options) -> Program {
    tensmith::compile(Model::parse(text).unwrap(), options).unwrap()
}
