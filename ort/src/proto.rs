//! The messages of `onnx.proto` that a partition is written in.

use prost::Message;

use crate::value::{Size, Tensor, TensorType};

#[derive(Message)]
pub struct ModelProto {
    #[prost(int64, tag = 1)]
    pub ir_version: i64,
    #[prost(message, required, tag = 7)]
    pub graph: GraphProto,
    #[prost(message, repeated, tag = 8)]
    pub opset_import: Vec<Opset>,
}

#[derive(Message)]
pub struct Opset {
    #[prost(string, tag = 1)]
    pub domain: String,
    #[prost(int64, tag = 2)]
    pub version: i64,
}

#[derive(Message)]
pub struct GraphProto {
    #[prost(message, repeated, tag = 1)]
    pub node: Vec<NodeProto>,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, repeated, tag = 5)]
    pub initializer: Vec<TensorProto>,
    #[prost(message, repeated, tag = 11)]
    pub input: Vec<ValueInfoProto>,
    #[prost(message, repeated, tag = 12)]
    pub output: Vec<ValueInfoProto>,
}

#[derive(Message)]
pub struct NodeProto {
    #[prost(string, repeated, tag = 1)]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = 2)]
    pub output: Vec<String>,
    #[prost(string, tag = 3)]
    pub name: String,
    #[prost(string, tag = 4)]
    pub op_type: String,
    #[prost(message, repeated, tag = 5)]
    pub attribute: Vec<AttributeProto>,
    #[prost(string, tag = 7)]
    pub domain: String,
}

#[derive(Message)]
pub struct AttributeProto {
    #[prost(string, tag = 1)]
    pub name: String,
    /// Optional, since a field that equals its default is not written, and -0.0 equals 0.0.
    #[prost(float, optional, tag = 2)]
    pub f: Option<f32>,
    #[prost(int64, tag = 3)]
    pub i: i64,
    #[prost(bytes = "vec", tag = 4)]
    pub s: Vec<u8>,
    #[prost(message, optional, tag = 5)]
    pub t: Option<TensorProto>,
    #[prost(message, optional, tag = 6)]
    pub g: Option<GraphProto>,
    #[prost(float, repeated, tag = 7)]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = 8)]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = 9)]
    pub strings: Vec<Vec<u8>>,
    /// An [`AttributeKind`].
    #[prost(int32, tag = 20)]
    pub kind: i32,
}

pub enum AttributeKind {
    Float = 1,
    Int = 2,
    String = 3,
    Tensor = 4,
    Graph = 5,
    Floats = 6,
    Ints = 7,
    Strings = 8,
}

#[derive(Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = 1)]
    dims: Vec<i64>,
    #[prost(int32, tag = 2)]
    data_type: i32,
    #[prost(string, tag = 8)]
    name: String,
    #[prost(bytes = "vec", tag = 9)]
    raw_data: Vec<u8>,
    #[prost(message, repeated, tag = 13)]
    external_data: Vec<Entry>,
    #[prost(bool, tag = 14)]
    is_external: bool,
}

#[derive(Message)]
struct Entry {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(string, tag = 2)]
    value: String,
}

impl TensorProto {
    pub fn inline(name: &str, tensor: Tensor<'_>) -> TensorProto {
        TensorProto { raw_data: tensor.bytes.to_vec(), ..TensorProto::without_data(name, tensor) }
    }

    /// Its elements are all of the file at `location`.
    pub fn external(name: &str, tensor: Tensor<'_>, location: String) -> TensorProto {
        let external_data = vec![Entry { key: "location".into(), value: location }];
        TensorProto { external_data, is_external: true, ..TensorProto::without_data(name, tensor) }
    }

    fn without_data(name: &str, tensor: Tensor<'_>) -> TensorProto {
        let (dims, data_type) = (tensor.shape.to_vec(), tensor.element);
        TensorProto { dims, data_type, name: name.into(), ..TensorProto::default() }
    }
}

#[derive(Message)]
pub struct ValueInfoProto {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, optional, tag = 2)]
    ty: Option<TypeProto>,
}

#[derive(Message)]
struct TypeProto {
    #[prost(message, required, tag = 1)]
    tensor_type: TensorTypeProto,
}

#[derive(Message)]
struct TensorTypeProto {
    #[prost(int32, tag = 1)]
    elem_type: i32,
    #[prost(message, optional, tag = 2)]
    shape: Option<ShapeProto>,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(message, repeated, tag = 1)]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(uint64, optional, tag = 1)]
    dim_value: Option<u64>,
    #[prost(string, tag = 2)]
    dim_param: String,
}

impl ValueInfoProto {
    pub fn new(name: &str, ty: Option<&TensorType>) -> ValueInfoProto {
        let dimension = |size: &Size| match size {
            Size::Fixed(size) => Dimension { dim_value: Some(*size as u64), ..Dimension::default() },
            Size::Named(name) => Dimension { dim_param: name.clone(), ..Dimension::default() },
            Size::Unknown => Dimension::default(),
        };
        let ty = ty.map(|ty| {
            let shape =
                ty.shape.as_ref().map(|shape| ShapeProto { dim: shape.iter().map(dimension).collect() });
            TypeProto { tensor_type: TensorTypeProto { elem_type: ty.element, shape } }
        });
        ValueInfoProto { name: name.into(), ty }
    }
}
