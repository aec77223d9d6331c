//! Writes ONNX Runtime's tensors and types as the messages of `onnx.proto`.

pub use tensmith_onnx::proto::*;

use crate::value::{self, Size, Tensor};

/// The value of `TensorProto.data_location` for elements that are in a file.
const EXTERNAL: i32 = 1;

pub fn inline_tensor(name: &str, tensor: Tensor<'_>) -> TensorProto {
    TensorProto { raw_data: tensor.bytes.to_vec().into(), ..without_data(name, tensor) }
}

/// Its elements are all of the file at `location`.
pub fn external_tensor(name: &str, tensor: Tensor<'_>, location: String) -> TensorProto {
    let external_data = vec![Entry { key: "location".into(), value: location }];
    TensorProto { external_data, data_location: EXTERNAL, ..without_data(name, tensor) }
}

fn without_data(name: &str, tensor: Tensor<'_>) -> TensorProto {
    let (dims, data_type) = (tensor.shape.to_vec(), tensor.element);
    TensorProto { dims, data_type, name: name.into(), ..TensorProto::default() }
}

pub fn declaration(name: &str, ty: Option<&value::TensorType>) -> ValueInfoProto {
    let dimension = |size: &Size| match size {
        Size::Fixed(size) => Dimension { dim_value: Some(*size as i64), ..Dimension::default() },
        Size::Named(name) => Dimension { dim_param: name.clone(), ..Dimension::default() },
        Size::Unknown => Dimension::default(),
    };
    let ty = ty.map(|ty| {
        let shape = ty.shape.as_ref().map(|shape| ShapeProto { dim: shape.iter().map(dimension).collect() });
        TypeProto { tensor_type: Some(TensorType { elem_type: ty.element, shape }), ..TypeProto::default() }
    });
    ValueInfoProto { name: name.into(), ty }
}
