//! The `.safetensors` format. Tensors that are read share the file's bytes.

use std::io::Write;
use std::sync::Arc;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tensmith_ir::{DType, SharedBytes, Tensor};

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

pub(super) fn read(file: Arc<dyn SharedBytes>) -> Result<Tensors, Malformed> {
    let (header_bytes, header) = SafeTensors::read_metadata(file.bytes())
        .map_err(|cause| format!("the .safetensors file is cut short or damaged ({cause})"))?;
    let data_start = size_of::<u64>() + header_bytes;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by(|(a, x), (b, y)| (x.data_offsets, a).cmp(&(y.data_offsets, b)));
    let mut tensors = Tensors::new();
    for (name, info) in entries {
        let Some(&(_, dtype)) = DTYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            return Err(format!("`{name}` has the dtype {}, which is not supported", info.dtype).into());
        };
        let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
        tensors.insert(name, Tensor::shared(dtype, &info.shape, file.clone(), range)?);
    }
    Ok(tensors)
}

pub(super) fn write(tensors: &Tensors, out: &mut dyn Write) -> Result<(), Malformed> {
    let mut views = Vec::new();
    for (name, tensor) in tensors.iter() {
        let found = DTYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype());
        let &(stored, _) = found.ok_or("safetensors lacks the dtype")?;
        views.push((name, TensorView::new(stored, tensor.shape().to_vec(), tensor.bytes())?));
    }
    Ok(out.write_all(&safetensors::serialize(views, None)?)?)
}
