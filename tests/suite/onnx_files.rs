//! Writes small ONNX files, field by field, with the numbers that `onnx.proto` gives them.

/// The element types of `TensorProto`.
pub const FLOAT: u64 = 1;
pub const INT64: u64 = 7;

fn varint(value: u64) -> Vec<u8> {
    let groups = (value.max(1).ilog2() / 7 + 1) as usize;
    (0..groups).map(|at| (value >> (7 * at)) as u8 & 0x7f | if at + 1 < groups { 0x80 } else { 0 }).collect()
}

/// A field that holds an integer.
pub fn number(field: u64, value: u64) -> Vec<u8> {
    [varint(field << 3), varint(value)].concat()
}

/// A field that holds an `f32`.
pub fn float(field: u64, value: f32) -> Vec<u8> {
    [varint(field << 3 | 5), value.to_le_bytes().into()].concat()
}

/// A field that holds text, bytes or a message.
pub fn bytes(field: u64, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&varint(field << 3 | 2), &varint(value.as_ref().len() as u64), value.as_ref()].concat()
}

/// A model of opset 20 whose graph has these parts.
pub fn model(parts: &[Vec<u8>]) -> Vec<u8> {
    let property = [bytes(1, "licence"), bytes(2, "MIT")].concat();
    [number(1, 9), bytes(7, parts.concat()), bytes(8, number(2, 20)), bytes(14, property)].concat()
}

/// A node, named after its one output, with attributes that are integers or lists of them.
pub fn node(op: &str, inputs: &[&str], output: &str, attributes: &[(&str, &[i64])]) -> Vec<u8> {
    let attribute = |&(name, values): &(&str, &[i64])| {
        let (field, kind) = if values.len() == 1 { (3, 2) } else { (8, 7) };
        let values = values.iter().flat_map(|&value| number(field, value as u64)).collect();
        bytes(5, [bytes(1, name), values, number(20, kind)].concat())
    };
    node_with(op, inputs, output, &attributes.iter().map(attribute).collect::<Vec<_>>())
}

/// As [`node`], with attributes that are written already.
pub fn node_with(op: &str, inputs: &[&str], output: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    let inputs = inputs.iter().flat_map(|input| bytes(1, input)).collect();
    bytes(1, [inputs, bytes(2, output), bytes(3, output), bytes(4, op), attributes.concat()].concat())
}

/// An attribute that holds a graph with these parts.
#[cfg(unix)]
pub fn region(name: &str, parts: &[Vec<u8>]) -> Vec<u8> {
    bytes(5, [bytes(1, name), bytes(6, parts.concat()), number(20, 5)].concat())
}

/// An input. An axis that is not a number is a named size.
pub fn input(name: &str, element: u64, shape: &[&str]) -> Vec<u8> {
    let dim = |size: &&str| bytes(1, size.parse().map_or_else(|_| bytes(2, size), |size| number(1, size)));
    let tensor = [number(1, element), bytes(2, shape.iter().flat_map(dim).collect::<Vec<_>>())].concat();
    bytes(11, [bytes(1, name), bytes(2, bytes(1, tensor))].concat())
}

/// An output with no declared type.
pub fn output(name: &str) -> Vec<u8> {
    bytes(12, bytes(1, name))
}

/// An initializer.
pub fn initializer(name: &str, tensor: &tensmith::Tensor) -> Vec<u8> {
    let element = if tensor.dtype().is_float() { FLOAT } else { INT64 };
    let shape = tensor.shape().iter().flat_map(|&size| number(1, size as u64)).collect();
    bytes(5, [shape, number(2, element), bytes(8, name), bytes(9, tensor.bytes())].concat())
}
