//! ONNX Runtime's graphs and nodes, behind safe handles.
//!
//! Invariant: a handle's pointer, and whatever ONNX Runtime gives out for it, is valid for `'g`. That is the
//! call in which the plugin was shown the graph.

use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::null;

use crate::Result;
use crate::abi::{OrtGraph, OrtNode};
use crate::api::{Api, text};
use crate::attributes::Attribute;
use crate::value::Value;

/// Something of ONNX Runtime's that is part of a graph.
pub struct Handle<'g, T> {
    pub api: Api,
    raw: *const T,
    graph: PhantomData<&'g OrtGraph>,
}

pub type Graph<'g> = Handle<'g, OrtGraph>;
pub type Node<'g> = Handle<'g, OrtNode>;

impl<T> Clone for Handle<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<'_, T> {}

impl<T> Handle<'_, T> {
    /// # Safety
    /// `raw` came from `api`, and is valid for as long as the result is used.
    pub unsafe fn new(api: Api, raw: *const T) -> Self {
        Handle { api, raw, graph: PhantomData }
    }

    pub fn raw(self) -> *const T {
        self.raw
    }
}

/// The result of a getter of the C API.
macro_rules! get {
    ($handle:expr, $getter:ident) => {{
        let (api, raw) = ($handle.api, $handle.raw());
        // SAFETY: the handle is valid, and the getter writes a number or a pointer.
        unsafe { api.get(|out| api.$getter(raw, out)) }
    }};
}
pub(crate) use get;

/// The string that a getter gives.
macro_rules! get_text {
    ($handle:expr, $getter:ident) => {
        // SAFETY: the string is part of the graph.
        crate::graph::get!($handle, $getter).and_then(|name| unsafe { crate::api::text::<'g>(name) })
    };
}
pub(crate) use get_text;

/// The handles in a list. A node has a hole where it leaves an input or an output out.
macro_rules! list {
    ($handle:expr, $count:ident, $fill:ident) => {{
        let (api, raw) = ($handle.api, $handle.raw());
        // SAFETY: the handle is valid, and what is listed is part of the same graph.
        unsafe {
            let items = api.list(|out| api.$count(raw, out), |out, count| api.$fill(raw, out, count))?;
            items.into_iter().map(move |item| (!item.is_null()).then(|| Handle::new(api, item)))
        }
    }};
}

impl<'g> Graph<'g> {
    pub fn ir_version(self) -> Result<i64> {
        get!(self, Graph_GetOnnxIRVersion)
    }

    /// Empty for a model that was given as bytes.
    pub fn model_path(self) -> Result<PathBuf> {
        // SAFETY: the path is part of the graph.
        get!(self, Graph_GetModelPath).map(|path| unsafe { crate::system::path(path) })
    }

    /// The version of each domain.
    pub fn opsets(self) -> Result<Vec<(&'g str, i64)>> {
        let count = get!(self, Graph_GetNumOperatorSets)?;
        let (mut domains, mut versions) = (vec![null(); count], vec![0; count]);
        // SAFETY: both lists have room for `count`, and the names are part of the graph.
        unsafe {
            let status =
                self.api.Graph_GetOperatorSets(self.raw, domains.as_mut_ptr(), versions.as_mut_ptr(), count);
            self.api.check(status)?;
            domains.into_iter().zip(versions).map(|(domain, version)| Ok((text(domain)?, version))).collect()
        }
    }

    /// Whether this is the body of a loop, a branch or the like.
    pub fn is_nested(self) -> Result<bool> {
        Ok(!get!(self, Graph_GetParentNode)?.is_null())
    }

    /// In an order in which they can run.
    pub fn nodes(self) -> Result<Vec<Node<'g>>> {
        Ok(list!(self, Graph_GetNumNodes, Graph_GetNodes).flatten().collect())
    }

    pub fn inputs(self) -> Result<Vec<Value<'g>>> {
        Ok(list!(self, Graph_GetNumInputs, Graph_GetInputs).flatten().collect())
    }

    pub fn outputs(self) -> Result<Vec<Value<'g>>> {
        Ok(list!(self, Graph_GetNumOutputs, Graph_GetOutputs).flatten().collect())
    }

    pub fn initializers(self) -> Result<Vec<Value<'g>>> {
        Ok(list!(self, Graph_GetNumInitializers, Graph_GetInitializers).flatten().collect())
    }
}

impl<'g> Node<'g> {
    /// The node's name, or that of its first output if it has none.
    pub fn label(self) -> Result<&'g str> {
        match get_text!(self, Node_GetName)? {
            "" => self.outputs()?.into_iter().flatten().next().map_or(self.op(), Value::name),
            name => Ok(name),
        }
    }

    pub fn op(self) -> Result<&'g str> {
        get_text!(self, Node_GetOperatorType)
    }

    /// Empty for the default one.
    pub fn domain(self) -> Result<&'g str> {
        get_text!(self, Node_GetDomain).map(|domain| if domain == "ai.onnx" { "" } else { domain })
    }

    /// The op after its domain, as in `ai.onnx.ml.Scaler`.
    pub fn full_op(self) -> Result<String> {
        Ok(match self.domain()? {
            "" => self.op()?.into(),
            domain => format!("{domain}.{}", self.op()?),
        })
    }

    /// The provider that has the node already. It is empty if none does.
    pub fn provider(self) -> Result<&'g str> {
        get_text!(self, Node_GetEpName)
    }

    pub fn inputs(self) -> Result<Vec<Option<Value<'g>>>> {
        Ok(list!(self, Node_GetNumInputs, Node_GetInputs).collect())
    }

    pub fn outputs(self) -> Result<Vec<Option<Value<'g>>>> {
        Ok(list!(self, Node_GetNumOutputs, Node_GetOutputs).collect())
    }

    /// What the node's subgraphs read from around them.
    pub fn captures(self) -> Result<Vec<Value<'g>>> {
        Ok(list!(self, Node_GetNumImplicitInputs, Node_GetImplicitInputs).flatten().collect())
    }

    /// The inputs and the captures.
    pub fn reads(self) -> Result<Vec<Value<'g>>> {
        Ok(self.inputs()?.into_iter().flatten().chain(self.captures()?).collect())
    }

    pub fn attributes(self) -> Result<Vec<Attribute<'g>>> {
        Ok(list!(self, Node_GetNumAttributes, Node_GetAttributes).flatten().collect())
    }

    /// Each with the name of its attribute.
    pub fn subgraphs(self) -> Result<Vec<(&'g str, Graph<'g>)>> {
        let count = get!(self, Node_GetNumSubgraphs)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let (mut graphs, mut names) = (vec![null(); count], vec![null(); count]);
        // SAFETY: both lists have room for `count`, and what they get is part of the graph.
        unsafe {
            self.api.check(self.api.Node_GetSubgraphs(
                self.raw,
                graphs.as_mut_ptr(),
                count,
                names.as_mut_ptr(),
            ))?;
            let named = names.into_iter().zip(graphs);
            named.map(|(name, graph)| Ok((text(name)?, Handle::new(self.api, graph)))).collect()
        }
    }
}
