//! Every op gives the interpreter's answer on each device that needs no hardware, and the support
//! table says so.

use std::path::{Path, PathBuf};

use tensmith::Device;
use tensmith::ops::{OpCase, Support, Verdict};

fn docs(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(file)
}

fn read(file: &str) -> String {
    std::fs::read_to_string(docs(file)).unwrap().replace("\r\n", "\n")
}

/// `table` names the device whose support table this one must have.
fn conforms(device: Device, table: &str) {
    let (mut support, mut failures) = (Support::new(), Vec::new());
    let (cases, threads) = (OpCase::all(), std::thread::available_parallelism().map_or(1, usize::from));
    for (case, verdict) in cases.iter().zip(OpCase::test_all(&cases, &device, threads, |_, _| {}).unwrap()) {
        support.record(case, &verdict);
        if verdict != Verdict::Supported {
            failures.push(format!("{case}: {verdict:?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    let remedy = format!("tensmith ops --device {table} --test --csv > docs/ops/{table}.csv");
    assert!(read(&format!("ops/{table}.csv")) == support.to_csv(), "the CSV is stale: run `{remedy}`");
}

#[test]
fn the_cpu_conforms() {
    conforms(Device::cpu(), "cpu");
}

#[test]
fn the_soft_gpu_conforms() {
    conforms(Device::soft(), "soft");
}

#[test]
fn the_schedules_for_cuda_conform() {
    conforms(Device::soft_hopper(), "cuda");
}

#[test]
fn the_support_table_is_that_of_the_csv_files() {
    let files = std::fs::read_dir(docs("ops")).unwrap().map(|entry| entry.unwrap().path());
    let mut names: Vec<String> =
        files.map(|path| path.file_stem().unwrap().to_string_lossy().into()).collect();
    names.sort();
    let supports: Vec<Support> =
        names.iter().map(|name| Support::from_csv(&read(&format!("ops/{name}.csv"))).unwrap()).collect();
    let devices: Vec<(&str, &Support)> = names.iter().map(String::as_str).zip(&supports).collect();

    let page = read("ops.md");
    let fresh = format!("{}{}", &page[..page.find("| Op |").unwrap()], Support::table(&devices));
    if std::env::var_os("TENSMITH_UPDATE_DOCS").is_some() {
        std::fs::write(docs("ops.md"), &fresh).unwrap();
    }
    assert!(read("ops.md") == fresh, "docs/ops.md is stale: run this test with TENSMITH_UPDATE_DOCS=1");
}
