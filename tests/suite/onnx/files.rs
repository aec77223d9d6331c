//! Files as they come: external data, and a message that names the cause for each way to be broken.

use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use tensmith::{DType, ErrorKind, Model, Options};

use super::notation::{Written, stored};
use super::{check_model, compile};
use crate::harness::snapshot;
use crate::onnx_files::{bytes, number};

const PRODUCT: &str = "in x f32[1,2] 1 10; y = MatMul x w; out y f32[1,2] 31 42";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 16\n";

fn weight_bytes() -> Vec<u8> {
    [1f32, 2.0, 3.0, 4.0].iter().flat_map(|x| x.to_le_bytes()).collect()
}

fn with_weight(shape: &[i64], data: &[u8]) -> Written {
    let mut written = Written::new(PRODUCT);
    written.graph.extend(stored("w", DType::F32, shape, data));
    written
}

fn with_external_weight(location: &str, offset: u64) -> Written {
    let entry = |key: &str, value: &str| bytes(13, [bytes(1, key), bytes(2, value)].concat());
    let fields = [entry("location", location), entry("offset", &offset.to_string()), number(14, 1)];
    with_weight(&[2, 2], &fields.concat())
}

#[test]
fn external_data_may_lie_at_any_offset() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    // The gap before the last offset is a hole, which takes no space where files can be sparse.
    for offset in [0, 3].into_iter().chain(cfg!(target_os = "linux").then_some((1 << 32) + 1)) {
        let mut data = std::fs::File::create(folder.path().join("data")).unwrap();
        data.seek(SeekFrom::Start(offset)).unwrap();
        data.write_all(&weight_bytes()).unwrap();
        let written = with_external_weight("data", offset);
        std::fs::write(&path, written.file()).unwrap();
        check_model(&Model::open(&path).unwrap(), &written);
    }
}

#[test]
fn external_data_of_length_0_has_the_length_of_its_tensor() {
    let folder = tempfile::tempdir().unwrap();
    let entry = |key: &str, value: &str| bytes(13, [bytes(1, key), bytes(2, value)].concat());
    let written =
        with_weight(&[2, 2], &[entry("location", "data"), entry("length", "0"), number(14, 1)].concat());
    std::fs::write(folder.path().join("data"), weight_bytes()).unwrap();
    std::fs::write(folder.path().join("model.onnx"), written.file()).unwrap();
    check_model(&Model::open(folder.path().join("model.onnx")).unwrap(), &written);
}

#[cfg(unix)]
#[test]
fn external_data_is_sought_beside_the_link_to_a_model() {
    let (blobs, snapshot) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let written = with_external_weight("data", 0);
    for (name, blob, contents) in [("model.onnx", "1", written.file()), ("data", "2", weight_bytes())] {
        std::fs::write(blobs.path().join(blob), contents).unwrap();
        std::os::unix::fs::symlink(blobs.path().join(blob), snapshot.path().join(name)).unwrap();
    }
    check_model(&Model::open(snapshot.path().join("model.onnx")).unwrap(), &written);
}

#[test]
fn a_newer_version_is_noted_and_read() {
    let mut written = Written::new("opset 99; in x f32[1] 2; y = Neg x; out y f32[1] -2");
    written.model.extend(number(1, 77));
    let model = Model::from_bytes(written.file()).unwrap();
    check_model(&model, &written);
    let notes = tensmith::compile(model, &Options::new()).unwrap().notes().join("\n");
    assert!(notes.contains("IR version 77") && notes.contains("opset 99"), "{notes}");
}

fn refusal(folder: &Path, file: &[u8]) -> String {
    let path = folder.join("model.onnx");
    std::fs::write(&path, file).unwrap();
    let error = Model::read(&path).and_then(|model| tensmith::compile(model, &Options::new())).unwrap_err();
    let message = error.to_string().replace(folder.to_str().unwrap(), "FOLDER").replace('\\', "/");
    format!("{:?}: {message}\n\n", error.kind())
}

#[test]
fn a_broken_file_is_refused_with_its_cause() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("inner");
    std::fs::create_dir(&folder).unwrap();
    for (name, contents) in
        [("data", weight_bytes()), ("../data", weight_bytes()), ("pointer", LFS_POINTER.into())]
    {
        std::fs::write(folder.join(name), contents).unwrap();
    }
    let whole = with_weight(&[2, 2], &bytes(9, weight_bytes())).file();
    let files = [
        Vec::new(),
        LFS_POINTER.into(),
        whole[..whole.len() / 2].to_vec(),
        b"PK\x03\x04\x00\x00archive/data.pkl".to_vec(),
        b"\x80\x02\x8a\x0alegacy checkpoint".to_vec(),
        b"<!DOCTYPE html>".to_vec(),
        with_external_weight("absent", 0).file(),
        with_external_weight("pointer", 0).file(),
        with_external_weight("data", 1).file(),
        with_external_weight("data", u64::MAX).file(),
        with_external_weight("../data", 0).file(),
        with_external_weight(folder.join("data").to_str().unwrap(), 0).file(),
        with_weight(&[2, 3], &bytes(9, weight_bytes())).file(),
        with_weight(&[2, 1 << 40], &[]).file(),
        with_weight(&[1 << 40, 1 << 40], &[]).file(),
        with_weight(&[2, -2], &bytes(9, weight_bytes())).file(),
    ];
    snapshot("errors_in_onnx_files", &files.map(|file| refusal(&folder, &file)).concat());
}

#[test]
fn a_broken_graph_is_refused_with_its_node() {
    let graphs = [
        "a = Add x y; y = Neg a",
        "y = Neg x; y = Abs x",
        "y = Add x nowhere",
        "y = Relu x slope=0.5",
        "y = Relu x x",
        "y = Elu x alpha=1",
        "y = Gelu x approximate=roughly",
        "y = MatMul x x",
        "weight n i64[] 1; y = Add x n",
        "weight huge i64[4] 1e12 1e12 2 3; y = Expand x huge",
        "axes = NonZero x; y = ReduceSum x axes",
        "function Again v -> r; r = local.Again v; end; y = local.Again x",
        "opset 5; y = Relu x",
        "graph arm -> r; r = Frobnicate x; end; a = Frobnicate x; b = acme.Twiddle a
         y = If b then_branch=@arm else_branch=@arm",
    ];
    let folder = tempfile::tempdir().unwrap();
    let refusals = graphs.map(|nodes| {
        refusal(folder.path(), &Written::new(&format!("in x f32[2,3] 0; {nodes}; out y f32[] 0")).file())
    });
    snapshot("errors_in_onnx_graphs", &refusals.concat());
}

#[test]
fn an_index_out_of_range_fails_the_run_and_names_its_node() {
    let cases = [
        "in at i64[1] 2; y = Gather x at",
        "in at i64[1,3] -3; y = GatherElements x at",
        // Flattened, this would be a position inside the tensor.
        "in at i64[1,2] 0 3; y = GatherND x at",
        "in at i64[1,2] 0 3; in new f32[1] 1; y = ScatterND x at new",
        "in at i64[2,3] 1e15; y = ScatterElements x at x",
    ];
    for case in cases {
        let text = format!("in x f32[2,3] 0; {case}; out y f32[] 0");
        let program = compile(&text, &Options::new()).unwrap();
        let error = program.run(&Written::new(&text).inputs.as_inputs()).unwrap_err();
        assert!(error.kind() == ErrorKind::Index && error.to_string().contains("`y`"), "{case}: {error}");
    }
}

#[test]
fn a_size_from_data_is_held_to_the_memory_limit() {
    let text = |size: &str| {
        format!("in x i64[n=1] {size}; size = ReduceMax x; y = ConstantOfShape size; out y f32[] 0")
    };
    let program = compile(&text("0"), &Options::new().memory_limit(1 << 20)).unwrap();
    let run = |size: &str| program.run(&Written::new(&text(size)).inputs.as_inputs());
    assert_eq!(run("1e12").unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(run("-1").is_err());
    assert_eq!(run("5").unwrap()["y"].shape(), [5]);
}
