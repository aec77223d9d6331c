//! Why a model could not be read or imported, in the names that the model uses.

use std::fmt;

use tensmith_ir::TensorError;

/// Why a model could not be read or imported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ImportError {
    /// A file is not an ONNX model.
    #[error("{file}: {cause}")]
    File { file: String, cause: String },
    /// A file does not fit in memory.
    #[error("there is not enough memory to read {file}\nhelp: free some, or raise the limit")]
    OutOfMemory { file: String },
    /// Bytes of a file could not be read, or given memory.
    #[error(transparent)]
    Data(#[from] TensorError),
    /// A stored tensor is broken, or its external data is.
    #[error("tensor `{name}`: {cause}")]
    Tensor { name: String, cause: String },
    /// The graph as a whole is broken, or the options do not fit it.
    #[error("{0}")]
    Graph(String),
    /// A node's inputs or attributes do not fit its op.
    #[error("node `{node}` ({op}): {cause}")]
    Node { node: String, op: String, cause: String },
    /// Every op of the model that cannot be imported.
    #[error("the model has ops that are not supported:{}\nhelp: docs/onnx.md lists the supported ones", lines(.0))]
    Unsupported(Vec<UnsupportedOp>),
    /// The structure of the graph depends on these inputs: import again with their `values` in
    /// [`input_values`](crate::ImportOptions::input_values) and their `shapes` in
    /// [`input_shapes`](crate::ImportOptions::input_shapes).
    #[error(
        "{place} depends on {}, known only at run time\nhelp: pass the inputs, or fix the model's sizes",
        needs(values, shapes)
    )]
    NeedsInputs { place: String, node: Option<String>, values: Vec<String>, shapes: Vec<String> },
}

impl ImportError {
    /// The name of the node at which the import stopped, if it did at one.
    pub fn node(&self) -> Option<&str> {
        match self {
            ImportError::Node { node, .. } => Some(node),
            ImportError::NeedsInputs { node, .. } => node.as_deref(),
            _ => None,
        }
    }
}

/// An op that cannot be imported, and where the model uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnsupportedOp {
    /// The op's name, after its domain if that is not the default one.
    pub op: String,
    /// How many nodes use it.
    pub count: usize,
    /// The first of them.
    pub node: String,
}

impl fmt::Display for UnsupportedOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            1 => write!(f, "{}: 1 node, `{}`", self.op, self.node),
            count => write!(f, "{}: {count} nodes, such as `{}`", self.op, self.node),
        }
    }
}

fn lines(ops: &[UnsupportedOp]) -> String {
    ops.iter().map(|op| format!("\n  {op}")).collect()
}

fn needs(values: &[String], shapes: &[String]) -> String {
    let values = values.iter().map(|name| format!("the value of `{name}`"));
    values.chain(shapes.iter().map(|name| format!("the shape of `{name}`"))).collect::<Vec<_>>().join(" and ")
}
