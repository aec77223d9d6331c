use std::io::{Cursor, Write};

use tensmith_ir::{DType, Scalar, Tensor};
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use crate::Tensors;

fn npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn zipped(name: &str, contents: &[u8], method: CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    archive
        .start_file(name, SimpleFileOptions::default().compression_method(method).large_file(true))
        .unwrap();
    archive.write_all(contents).unwrap();
    archive.finish().unwrap().into_inner()
}

#[test]
fn every_dtype_and_shape_survives_a_round_trip() {
    let shapes: [&[usize]; 4] = [&[], &[0, 3], &[5], &[2, 3]];
    let mut tensors = Tensors::new();
    for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| shapes.map(|shape| (dtype, shape))) {
        let tensor = Tensor::from_fn(dtype, shape, |at| Scalar::from_int(dtype, at as i128 - 1)).unwrap();
        tensors.insert(format!("/é/{dtype}:{shape:?}"), tensor);
    }
    let folder = tempfile::tempdir().unwrap();
    for (file, bf16_becomes) in [("all.npz", DType::F32), ("all.safetensors", DType::BF16)] {
        tensors.save(folder.path().join(file)).unwrap();
        let read = Tensors::open(folder.path().join(file)).unwrap();
        assert_eq!(read.len(), tensors.len());
        for (name, tensor) in tensors.iter() {
            let dtype = if tensor.dtype() == DType::BF16 { bf16_becomes } else { tensor.dtype() };
            assert_eq!(read[name], tensor.cast(dtype).unwrap(), "{file} {name}");
        }
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2, "no temporary file is left");
}

#[test]
fn a_failed_write_leaves_the_old_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    let one: Tensors = [("y", Tensor::new(&[1], &[7u8]).unwrap())].into_iter().collect();
    one.save(&path).unwrap();
    assert!(Tensors::new().save(&path).unwrap_err().to_string().contains("holds one tensor, not 0"));
    assert_eq!(Tensors::open(&path).unwrap()["x"], one["y"]);
}

#[test]
#[cfg(unix)]
fn only_a_regular_file_is_replaced() {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};

    let folder = tempfile::tempdir().unwrap();
    let [pipe, link, private] = ["pipe", "link", "private"].map(|name| folder.path().join(name));
    let tensors = Tensors::from_iter([("y", Tensor::new(&[1], &[7u8]).unwrap())]);
    let kind = |path| std::fs::symlink_metadata(path).unwrap().file_type();

    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let read_end = pipe.clone();
    let reader = std::thread::spawn(move || Tensors::open(read_end));
    tensors.save(&pipe).unwrap();
    assert!(kind(&pipe).is_fifo());
    assert_eq!(reader.join().unwrap().unwrap(), tensors);

    std::fs::write(&private, "old").unwrap();
    std::fs::set_permissions(&private, PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink(&private, &link).unwrap();
    tensors.save(&link).unwrap();
    assert!(kind(&link).is_symlink());
    assert_eq!(Tensors::open(&private).unwrap(), tensors);
    assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn other_layouts_are_converted() {
    let expected = Tensor::new(&[2, 3], &[1i16, 2, 3, 4, 5, 6]).unwrap();
    let big_endian = npy("'>i2'", "False", "(2, 3)", &[0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 6]);
    let fortran = npy("'<i2'", "True", "(2L, 3L)", &[1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 0]);
    let compressed = zipped("arr_0.npy", &fortran, CompressionMethod::Deflated);
    for file in [big_endian, fortran, compressed] {
        assert_eq!(Tensors::from_bytes(file).unwrap()["arr_0"], expected);
    }
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let plain = |descr, shape| npy(descr, "False", shape, &[0; 8]);
    let huge = plain("'<f4'", "(1000000000000,)");
    let good = zipped("x.npy", &plain("'<f4'", "(2,)"), CompressionMethod::Stored);
    let mut flipped = good.clone();
    flipped[good.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap() - 1] ^= 1;
    let cases = [
        (Vec::new(), "not a .npz, .npy or .safetensors file"),
        (plain("'|O'", "(1,)"), "the dtype \"|O\" is not supported"),
        (plain("[('a', '<f4')]", "(1,)"), "not records"),
        (plain("'<f4'", "(-1,)"), "no valid shape"),
        (plain("'<f4'", "(3,)"), "takes 12 bytes, and the file ends first"),
        (plain("'<f4'", "(0, 4294967296, 4294967296)"), "too large"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), "the limit is 10000"),
        (zipped("x.npy", &huge, CompressionMethod::Deflated), "`x`: an array of f32[1000000000000]"),
        (huge, "the file ends first"),
        (zipped("x.npy", &plain("'<f4'", "(1,)"), CompressionMethod::Stored), "more bytes than its shape"),
        (zipped("archive/data.pkl", b"", CompressionMethod::Stored), "not a NumPy array"),
        (good[..good.len() - 30].to_vec(), "cut short or damaged"),
        (flipped, "`x` is damaged"),
        (b"\xff\xff\xff\x00\x00\x00\x00\x00{}".to_vec(), ".safetensors file is cut short"),
    ];
    for (file, cause) in cases {
        let message = Tensors::from_bytes(file).unwrap_err().to_string();
        assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    }
}
