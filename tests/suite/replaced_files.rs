//! Files that are saved again, or cut short, while a model or a program from them lives.

use std::path::{Path, PathBuf};

use tensmith::{DType, ErrorKind, Model, Options, Program, Tensor, TensorRef, Tensors};

use crate::harness::numbers;
use crate::onnx_files::{FLOAT, INT64, bytes, initializer, input, model, node, number, output};

const WIDTH: usize = 128;
/// A table with few rows is read with its file. With many it stays there until it is needed.
const FEW_ROWS: usize = 100;
const MANY_ROWS: usize = 34_000;

#[derive(Clone, Copy)]
enum Weights {
    Inline,
    External,
}

/// Each element of row `r` is `r + 1`.
fn table(rows: usize) -> Tensor {
    let mut table = Tensor::zeros(DType::F32, &[rows, WIDTH]).unwrap();
    for (row, bytes) in table.bytes_mut().chunks_mut(4 * WIDTH).enumerate() {
        bytes.copy_from_slice(&(row as f32 + 1.0).to_le_bytes().repeat(WIDTH));
    }
    table
}

/// Saves `table[ids] @ matrix` as `product`, followed by `ending`. Gives the file that has the weights.
fn save(folder: &Path, rows: usize, weights: Weights, ending: &[Vec<u8>]) -> PathBuf {
    let matrix = Tensor::new(&[WIDTH, WIDTH], &[0.5f32; WIDTH * WIDTH]).unwrap();
    let mut parts = vec![
        input("ids", INT64, &["n"]),
        node("Gather", &["table", "ids"], "rows", &[]),
        node("MatMul", &["rows", "matrix"], "product", &[]),
    ];
    // This leaves every weight misaligned.
    let mut data = vec![0];
    for (name, tensor) in [("table", table(rows)), ("matrix", matrix)] {
        let entry = |key: &str, value: &str| bytes(13, [bytes(1, key), bytes(2, value)].concat());
        let shape = tensor.shape().iter().flat_map(|&size| number(1, size as u64)).collect();
        let place = [entry("location", "data"), entry("offset", &data.len().to_string()), number(14, 1)];
        parts.push(match weights {
            Weights::Inline => initializer(name, &tensor),
            Weights::External => bytes(5, [shape, number(2, FLOAT), bytes(8, name), place.concat()].concat()),
        });
        data.extend_from_slice(tensor.bytes());
    }
    parts.extend_from_slice(ending);
    std::fs::write(folder.join("model.onnx"), model(&parts)).unwrap();
    match weights {
        Weights::Inline => folder.join("model.onnx"),
        Weights::External => {
            std::fs::write(folder.join("data"), data).unwrap();
            folder.join("data")
        }
    }
}

fn open(folder: &Path) -> Model {
    Model::open(folder.join("model.onnx")).unwrap()
}

#[track_caller]
fn assert_has_its_weights(program: &Program, rows: usize, more: &[(&str, TensorRef<'_>)]) {
    let ids = [0, rows as i64 - 1];
    let inputs = [&[("ids", TensorRef::new(&[2], &ids).unwrap())], more].concat();
    let (_, result) = program.run(&inputs).unwrap().into_iter().next().unwrap();
    assert_eq!(numbers(&result), [[64.0; WIDTH], [64.0 * rows as f64; WIDTH]].concat());
}

#[test]
fn a_program_does_not_depend_on_its_files() {
    for (rows, weights) in
        [(FEW_ROWS, Weights::Inline), (MANY_ROWS, Weights::Inline), (MANY_ROWS, Weights::External)]
    {
        let folder = tempfile::tempdir().unwrap();
        let file = save(folder.path(), rows, weights, &[output("product")]);
        let model = open(folder.path());
        let program = tensmith::compile(&model, &Options::new()).unwrap();
        let length = file.metadata().unwrap().len() as usize;
        for contents in [vec![0; length], Vec::new()] {
            std::fs::write(&file, contents).unwrap();
            assert_has_its_weights(&program, rows, &[]);
        }
        // What the first program has packed or kept serves a second.
        assert_has_its_weights(&tensmith::compile(&model, &Options::new().dim("n", 2)).unwrap(), rows, &[]);
    }
}

#[test]
fn versions_that_runs_compile_do_not_depend_on_the_files() {
    let folder = tempfile::tempdir().unwrap();
    let ending =
        [input("shape", INT64, &["k"]), node("Reshape", &["product", "shape"], "y", &[]), output("y")];
    let file = save(folder.path(), MANY_ROWS, Weights::External, &ending);
    let program = tensmith::compile(open(folder.path()), &Options::new()).unwrap();
    std::fs::write(file, "").unwrap();
    for shape in [&[256i64][..], &[4, 64]] {
        assert_has_its_weights(
            &program,
            MANY_ROWS,
            &[("shape", TensorRef::new(&[shape.len()], shape).unwrap())],
        );
    }
}

#[test]
fn a_file_that_changes_before_its_weights_are_read_is_an_error_unless_it_was_renamed_over() {
    let folder = tempfile::tempdir().unwrap();
    let file = save(folder.path(), MANY_ROWS, Weights::Inline, &[output("product")]);
    let overwritten = open(folder.path());
    let contents = std::fs::read(&file).unwrap();
    std::fs::write(&file, &contents[..1000]).unwrap();
    let error = tensmith::compile(&overwritten, &Options::new()).unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("written to after"), "{error}");
    assert!(Model::open(&file).unwrap_err().to_string().contains("truncated"));

    std::fs::write(&file, &contents).unwrap();
    let renamed_over = open(folder.path());
    std::fs::write(folder.path().join("next"), "").unwrap();
    std::fs::rename(folder.path().join("next"), &file).unwrap();
    assert_has_its_weights(&tensmith::compile(&renamed_over, &Options::new()).unwrap(), MANY_ROWS, &[]);
    assert!(renamed_over.files().unwrap()[""].loaded().unwrap().bytes() == contents);
}

#[test]
fn a_model_can_be_mapped() {
    let folder = tempfile::tempdir().unwrap();
    save(folder.path(), FEW_ROWS, Weights::External, &[output("product")]);
    // SAFETY: nothing else knows of this folder.
    let model = unsafe { Model::map(folder.path().join("model.onnx")) }.unwrap();
    assert_has_its_weights(&tensmith::compile(model, &Options::new()).unwrap(), FEW_ROWS, &[]);
}

#[test]
fn a_tensor_that_was_left_in_its_file_reads_as_it_was_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let half = table(MANY_ROWS / 2);
    Tensors::from_iter([("read", half.clone()), ("unread", half.clone())]).save(&path).unwrap();
    let tensors = Tensors::map(&path).unwrap();
    assert!(tensors["read"].is_in_file());
    tensors["read"].keep().unwrap();

    std::fs::write(&path, "").unwrap();
    assert!(tensors["read"] == half);
    assert_eq!(tensors["read"].slice(7..8).unwrap().as_slice::<f32>().unwrap(), [8.0; WIDTH]);
    let error = tensmith::Error::from(tensors["unread"].as_slice::<f32>().unwrap_err());
    assert_eq!(error.kind(), ErrorKind::Io);
}
