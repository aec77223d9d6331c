//! NumPy's `.npy` format, versions 1 to 3: a Python dictionary that describes one array, then its bytes.

use std::io::{Read, Write};

use tensmith_ir::{DType, MAX_RANK, Tensor, TensorRef};

use super::Malformed;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// A header takes about 128 bytes; NumPy itself refuses those over 10,000.
const MAX_HEADER_BYTES: usize = 10_000;

/// NumPy's code for each dtype. `ml_dtypes` saves `bf16` as two opaque bytes.
const CODES: &[(&str, DType)] = &[
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("f2", DType::F16),
    ("V2", DType::BF16),
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
];

/// Reads one array from `file`, which can give `available` bytes at most.
pub(super) fn read(file: &mut dyn Read, available: u64) -> Result<Tensor, Malformed> {
    let header = read_header(file)?;
    let descr = field(&header, "descr").and_then(quoted);
    let descr = descr.ok_or("the array has no plain dtype\nhelp: save arrays of numbers, not records")?;
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let Some(&(_, dtype)) = CODES.iter().find(|(known, _)| *known == code) else {
        return Err(format!("the dtype {descr:?} is not supported\nhelp: save arrays of real numbers").into());
    };
    let shape = field(&header, "shape").and_then(tuple).ok_or("the array's header has no valid shape")?;
    if shape.len() > MAX_RANK {
        return Err(format!("the array has {} axes, and the limit is {MAX_RANK}", shape.len()).into());
    }
    let needed =
        shape.iter().fold(dtype.size_bytes() as u64, |bytes, &size| bytes.saturating_mul(size as u64));
    let cut_short = || format!("an array of {dtype}{shape:?} takes {needed} bytes, and the file ends first");
    if needed > available {
        return Err(cut_short().into());
    }

    let mut tensor = Tensor::zeros(dtype, &shape)?;
    file.read_exact(tensor.bytes_mut()).map_err(|cause| format!("{} ({cause})", cut_short()))?;
    if descr.starts_with('>') {
        tensor.bytes_mut().chunks_exact_mut(dtype.size_bytes()).for_each(<[u8]>::reverse);
    }
    match field(&header, "fortran_order") {
        Some(order) if order.starts_with("False") => Ok(tensor),
        Some(order) if order.starts_with("True") => {
            let strides: Vec<usize> = (0..shape.len()).map(|axis| shape[..axis].iter().product()).collect();
            Ok(TensorRef::strided(dtype, &shape, &strides, tensor.bytes())?.to_tensor()?)
        }
        _ => Err("the array's header does not give its order".into()),
    }
}

fn read_header(file: &mut dyn Read) -> Result<String, Malformed> {
    let mut take = |len: usize| {
        let mut bytes = vec![0; len];
        file.read_exact(&mut bytes).map_err(|cause| format!("the array's header is cut short ({cause})"))?;
        Ok::<_, Malformed>(bytes)
    };
    let start = take(MAGIC.len() + 2)?;
    let length_bytes = match start.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        Some([major, _]) => return Err(format!("version {major} of the .npy format is not supported").into()),
        _ => return Err("this is not a NumPy array".into()),
    };
    let len = take(length_bytes)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    if len > MAX_HEADER_BYTES {
        return Err(format!("the array's header has {len} bytes, and the limit is {MAX_HEADER_BYTES}").into());
    }
    Ok(String::from_utf8_lossy(&take(len)?).replace('"', "'"))
}

/// The header from the value of `key` on.
fn field<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    Some(header.split_once(&format!("'{key}'"))?.1.trim_start().strip_prefix(':')?.trim_start())
}

fn quoted(text: &str) -> Option<&str> {
    Some(text.strip_prefix('\'')?.split_once('\'')?.0)
}

fn tuple(text: &str) -> Option<Vec<usize>> {
    let items = text.strip_prefix('(')?.split_once(')')?.0.trim();
    // Python 2 wrote long integers with an `L`.
    items.split_terminator(',').map(|item| item.trim().trim_end_matches('L').parse().ok()).collect()
}

pub(super) fn write(tensor: &Tensor, out: &mut dyn Write) -> Result<(), Malformed> {
    let tensor = if tensor.dtype() == DType::BF16 { &tensor.cast(DType::F32)? } else { tensor };
    let (code, _) =
        CODES.iter().find(|(_, dtype)| *dtype == tensor.dtype()).ok_or("NumPy lacks the dtype")?;
    let order = if tensor.dtype().size_bytes() == 1 { '|' } else { '<' };
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // The format asks that the data start on a multiple of 64 bytes.
    let before = MAGIC.len() + 4;
    let len = (before + header.len() + 1).next_multiple_of(64) - before;
    out.write_all(&[MAGIC, &[1, 0], &u16::try_from(len)?.to_le_bytes()].concat())?;
    writeln!(out, "{header:0$}", len - 1)?;
    Ok(out.write_all(tensor.bytes())?)
}
