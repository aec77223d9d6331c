//! The valid files that get damaged.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Cursor, Write};
use std::path::Path;

use tensmith::{DType, Scalar, Tensor};
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use super::Format;
use crate::onnx_files::{FLOAT, INT64, initializer, input, model, node, node_with, output, region};

/// A program in which each family of rules finds something to match.
pub const RULE_TARGET: &str = "fn main(x: f32[2, n, 8], bias: f32[8], image: f32[1, 4, 4, 2]) {
  centred = x - mean(x, [2])
  normal = centred / sqrt(mean(centred * centred, [2]) + 1e-5)
  q = normal @ weight(f32[8, 8], seed = 1) * 0.5
  k = normal @ weight(f32[8, 8], seed = 2) + bias
  y = baddbmm(bias, softmax(q @ transpose(k)), x) / 4.0
  z = conv(pad(image, 0.0, [0, 1, 1, 0], [0, 1, 1, 0]), weight(f32[3, 1, 1, 2], seed = 3))
  return slice(y * sigmoid(y), 2, 0, 4), f32(f64(-(-z) * 1.0))
}";

const PROGRAMS: &[&str] = &[
    RULE_TARGET,
    "fn main(x: f32[n, 6] strides [0, 1], ids: i64[n, 2], cache: f32[4]) where n in 1..=9 {
       picked = gather(x, ids, axis = 1)
       next cache = update(cache, sum(picked, [0], keep = false), axis = 0, start = 1)
       wide = concat(flip(x, 0), scatter(x, ids, picked, axis = 1, combine = sum), axis = 1)
       return argsort(cumsum(wide)), max(windows(wide, 1, 3, stride = 2, dilation = 2), [2])
     }",
    "fn main(q: f16[1, 4, n, 32], k: f16[1, 2, n, 32]) {
       mixed = attention(q, k, k, scale = 0.125, causal = true)
       blocks = quantize(rms_norm(f32(reshape(permute(mixed, [0, 2, 1, 3]), [n, 128]))), q8_0)
       return dequantize(blocks, q8_0), view(k, [2, 3], [1, 2], offset = 1)
     }",
    "fn main(a: i32[3, 1], b: u8[4]) {
       c = broadcast(a, [3, 4]) / cast(b, i32) % i32([1, 2, 3, 4]) << 2
       return select(c > 0, bitcast(c, f32), 1.5), iota(5) * size(3), weight(u8[2], data = \"00ff\")
     }",
];

pub type Originals = BTreeMap<Format, Vec<Vec<u8>>>;

pub fn usual() -> Originals {
    let manual = include_str!("../../../docs/tir.md").split("```");
    let programs = PROGRAMS.iter().copied().chain(manual.filter_map(|block| block.strip_prefix("tir")));
    let rules = files_under(concat!(env!("CARGO_MANIFEST_DIR"), "/patterns/rules").as_ref(), "rules");
    Originals::from([
        (Format::Onnx, onnx_models()),
        (Format::Npz, tensor_files()),
        (Format::Tir, programs.map(without_comments).collect()),
        (Format::Rules, rules.iter().map(|file| without_comments(str::from_utf8(file).unwrap())).collect()),
    ])
}

pub fn in_folder(folder: impl AsRef<Path>) -> Originals {
    Originals::from([(Format::Onnx, files_under(folder.as_ref(), "onnx"))])
}

fn without_comments(text: &str) -> Vec<u8> {
    text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n").into()
}

fn files_under(path: &Path, ending: &str) -> Vec<Vec<u8>> {
    let Ok(entries) = std::fs::read_dir(path) else {
        return Vec::from_iter(
            (path.extension() == Some(ending.as_ref())).then(|| std::fs::read(path).unwrap()),
        );
    };
    let paths: BTreeSet<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.iter().flat_map(|path| files_under(path, ending)).collect()
}

/// An archive of one array.
pub fn zipped(header: &[u8], data: &[u8], is_compressed: bool) -> Vec<u8> {
    let method = if is_compressed { CompressionMethod::Deflated } else { CompressionMethod::Stored };
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive.start_file("x.npy", SimpleFileOptions::default().compression_method(method)).unwrap();
    archive
        .write_all(&[b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header, data].concat())
        .unwrap();
    archive.finish().unwrap().into_inner()
}

/// The other formats go by the same reader, which tells them apart by their contents.
fn tensor_files() -> Vec<Vec<u8>> {
    let array = |descr: &str, order: &str, shape: &str, is_compressed| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape}), }}\n");
        zipped(header.as_bytes(), &[1; 24], is_compressed)
    };
    let (folder, tensors) =
        (tempfile::tempdir().unwrap(), tensmith::Tensors::from_iter([("x", floats(&[2, 3]))]));
    let saved = ["x.npz", "x.npy", "x.safetensors"].map(|name| {
        tensors.save(folder.path().join(name)).unwrap();
        std::fs::read(folder.path().join(name)).unwrap()
    });
    [
        [
            array("<i8", "False", "3,", true),
            array(">f4", "True", "2, 3", true),
            array("|b1", "True", "2, 3, 4", false),
        ],
        saved,
    ]
    .concat()
}

fn floats(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |at| Scalar::from_f64(DType::F32, at as f64 / 8.0 + 1.0)).unwrap()
}

fn onnx_models() -> Vec<Vec<u8>> {
    let weight = |name, shape: &[usize]| initializer(name, &floats(shape));
    let list = |name, items: &[i64]| initializer(name, &Tensor::new(&[items.len()], items).unwrap());
    let scalar = |name, value: i64| initializer(name, &Tensor::new(&[], &[value]).unwrap());
    let encoder = vec![
        input("ids", INT64, &["batch", "5"]),
        weight("table", &[6, 4]),
        weight("gain", &[4]),
        list("heads", &[0, -1, 2, 2]),
        node("Gather", &["table", "ids"], "x", &[("axis", &[0])]),
        node("LayerNormalization", &["x", "gain", "gain"], "normal", &[("axis", &[-1])]),
        node("Reshape", &["normal", "heads"], "q", &[]),
        node("Transpose", &["q"], "k", &[("perm", &[0, 1, 3, 2])]),
        node("MatMul", &["q", "k"], "scores", &[]),
        node("Softmax", &["scores"], "y", &[("axis", &[3])]),
    ];
    let window: [(&str, &[i64]); 3] =
        [("kernel_shape", &[2, 2]), ("strides", &[2, 1]), ("pads", &[1, 0, 0, 1])];
    let image = vec![
        input("x", FLOAT, &["1", "2", "6", "5"]),
        weight("w", &[2, 2, 2, 2]),
        list("sizes", &[1, 2, 4, 7]),
        node("Conv", &["x", "w"], "a", &[&window[..], &[("dilations", &[1, 2]), ("group", &[1])]].concat()),
        node("MaxPool", &["a"], "b", &[&window[..], &[("ceil_mode", &[1])]].concat()),
        node("ConvTranspose", &["b", "w"], "c", &window),
        node("Resize", &["c", "", "", "sizes"], "y", &[]),
    ];
    let shapes = vec![
        input("x", FLOAT, &["n", "4"]),
        list("one", &[1]),
        list("three", &[3]),
        list("widths", &[0, 1, 1, 2]),
        list("times", &[2, 1]),
        node("Slice", &["x", "one", "three", "one", "one"], "a", &[]),
        node("Pad", &["a", "widths"], "b", &[]),
        node("Tile", &["b", "times"], "c", &[]),
        node("Concat", &["c", "b"], "d", &[("axis", &[0])]),
        node("Shape", &["d"], "shape", &[("start", &[0])]),
        node("ReduceSum", &["d", "one"], "e", &[("keepdims", &[1])]),
        node("Expand", &["e", "shape"], "y", &[]),
    ];
    let body = [
        input("i", INT64, &[]),
        input("go", 9, &[]),
        input("v", FLOAT, &["3"]),
        node("Add", &["v", "x"], "more", &[]),
        output("go"),
        output("more"),
    ];
    let control = vec![
        input("x", FLOAT, &["3"]),
        scalar("zero", 0),
        scalar("one", 1),
        scalar("trips", 3),
        node_with("Loop", &["trips", "", "x"], "sum", &[region("body", &body)]),
        node("Range", &["zero", "trips", "one"], "order", &[]),
        node("ScatterElements", &["x", "order", "sum"], "mixed", &[("axis", &[0])]),
        node("NonZero", &["mixed"], "places", &[]),
        node("Cast", &["places"], "y", &[("to", &[1])]),
    ];
    // One node, for damage that changes the op: most ops can then be reached with plausible operands.
    let single = |op, operands: &[&str]| {
        let values = [input("x", FLOAT, &["n", "2", "4"]), weight("w", &[2, 4]), list("axes", &[1])];
        [&values[..], &[node(op, operands, "y", &[])]].concat()
    };
    let singles =
        [single("Relu", &["x"]), single("Unsqueeze", &["x", "axes"]), single("Max", &["x", "w", "w"])];
    let graphs = [encoder, image, shapes, control].into_iter().chain(singles);
    graphs.map(|parts| model(&[parts, vec![output("y")]].concat())).collect()
}
