//! The command as scripts see it: its spellings, its files, its JSON and its exit status.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use tensmith::{DType, Tensor, Tensors};

/// A folder with `gelu.tir`, `lookup.tir`, and inputs for the latter in NumPy's default dtypes.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write(
        "gelu.tir",
        "fn main(c: f32[8], a: f32[2, m, 4], b: f32[2, 4, 8]) { y = baddbmm(c, a, b); return gelu(y) }",
    );
    write("lookup.tir", "fn main(table: f32[3], ids: i64[n]) { return y = take(table, ids), z = -table }");
    write("double.tir", "fn main(x: u8[n]) { return y = x + x }");
    write(
        "cache.tir",
        "fn main(x: f32[n], past: f32[p]) { now = concat(past, x, axis = 0); return y = sum(now), now }",
    );
    write("wrong.rules", "rule skip_gelu: exact { match gelu(x) rewrite x }");
    write("empty.rules", "# Nothing yet.\n");
    let (table, ids) =
        (Tensor::new(&[3], &[0.5f64, 1.5, 2.5]).unwrap(), Tensor::new(&[2], &[2i32, 0]).unwrap());
    let save = |name: &str, tensors: &[(&str, &Tensor)]| {
        Tensors::from_iter(tensors.iter().map(|&(name, tensor)| (name, tensor.clone())))
            .save(folder.path().join(name))
            .unwrap();
    };
    save("in.npz", &[("table", &table), ("ids", &ids)]);
    save("table.safetensors", &[("table", &table)]);
    save("some.npy", &[("", &ids)]);
    save("negative.npy", &[("", &Tensor::new(&[1], &[-1i64]).unwrap())]);
    folder
}

/// Runs a command line, checks its exit status, and returns its standard output and error.
#[track_caller]
fn tensmith(folder: &TempDir, line: &str, status: i32) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensmith"));
    let done = command.args(line.split_whitespace()).current_dir(folder).output().unwrap();
    let [out, err] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(done.status.code(), Some(status), "{line}\n{out}{err}");
    (out, err)
}

#[test]
fn each_line_says_what_it_should() {
    let every_flag = "run gelu.tir --device soft:xpu,cpu --strict-device --threads 2 --memory 1G --dim m=40 \
        --numerics finite --unfuse-half --disable views --force unfuse_baddbmm_bias --no-fuse --verify";
    let cases = [
        ("run gelu.tir --device soft --verify", 0, "unfuse_baddbmm_bias"),
        (
            "run cache.tir --carry now=past --capacity 9 --typical-dim n=5 --verify",
            0,
            "matches the interpreter",
        ),
        ("bench cache.tir --carry now=past --capacity 9 --typical-dim n=5 --runs 3", 0, "of 3 runs"),
        ("explain cache.tir --carry now=past", 1, "give a capacity"),
        ("run cache.tir --carry now", 2, "write an output and an input"),
        ("check --rule casts,unfuse_addmm_bias --programs 20", 0, "2 rules passed"),
        ("check wrong.rules", 1, "FAILED  skip_gelu: it is not `exact`"),
        (
            "check wrong.rules --on gelu.tir --typical-dim m=3",
            1,
            "FAILED  skip_gelu: it is not `exact`\n  at `",
        ),
        ("check --on gelu.tir --device soft", 0, "ok      unfuse_baddbmm_bias: reassociate at 1 of 1 places"),
        ("check wrong.rules --on lookup.tir --inputs in.npz", 1, "no rule was tested in the model"),
        ("check wrong.rules --inputs in.npz", 2, "--on <MODEL>"),
        ("check --rule merge_cats", 1, "the nearest name is `merge_casts`"),
        ("check gelu.tir", 1, "gelu.tir:1:1: expected `rule`"),
        ("check empty.rules wrong.rules", 1, "empty.rules holds no rule"),
        ("run gelu.tir --rules empty.rules", 1, "empty.rules holds no rule"),
        ("run gelu.tir --no-rewrite", 0, "seeded random values: c f32[8], a f32[2, 64, 4]"),
        (every_flag, 0, "matches the interpreter"),
        ("run gelu.tir --rules wrong.rules --verify", 1, "the rule `skip_gelu` changes the answer"),
        ("run lookup.tir --inputs in.npz", 0, "input `table` was converted from f64 to f32"),
        ("run lookup.tir --inputs table.safetensors --inputs ids=some.npy", 0, "y f32[2] [2.5, 0.5]"),
        ("run lookup.tir --inputs in.npz --inputs table.safetensors", 1, "`table` is given twice"),
        ("run lookup.tir --inputs table.safetensors", 1, "`ids` is missing"),
        ("run double.tir --inputs some.npy", 0, "y u8[2] [4, 0]"),
        ("run double.tir --inputs negative.npy", 1, "must be u8[n], but is i64[1]"),
        ("run gelu.tir --memory 1K", 1, "sample inputs would take 2.3 KiB, and the limit is 1.0 KiB"),
        ("run gelu.tir --memory 3K", 1, "raise the memory limit"),
        ("run gelu.tir --dim batch=2", 1, "no dim named `batch`"),
        ("run gelu.tir --outputs no/such/out.npz", 1, "cannot write no/such/out.npz"),
        ("run .", 1, "it is a folder"),
        ("run absent.onnx", 1, "cannot read absent.onnx"),
        ("run gelu.tir --device tpu", 2, "no device named `tpu`"),
        ("run gelu.tir --dim m", 2, "such as batch=8"),
        ("bench gelu.tir --runs 0", 2, "--runs"),
        ("bench gelu.tir --runs 2 --profile", 0, "GFLOP/s"),
        ("bench gelu.tir --runs 2 --ablate unfuse_baddbmm_bias", 0, "changes nothing in this model"),
        ("bench gelu.tir --ablate unfuse", 1, "no rule named `unfuse`"),
        ("explain gelu.tir", 0, "on_gpu"),
        ("explain gelu.tir --emit ir", 0, "baddbmm("),
        ("explain gelu.tir --target soft --emit optimized", 0, "matmul(a, b)"),
        ("explain gelu.tir --emit schedule", 0, "steps:"),
        ("explain gelu.tir --emit kernels", 0, "tile"),
        ("explain gelu.tir --emit clif", 0, "function"),
        ("explain gelu.tir --emit asm --target x86-64-avx512", 0, "zmm"),
        ("explain gelu.tir --emit asm --target vax", 1, "no processor named `vax`"),
        ("explain gelu.tir --html page.html", 0, "wrote page.html"),
        ("", 2, "Usage"),
        ("--version", 0, env!("CARGO_PKG_VERSION")),
    ];
    let folder = folder();
    for (line, status, expected) in cases {
        let (out, err) = tensmith(&folder, line, status);
        assert!(out.contains(expected) || err.contains(expected), "{line}\n{out}{err}");
    }
}

#[test]
fn outputs_are_written_under_their_names() {
    let folder = folder();
    tensmith(&folder, "run lookup.tir --inputs in.npz --select y --outputs out.npz", 0);
    let outputs = Tensors::open(folder.path().join("out.npz")).unwrap();
    assert_eq!((outputs.len(), outputs["y"].dtype()), (1, DType::F32));
    assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), [2.5, 0.5]);
}

#[test]
fn no_file_that_is_read_is_written_over() {
    let folder = folder();
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let location = field(13, &[field(1, b"location"), field(2, b"w.bin")].concat());
    // An f32[1] named `w`, stored externally, is the graph's output.
    let weight = [&[0x08, 1, 0x10, 1, 0x70, 1][..], &field(8, b"w"), &location].concat();
    let graph = [field(5, &weight), field(12, &field(1, b"w"))].concat();
    let onnx = [&[0x08, 8][..], &field(7, &graph), &field(8, &[0x10, 17])].concat();
    std::fs::create_dir(folder.path().join("sub")).unwrap();
    std::fs::write(folder.path().join("sub/m.onnx"), onnx).unwrap();
    std::fs::write(folder.path().join("sub/w.bin"), 2.5f32.to_le_bytes()).unwrap();
    for (arguments, file, role) in [
        ("gelu.tir", "sub/../gelu.tir", "the model\n"),
        ("sub/m.onnx", "sub/w.bin", "the model's external data"),
        ("lookup.tir --inputs in.npz", "./in.npz", "a file of --inputs"),
        ("double.tir --inputs x=some.npy", "some.npy", "a file of --inputs"),
        ("gelu.tir --rules wrong.rules", "wrong.rules", "a file of --rules"),
    ] {
        let before = std::fs::read(folder.path().join(file)).unwrap();
        for (command, flag) in [("run", "--outputs"), ("explain", "--html")] {
            let (_, message) = tensmith(&folder, &format!("{command} {arguments} {flag} {file}"), 1);
            assert!(message.contains(&format!("{flag} {file} would overwrite {role}")), "{message}");
        }
        assert_eq!(std::fs::read(folder.path().join(file)).unwrap(), before);
    }
    tensmith(&folder, "run sub/m.onnx --outputs in.npz", 0);
}

#[test]
#[cfg(target_os = "linux")]
fn a_write_that_is_cut_short_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.tir"), "fn main(x: f32[9999]) { return y = -x }").unwrap();
    // Past the limit on a file's size, a signal ends the process, or if that is ignored the write fails.
    for (start, status, lines) in [("", None, 0), ("trap '' XFSZ;", Some(1), 1)] {
        let script = format!("{start} ulimit -c 0; ulimit -f 8; exec \"$0\" run m.tir --outputs out.npz");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_tensmith")]).current_dir(&folder);
        let done = shell.output().unwrap();
        let err = String::from_utf8(done.stderr).unwrap();
        let complaints: Vec<&str> = err.lines().filter(|line| !line.starts_with("note:")).collect();
        assert_eq!((done.status.code(), complaints.len()), (status, lines), "{err}");
        assert!(complaints.iter().all(|line| line.starts_with("error: cannot write out.npz")), "{err}");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
    }
}

#[test]
fn programs_and_rules_may_be_saved_as_windows_saves_them() {
    let folder = folder();
    for (file, text) in [
        ("m.tir", "\u{feff}fn main(x: f32[2]) {\r\n  return relu(exp(x))\r\n}\r\n"),
        ("m.rules", "\u{feff}rule mine: exact {\r\n  match relu(exp(x))\r\n  rewrite exp(x)\r\n}\r\n"),
    ] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        std::fs::write(folder.path().join(file), bytes).unwrap();
    }
    let (report, _) = tensmith(&folder, "explain m.tir --rules m.rules --json", 0);
    assert_eq!(serde_json::from_str::<Value>(&report).unwrap()["fired"]["mine"], 1);
}

#[test]
fn json_is_one_line_with_the_promised_keys() {
    let folder = folder();
    let json = |line: &str| {
        let (out, _) = tensmith(&folder, line, 0);
        assert_eq!(out.lines().count(), 1);
        serde_json::from_str::<Value>(&out).unwrap()
    };
    let bench = json("bench gelu.tir --device soft --runs 3 --ablate unfuse_baddbmm_bias --json");
    let figures = [&bench["first_result_ms"], &bench["median_ms"], &bench["ablation"]["gain"]];
    assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{bench}");
    assert_eq!(bench["peak_rss_bytes"].is_u64(), std::fs::exists("/proc/self/status").unwrap());

    assert_eq!(json("explain gelu.tir --device soft --json")["fired"]["unfuse_baddbmm_bias"], 1);
    let cpu = json("explain gelu.tir --json");
    let refusal =
        cpu["refused"].as_array().unwrap().iter().find(|refused| refused["rule"] == "unfuse_baddbmm_bias");
    assert!(refusal.is_some_and(|refusal| refusal["node"] == "y" && refusal["reason"].is_string()), "{cpu}");
    assert_eq!(
        (cpu["kernels"].as_array().unwrap().len(), &cpu["planned_bytes"]),
        (1, &Value::from(2 * 64 * 8 * 4))
    );
}
