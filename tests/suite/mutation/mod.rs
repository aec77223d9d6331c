//! Damaged model, tensor and rule files get an answer or an error: never a panic, a hang or a signal.
//!
//! A case is a function of its number. `TENSMITH_MUTATIONS` chooses them, as a count or as `FIRST..END`.
//! `TENSMITH_MUTATION_MODELS` names a folder of ONNX files to damage in place of the usual originals.
//! Cases run in another process, under limits, and the file of each that fails is kept.

mod damage;
mod originals;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tensmith::{Device, ErrorKind, Model, Numerics, Options, Rules, RunOptions, Tensors};

use self::originals::Originals;

const QUICK_SHARE: u64 = 200;
const CASES: &str = "TENSMITH_MUTATIONS";
const IS_WORKER: &str = "TENSMITH_MUTATION_WORKER";

/// The limits of the process, and of each case. The clock's is only for a deadlock, since machines pause.
const PROCESS_BYTES: u64 = 2 << 30;
const CPU_SECONDS: u64 = 10;
const CLOCK_SECONDS: u32 = 300;
/// The limits that a service would give tensmith.
const RUN_BYTES: u64 = 1 << 20;
const RUN_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    Onnx,
    Npz,
    Tir,
    Rules,
}

#[test]
fn damaged_files_get_an_answer_or_an_error() {
    let mut cases = chosen_cases();
    let originals =
        std::env::var_os("TENSMITH_MUTATION_MODELS").map_or_else(originals::usual, originals::in_folder);
    if std::env::var_os(IS_WORKER).is_some() {
        return cases.for_each(|number| work_on(number, &originals));
    }
    let (total, mut failures) = (cases.end - cases.start, 0);
    let mut accepted: BTreeMap<Format, u64> = originals.keys().map(|&format| (format, 0)).collect();
    while !cases.is_empty() {
        let worker = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "mutation::damaged_files_get_an_answer_or_an_error", "--nocapture"])
            .envs([(IS_WORKER, "1"), (CASES, &format!("{cases:?}"))])
            .output()
            .unwrap();
        for line in String::from_utf8_lossy(&worker.stdout).lines() {
            if let Some((_, verdict)) = line.split_once("verdict: ") {
                let format = format_of(cases.next().unwrap(), &originals);
                *accepted.entry(format).or_default() += u64::from(verdict == "accepted");
            }
        }
        if let Some(number) = cases.next() {
            let (format, file) = damaged_file(number, &originals);
            let name = format!("mutation-{number}.{format:?}").to_lowercase();
            let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
            std::fs::write(&path, file).unwrap();
            println!(
                "{}: {}\n{}",
                path.display(),
                worker.status,
                String::from_utf8_lossy(&worker.stderr).trim()
            );
            failures += 1;
        }
    }
    println!("{total} files, {failures} failures; accepted: {accepted:?}");
    assert_eq!(failures, 0);
    // Damage that is always refused, or never, would test little.
    let share = 1..total / originals.len() as u64;
    assert!(total < QUICK_SHARE || accepted.values().all(|count| share.contains(count)), "{accepted:?}");
}

#[test]
fn the_undamaged_files_are_accepted() {
    for (format, files) in originals::usual() {
        files.iter().for_each(|file| try_file(format, file, Device::cpu()).unwrap());
    }
}

fn chosen_cases() -> Range<u64> {
    let Ok(text) = std::env::var(CASES) else { return 0..QUICK_SHARE };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    let [first, end] = [first, end].map(|number| number.parse().expect("a count, or FIRST..END"));
    first..end
}

fn format_of(number: u64, originals: &Originals) -> Format {
    *originals.keys().nth(number as usize % originals.len()).unwrap()
}

fn damaged_file(number: u64, originals: &Originals) -> (Format, Vec<u8>) {
    let format = format_of(number, originals);
    (format, damage::damaged(format, &originals[&format], &mut ChaCha8Rng::seed_from_u64(number)))
}

fn work_on(number: u64, originals: &Originals) {
    let (format, file) = damaged_file(number, originals);
    renew_limits();
    let outcome =
        try_file(format, &file, if number.is_multiple_of(5) { Device::soft() } else { Device::cpu() });
    println!("verdict: {}", if outcome.is_ok() { "accepted" } else { "refused" });
}

/// Takes a file as far as a user would: a model is compiled, explained and run, and rules are applied.
fn try_file(format: Format, file: &[u8], device: Device) -> tensmith::Result<()> {
    let (options, text) =
        (Options::new().device(device).threads(1).memory_limit(RUN_BYTES), String::from_utf8_lossy(file));
    let model = match format {
        Format::Npz => return Tensors::from_bytes(file.to_vec()).map(drop),
        Format::Onnx => Model::from_bytes(file.to_vec())?,
        Format::Tir => Model::parse(&text)?,
        Format::Rules => {
            let options = options.rules(Rules::empty().with_text(&text)?).numerics(Numerics::Approximate);
            tensmith::explain(Model::parse(originals::RULE_TARGET)?, &options)?.to_string();
            return Ok(());
        }
    };
    let program = tensmith::compile(model, &options)?;
    program.explain()?.to_html();
    let (inputs, stop) = (program.sample_inputs(0)?, RunOptions::new().deadline(Instant::now() + RUN_TIME));
    match program.instance()?.run_with(&inputs.as_inputs(), &mut [], &stop) {
        Err(error) if error.kind() != ErrorKind::DeadlinePassed => Err(error),
        _ => Ok(()),
    }
}

/// Has the system end this process with a signal if the next case passes a limit.
fn renew_limits() {
    // SAFETY: `rusage` and `rlimit` are plain numbers, and each pointer is to a local of the right type.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        let used_seconds = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) as u64 + 2;
        let limits = [
            (libc::RLIMIT_CPU, used_seconds + CPU_SECONDS),
            (libc::RLIMIT_DATA, PROCESS_BYTES),
            (libc::RLIMIT_CORE, 0),
        ];
        for (resource, most) in limits {
            let mut limit: libc::rlimit = std::mem::zeroed();
            assert_eq!(libc::getrlimit(resource, &mut limit), 0);
            limit.rlim_cur = limit.rlim_max.min(most);
            assert_eq!(libc::setrlimit(resource, &limit), 0);
        }
        libc::alarm(CLOCK_SECONDS);
    }
}
