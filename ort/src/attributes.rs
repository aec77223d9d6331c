//! Reads a node's attributes back into ONNX's form.

use std::ptr::null_mut;

use crate::abi::{self, OrtOpAttr, OrtOpAttrType};
use crate::graph::{Handle, get, get_text};
use crate::proto::{AttributeKind, AttributeProto, TensorProto, inline_tensor};
use crate::value::Tensor;
use crate::{Error, Result};

pub type Attribute<'g> = Handle<'g, OrtOpAttr>;

impl<'g> Attribute<'g> {
    /// `None` for a subgraph, which only the node can give.
    pub fn proto(self) -> Result<Option<AttributeProto>> {
        let name = get_text!(self, OpAttr_GetName)?;
        let unsupported =
            || Error::Unsupported(format!("the type of its attribute `{name}` is not supported"));
        let ty = get!(self, OpAttr_GetType).map_err(|_| unsupported())?;
        let mut proto = AttributeProto { name: name.into(), ..AttributeProto::default() };
        let kind = match ty {
            abi::ORT_OP_ATTR_GRAPH => return Ok(None),
            abi::ORT_OP_ATTR_INT => {
                proto.i = self.read(ty)?.pop().ok_or_else(unsupported)?;
                AttributeKind::Int
            }
            abi::ORT_OP_ATTR_FLOAT => {
                proto.f = Some(self.read(ty)?.pop().ok_or_else(unsupported)?);
                AttributeKind::Float
            }
            abi::ORT_OP_ATTR_INTS => {
                proto.ints = self.read(ty)?;
                AttributeKind::Ints
            }
            abi::ORT_OP_ATTR_FLOATS => {
                proto.floats = self.read(ty)?;
                AttributeKind::Floats
            }
            abi::ORT_OP_ATTR_STRING => {
                proto.s = self.read(ty)?;
                // Some versions add a terminator.
                proto.s.pop_if(|last| *last == 0);
                AttributeKind::String
            }
            abi::ORT_OP_ATTR_STRINGS => {
                let bytes: Vec<u8> = self.read(ty)?;
                let terminated = bytes.split_inclusive(|&byte| byte == 0);
                proto.strings =
                    terminated.map(|text| text.strip_suffix(&[0]).unwrap_or(text).to_vec()).collect();
                AttributeKind::Strings
            }
            abi::ORT_OP_ATTR_TENSOR => {
                proto.t = Some(Box::new(self.tensor()?));
                AttributeKind::Tensor
            }
            _ => return Err(unsupported()),
        };
        Ok(Some(AttributeProto { kind: kind as i32, ..proto }))
    }

    /// `T` is the number that attributes of the type `ty` are made of.
    fn read<T: Copy + Default>(self, ty: OrtOpAttrType) -> Result<Vec<T>> {
        let (api, mut size_bytes) = (self.api, 0);
        // SAFETY: each call writes no more than the size that it is given.
        unsafe {
            // With no room this fails, but tells how much is needed.
            let _ = api.check(api.ReadOpAttr(self.raw(), ty, null_mut(), 0, &mut size_bytes));
            let mut items = vec![T::default(); size_bytes.div_ceil(size_of::<T>())];
            if !items.is_empty() {
                api.check(api.ReadOpAttr(
                    self.raw(),
                    ty,
                    items.as_mut_ptr().cast(),
                    size_bytes,
                    &mut size_bytes,
                ))?;
            }
            Ok(items)
        }
    }

    fn tensor(self) -> Result<TensorProto> {
        let value = get!(self, OpAttr_GetTensorAttributeAsOrtValue)?;
        // SAFETY: the value is new, and is released only after it has been copied.
        unsafe {
            let copy = Tensor::of(self.api, value).map(|tensor| inline_tensor("", tensor));
            self.api.ReleaseValue(value);
            copy
        }
    }
}
