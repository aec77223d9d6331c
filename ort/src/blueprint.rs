//! Writes some nodes of ONNX Runtime's graph out as an ONNX model, for tensmith's importer.
//!
//! Invariant: writing copies no weight. Each is a file of external data, whose location is its position.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use prost::Message;
use tensmith::{Model, SharedBytes};

use crate::graph::{Graph, Node};
use crate::proto::{
    AttributeKind, AttributeProto, GraphProto, ModelProto, NodeProto, Opset, TensorProto, declaration,
    external_tensor, inline_tensor,
};
use crate::value::{TensorType, Value};
use crate::{Error, Result};

/// A smaller constant, such as a bias or a shape, is written into the model.
pub const LEAST_WEIGHT_BYTES: usize = 16 << 10;

/// An input of a partition.
#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub ty: TensorType,
}

/// A model that lacks only the declarations of its inputs.
pub struct Blueprint {
    encoded: Vec<u8>,
    weights: Vec<Arc<dyn SharedBytes>>,
}

impl Blueprint {
    pub fn weight_bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.bytes().len()).sum()
    }

    pub fn model(&self, inputs: &[Input]) -> tensmith::Result<Model> {
        let input = inputs.iter().map(|input| declaration(&input.name, Some(&input.ty))).collect();
        let declarations = ModelProto {
            graph: Some(GraphProto { input, ..GraphProto::default() }),
            ..ModelProto::default()
        };
        // Two messages in a row decode as their union.
        let bytes = [&self.encoded[..], &declarations.encode_to_vec()].concat();
        let files =
            self.weights.iter().enumerate().map(|(position, file)| (position.to_string(), file.clone()));
        Model::from_parts(bytes, files)
    }
}

/// A large constant, while ONNX Runtime holds it.
#[derive(Clone, Copy)]
pub struct Weight<'g> {
    pub name: &'g str,
    pub bytes: &'g [u8],
    pub value: Value<'g>,
}

/// A blueprint in the making.
pub struct Draft<'g> {
    /// All but the graph.
    model: ModelProto,
    graph: GraphProto,
    pub weights: Vec<Weight<'g>>,
    /// What the nodes read, and that is neither constant nor theirs.
    pub inputs: Vec<Input>,
    defined: HashSet<&'g str>,
    /// By the name that a node has in the model: the position at which it, or the node around it, was added.
    positions: HashMap<String, usize>,
}

impl<'g> Draft<'g> {
    /// For nodes of `graph`.
    pub fn new(graph: Graph<'g>) -> Result<Draft<'g>> {
        let opsets =
            graph.opsets()?.into_iter().map(|(domain, version)| Opset { domain: domain.into(), version });
        let model = ModelProto {
            ir_version: graph.ir_version()?,
            opset_import: opsets.collect(),
            ..ModelProto::default()
        };
        Ok(Draft {
            model,
            graph: GraphProto::default(),
            weights: Vec::new(),
            inputs: Vec::new(),
            defined: HashSet::new(),
            positions: HashMap::new(),
        })
    }

    /// Adds a node, which comes after those that it depends on.
    pub fn add_node(&mut self, node: Node<'g>) -> Result<()> {
        for value in node.reads()? {
            let name = value.name()?;
            if !self.defined.insert(name) {
                continue;
            }
            if value.is_constant()? {
                let constant = self.constant(value)?;
                self.graph.initializer.push(constant);
            } else {
                let ty = value.tensor_type()?.filter(|ty| crate::value::dtype(ty.element).is_some());
                let ty = ty.ok_or_else(|| Error::Unsupported(cannot_pass("input", name)))?;
                self.inputs.push(Input { name: name.into(), ty });
            }
        }
        for value in node.outputs()?.into_iter().flatten() {
            self.defined.insert(value.name()?);
        }
        let proto = self.node(node)?;
        self.graph.node.push(proto);
        Ok(())
    }

    pub fn add_output(&mut self, name: &str) {
        self.graph.output.push(declaration(name, None));
    }

    /// The position among the added nodes of the one that the importer calls `name`.
    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    /// `weights` has the bytes of each of [`Draft::weights`].
    pub fn finish(&self, weights: Vec<Arc<dyn SharedBytes>>) -> Blueprint {
        let model = ModelProto { graph: Some(self.graph.clone()), ..self.model.clone() };
        Blueprint { encoded: model.encode_to_vec(), weights }
    }

    fn constant(&mut self, value: Value<'g>) -> Result<TensorProto> {
        let (name, tensor) = (value.name()?, value.tensor()?);
        if tensor.bytes.len() < LEAST_WEIGHT_BYTES {
            return Ok(inline_tensor(name, tensor));
        }
        let location = self.weights.len().to_string();
        self.weights.push(Weight { name, bytes: tensor.bytes, value });
        Ok(external_tensor(name, tensor, location))
    }

    fn node(&mut self, node: Node<'g>) -> Result<NodeProto> {
        let name = self.unique_name(node.label()?);
        let mut attribute = Vec::new();
        for given in node.attributes()? {
            attribute.extend(given.proto()?);
        }
        for (name, graph) in node.subgraphs()? {
            let g = Some(Box::new(self.subgraph(name, graph)?));
            let kind = AttributeKind::Graph as i32;
            attribute.push(AttributeProto { name: name.into(), g, kind, ..AttributeProto::default() });
        }
        Ok(NodeProto {
            input: names(node.inputs()?)?,
            output: names(node.outputs()?)?,
            op_type: node.op()?.into(),
            domain: node.domain()?.into(),
            name,
            attribute,
            ..NodeProto::default()
        })
    }

    /// Names are unique only within one graph, but an error must tell which node it is about.
    fn unique_name(&mut self, label: &str) -> String {
        let mut name = label.to_owned();
        while self.positions.contains_key(&name) {
            name = format!("{name}#{}", self.positions.len());
        }
        self.positions.insert(name.clone(), self.graph.node.len());
        name
    }

    fn subgraph(&mut self, name: &str, graph: Graph<'g>) -> Result<GraphProto> {
        let declare = |value: Value<'g>| Ok(declaration(value.name()?, value.tensor_type()?.as_ref()));
        let mut proto = GraphProto { name: name.into(), ..GraphProto::default() };
        for input in graph.inputs()? {
            // Old versions of ONNX list the initializers among the inputs.
            if !input.is_constant()? {
                proto.input.push(declare(input)?);
            }
        }
        proto.output = graph.outputs()?.into_iter().map(declare).collect::<Result<_>>()?;
        for initializer in graph.initializers()? {
            proto.initializer.push(self.constant(initializer)?);
        }
        for node in graph.nodes()? {
            proto.node.push(self.node(node)?);
        }
        Ok(proto)
    }
}

fn names(values: Vec<Option<Value<'_>>>) -> Result<Vec<String>> {
    values.into_iter().map(|value| Ok(value.map_or(Ok(""), Value::name)?.into())).collect()
}

/// Why a node cannot be at the edge of a partition.
pub fn cannot_pass(role: &str, name: &str) -> String {
    format!("its {role} `{name}` is not a tensor of bools or of numbers of 8 to 64 bits")
}
