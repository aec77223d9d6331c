//! The `.safetensors` format. Tensors that are read share the file's bytes.

use std::io::Write;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tensmith_ir::{Arrange, DType};
use tensmith_onnx::FileContents;

use super::Malformed;
use crate::Tensors;

const DTYPES: &[(Dtype, DType)] = &[
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
];

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The file starts with the length of its header.
const LENGTH_BYTES: usize = size_of::<u64>();

pub(super) fn read(file: &FileContents) -> Result<Tensors, Malformed> {
    let (header, data_start) = read_header(file)?;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.arrange_by(|(a, x), (b, y)| (x.data_offsets, a).cmp(&(y.data_offsets, b)));
    let mut tensors = Tensors::new();
    for (name, info) in entries {
        let Some(&(_, dtype)) = DTYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            return Err(format!("`{name}` has the dtype {}, which is not supported", info.dtype).into());
        };
        let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
        tensors.insert(name, file.tensor(dtype, &info.shape, range)?);
    }
    Ok(tensors)
}

/// The header, and where the data starts.
fn read_header(file: &FileContents) -> Result<(Metadata, usize), Malformed> {
    let damaged =
        |cause: &dyn std::fmt::Display| format!("the .safetensors file is cut short or damaged ({cause})");
    let header_bytes = u64::from_le_bytes(file.first_bytes(LENGTH_BYTES)?.bytes().try_into()?);
    if header_bytes > MAX_HEADER_BYTES.min((file.size_bytes() - LENGTH_BYTES) as u64) {
        return Err(damaged(&"its header is too long").into());
    }
    let data_start = LENGTH_BYTES + header_bytes as usize;
    let start = file.first_bytes(data_start)?.loaded()?;
    let header: Metadata =
        serde_json::from_slice(&start.bytes()[LENGTH_BYTES..]).map_err(|cause| damaged(&cause))?;
    if header.data_len() != file.size_bytes() - data_start {
        return Err(damaged(&"its length is not what its header says").into());
    }
    Ok((header, data_start))
}

/// Writes one tensor after another, so that they are not held a second time.
pub(super) fn write(tensors: &Tensors, out: &mut dyn Write) -> Result<(), Malformed> {
    // With the widest elements first, every tensor is aligned.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.arrange_by_key(|(name, tensor)| (std::cmp::Reverse(tensor.dtype().size_bytes()), *name));
    let mut entries = Vec::new();
    let mut offset = 0;
    for &(name, tensor) in &ordered {
        let found = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype());
        let &(dtype, _) = found.ok_or("safetensors lacks the dtype")?;
        let data_offsets = (offset, offset + tensor.size_bytes());
        entries.push((name.to_owned(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets }));
        offset = data_offsets.1;
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    Ok(ordered.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))?)
}
