//! ONNX's element types, and its stored tensors as weights.
//!
//! Invariant: raw bytes are shared with the file. A type of fewer bits than the IR has is kept as
//! stored, and ops in the graph widen it, so that even then the import reads nothing.

use tensmith_ir::{Builder, DType, Dim, Expr, Scalar, Tensor, TensorError};

use crate::ImportError;
use crate::file::Files;
use crate::proto::{SparseTensorProto, TensorProto};

/// An element type of ONNX.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ElementType {
    Plain(DType),
    /// An integer of 2 or 4 bits, held in the graph as this 8-bit dtype.
    SmallInt {
        bits: u32,
        held_as: DType,
    },
    /// A float of 4 or 8 bits, held in the graph as `f32`.
    SmallFloat(SmallFloat),
}

/// The format of a float of 4 or 8 bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SmallFloat {
    bits: u32,
    fraction_bits: u32,
    bias: i32,
    largest: f64,
    /// What a value beyond `largest` becomes without saturation, and what the codes past it mean.
    overflow: f64,
    /// Whether the code of -0.0 means NaN.
    one_zero: bool,
}

/// Whether a value too large for a small float becomes the largest one.
#[derive(Clone, Copy, PartialEq)]
pub enum Overflow {
    Saturate,
    Escape,
}

impl ElementType {
    /// The type with this number in `TensorProto.DataType`.
    pub fn from_code(code: i64) -> Result<ElementType, String> {
        use DType::*;
        let plain = |dtype| Ok(ElementType::Plain(dtype));
        let int = |bits, held_as| Ok(ElementType::SmallInt { bits, held_as });
        let float = |bits, fraction_bits, bias, largest, overflow, one_zero| {
            Ok(ElementType::SmallFloat(SmallFloat { bits, fraction_bits, bias, largest, overflow, one_zero }))
        };
        match code {
            1..=7 => plain([F32, U8, I8, U16, I16, I32, I64][code as usize - 1]),
            9..=13 => plain([Bool, F16, F64, U32, U64][code as usize - 9]),
            16 => plain(BF16),
            17 => float(8, 3, 7, 448.0, f64::NAN, false),
            18 => float(8, 3, 8, 240.0, f64::NAN, true),
            19 => float(8, 2, 15, 57344.0, f64::INFINITY, false),
            20 => float(8, 2, 16, 57344.0, f64::NAN, true),
            21 => int(4, U8),
            22 => int(4, I8),
            23 => float(4, 1, 1, 6.0, 6.0, false),
            25 => int(2, U8),
            26 => int(2, I8),
            8 => Err("strings are not supported".into()),
            14 | 15 => Err("complex numbers are not supported".into()),
            _ => Err(format!("the element type {code} is not supported")),
        }
    }

    /// The dtype that holds the values in the graph.
    pub fn dtype(self) -> DType {
        match self {
            ElementType::Plain(dtype) | ElementType::SmallInt { held_as: dtype, .. } => dtype,
            ElementType::SmallFloat(_) => DType::F32,
        }
    }

    fn bits(self) -> usize {
        match self {
            ElementType::Plain(dtype) => 8 * dtype.size_bytes(),
            ElementType::SmallInt { bits, .. } | ElementType::SmallFloat(SmallFloat { bits, .. }) => {
                bits as usize
            }
        }
    }

    /// Converts as `Cast` does.
    pub fn convert(self, x: Expr<'_>, overflow: Overflow) -> Expr<'_> {
        match self {
            ElementType::Plain(dtype) => x.cast(dtype),
            ElementType::SmallInt { bits, held_as } => {
                let unused = i64::from(8 - bits);
                (x.cast(DType::I32).cast(held_as) << unused) >> unused
            }
            ElementType::SmallFloat(format) => format.round(x.cast(DType::F32), overflow),
        }
    }

    /// Rounds floats to the nearest value of this type, or to the end of its range.
    pub fn quantize(self, x: Expr<'_>, overflow: Overflow) -> Expr<'_> {
        match self {
            ElementType::SmallInt { bits, held_as } => {
                let least = if held_as.is_signed() { -(1i64 << (bits - 1)) } else { 0 };
                x.round().clamp(least, least + (1 << bits) - 1).cast(held_as)
            }
            // The cast saturates.
            ElementType::Plain(dtype) if dtype.is_integer() => x.round().cast(dtype),
            _ => self.convert(x, overflow),
        }
    }
}

impl SmallFloat {
    fn value(self, code: usize) -> f64 {
        let (negative, magnitude) = (code >> (self.bits - 1) == 1, code % (1 << (self.bits - 1)));
        let (exponent, fraction) = (magnitude >> self.fraction_bits, magnitude % (1 << self.fraction_bits));
        let significand = fraction as f64 / f64::from(1 << self.fraction_bits) + f64::from(exponent > 0);
        let value = match significand * 2f64.powi(exponent.max(1) as i32 - self.bias) {
            0.0 if negative && self.one_zero => f64::NAN,
            value if value <= self.largest => value,
            _ if fraction == 0 => self.overflow,
            _ => f64::NAN,
        };
        if negative { -value } else { value }
    }

    fn round(self, x: Expr<'_>, overflow: Overflow) -> Expr<'_> {
        let bounded = x.clamp(-2.0 * self.largest, 2.0 * self.largest);
        let binade = (bounded.bitcast(DType::I32) & 0x7f80_0000).bitcast(DType::F32);
        let step = binade.maximum(2f64.powi(1 - self.bias)) / f64::from(1 << self.fraction_bits);
        let rounded = (bounded / step).round() * step;
        let beyond = if overflow == Overflow::Saturate { self.largest } else { self.overflow };
        rounded.abs().gt(self.largest).select(rounded.sign() * beyond, rounded)
    }
}

/// A stored tensor as a value of the graph, with the type that it has in the model.
pub fn weight<'g>(
    g: &'g Builder,
    name: &str,
    proto: &TensorProto,
    files: &Files,
) -> Result<(Expr<'g>, ElementType), ImportError> {
    let (tensor, ty) = stored(name, proto, files)?;
    let weight = g.weight(name, tensor);
    let shape: Vec<Dim> = proto.dims.iter().map(|&size| size.into()).collect();
    let codes = || weight.unpack_bits(ty.bits()).slice(0, 0, Dim::product(&shape)).reshape(&shape);
    let values = match ty {
        ElementType::Plain(_) => weight,
        ElementType::SmallInt { .. } => ty.convert(codes(), Overflow::Escape),
        ElementType::SmallFloat(format) => {
            let value = |code| Scalar::from_f64(DType::F32, format.value(code));
            match Tensor::from_fn(DType::F32, &[1 << format.bits], value) {
                Ok(table) => g.weight("float_values", table).take(0, codes().cast(DType::I32)),
                Err(error) => g.fail(error),
            }
        }
    };
    Ok((values, ty))
}

/// A sparse tensor as a dense value of the graph.
pub fn sparse_weight<'g>(
    g: &'g Builder,
    proto: &SparseTensorProto,
    files: &Files,
) -> Result<Expr<'g>, ImportError> {
    let name = &proto.values.name;
    let (values, indices) =
        (weight(g, name, &proto.values, files)?.0, weight(g, name, &proto.indices, files)?.0);
    let zeros = values.scalar_like(0.0).broadcast(proto.dims.iter().copied());
    Ok(match indices.rank() {
        1 => zeros.flatten().scatter(0, indices, values).reshape(zeros.shape()),
        _ => zeros.scatter_nd(indices, values, None),
    })
}

/// The elements as they are stored. Those of a small type are a flat list of bytes.
pub fn stored(name: &str, proto: &TensorProto, files: &Files) -> Result<(Tensor, ElementType), ImportError> {
    let read = || {
        let ty = ElementType::from_code(proto.data_type.into())?;
        let shape: Option<Vec<usize>> = proto.dims.iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.ok_or_else(|| format!("its shape {:?} has a negative size", proto.dims))?;
        let bits = shape.iter().try_fold(ty.bits(), |bits, &size| bits.checked_mul(size));
        let size_bytes =
            bits.ok_or_else(|| format!("the size of its shape {shape:?} overflows"))?.div_ceil(8);
        let (dtype, shape) = match ty {
            ElementType::Plain(dtype) => (dtype, shape),
            _ => (DType::U8, vec![size_bytes]),
        };
        let tensor = match files.locate(proto, size_bytes)? {
            Some((file, range)) => file.tensor(dtype, &shape, range),
            None => Tensor::from_bytes(dtype, &shape, &listed_bytes(proto, dtype)),
        };
        Ok((tensor, ty))
    };
    let broken = |cause: String| ImportError::Tensor { name: name.into(), cause };
    match read().map_err(broken)? {
        (Err(error @ TensorError::WrongLength { .. }), _) => {
            Err(broken(format!("its data does not match its shape: {error}")))
        }
        (tensor, ty) => Ok((tensor?, ty)),
    }
}

fn listed_bytes(proto: &TensorProto, dtype: DType) -> Vec<u8> {
    let size = dtype.size_bytes();
    match dtype {
        DType::F32 => proto.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::F64 => proto.double_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::I64 => proto.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::U32 | DType::U64 => {
            proto.uint64_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect()
        }
        _ => proto.int32_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect(),
    }
}
