//! The values of ONNX Runtime's graphs, and the tensors that it holds.

use std::path::PathBuf;
use std::ptr::null;

use tensmith::DType;

use crate::abi::{self, OrtValue, OrtValueInfo};
use crate::api::{Api, items, text};
use crate::graph::{Handle, get, get_text};
use crate::{Error, Result};

pub type Value<'g> = Handle<'g, OrtValueInfo>;

/// What is known of a tensor before any run.
#[derive(Clone, Debug)]
pub struct TensorType {
    /// Its number in ONNX.
    pub element: i32,
    /// `None` if the rank is unknown.
    pub shape: Option<Vec<Size>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Size {
    Fixed(usize),
    Named(String),
    Unknown,
}

/// The dtype of the tensors that can pass between ONNX Runtime and tensmith, by its number in ONNX.
pub fn dtype(element: i32) -> Option<DType> {
    Some(match element {
        1 => DType::F32,
        2 => DType::U8,
        3 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        12 => DType::U32,
        13 => DType::U64,
        16 => DType::BF16,
        _ => return None,
    })
}

impl<'g> Value<'g> {
    pub fn name(self) -> Result<&'g str> {
        get_text!(self, GetValueInfoName)
    }

    /// Whether this is an initializer that no run can override.
    pub fn is_constant(self) -> Result<bool> {
        get!(self, ValueInfo_IsConstantInitializer)
    }

    /// The elements of an initializer.
    pub fn tensor(self) -> Result<Tensor<'g>> {
        let value = get!(self, ValueInfo_GetInitializerValue)?;
        // SAFETY: the graph holds the value.
        unsafe { Tensor::of(self.api, value) }
    }

    /// Where an initializer's elements are, if in a file of external data: its path from the model's folder,
    /// and an offset.
    pub fn external_data(self) -> Result<Option<(PathBuf, i64)>> {
        let (api, info) = (self.api, get!(self, ValueInfo_GetExternalInitializerInfo)?);
        if info.is_null() {
            return Ok(None);
        }
        // SAFETY: `info` is new, and is released only after its path has been copied.
        unsafe {
            let path = crate::system::path(api.ExternalInitializerInfo_GetFilePath(info));
            let offset = api.ExternalInitializerInfo_GetFileOffset(info);
            api.ReleaseExternalInitializerInfo(info);
            Ok(Some((path, offset)))
        }
    }

    /// `None` for a sequence, a map, an optional, or a value whose type is unknown.
    pub fn tensor_type(self) -> Result<Option<TensorType>> {
        let api = self.api;
        let ty = get!(self, GetValueInfoTypeInfo)?;
        // SAFETY: the type and its names are part of the graph, and each list has room for `rank`.
        unsafe {
            if ty.is_null() || api.get(|out| api.GetOnnxTypeFromTypeInfo(ty, out))? != abi::ONNX_TYPE_TENSOR {
                return Ok(None);
            }
            let tensor = api.get(|out| api.CastTypeInfoToTensorInfo(ty, out))?;
            let element = api.get(|out| api.GetTensorElementType(tensor, out))?;
            if !api.TensorTypeAndShape_HasShape(tensor) {
                return Ok(Some(TensorType { element, shape: None }));
            }
            let rank = api.get(|out| api.GetDimensionsCount(tensor, out))?;
            let (mut sizes, mut names) = (vec![-1; rank], vec![null(); rank]);
            api.check(api.GetDimensions(tensor, sizes.as_mut_ptr(), rank))?;
            api.check(api.GetSymbolicDimensions(tensor, names.as_mut_ptr(), rank))?;
            let shape = sizes.into_iter().zip(names).map(|(size, name)| Ok(Size::new(size, text(name)?)));
            Ok(Some(TensorType { element, shape: Some(shape.collect::<Result<_>>()?) }))
        }
    }

    /// The dtype, if this is a tensor that can pass between ONNX Runtime and tensmith.
    pub fn dtype(self) -> Result<Option<DType>> {
        Ok(self.tensor_type()?.and_then(|ty| dtype(ty.element)))
    }
}

impl Size {
    fn new(size: i64, name: &str) -> Size {
        match (usize::try_from(size), name) {
            (Ok(size), _) => Size::Fixed(size),
            // Exporters write these for "anything", so two of them need not be equal.
            (Err(_), "" | "?" | "*" | "-1" | "None") => Size::Unknown,
            (Err(_), name) => Size::Named(name.into()),
        }
    }
}

/// A row-major tensor in ONNX Runtime's memory.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub element: i32,
    pub shape: &'a [i64],
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    /// # Safety
    /// `value` is null, or came from `api`, is on the host and stays as it is for `'a`.
    pub unsafe fn of(api: Api, value: *const OrtValue) -> Result<Tensor<'a>> {
        if value.is_null() {
            return Err(Error::Unsupported("a tensor has no value".into()));
        }
        let (mut element, mut shape, mut rank) = (0, null(), 0);
        // SAFETY: this is the caller's promise. The shape and the elements belong to the value.
        unsafe {
            api.check(api.GetTensorElementTypeAndShapeDataReference(
                value,
                &mut element,
                &mut shape,
                &mut rank,
            ))?;
            if element == abi::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING {
                return Err(Error::Unsupported("strings are not supported".into()));
            }
            let size_bytes = api.get(|out| api.GetTensorSizeInBytes(value, out))?;
            let data = api.get(|out| api.GetTensorData(value, out))?;
            Ok(Tensor { element, shape: items(shape, rank), bytes: items(data.cast(), size_bytes) })
        }
    }
}
