//! Reads ONNX models and turns them into tensmith graphs.
//!
//! A [`Model`] is parsed once and can be imported many times, with other sizes, other outputs, or
//! the values of inputs that set shapes.
//!
//! Invariant: an import means what the model meant in its opset, or it fails. An attribute that no
//! code read is an error, and the bytes of large weights are neither read nor copied.

mod error;
mod file;
mod import;
mod ops;
pub mod proto;
mod signature;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

pub use error::{ImportError, UnsupportedOp};
pub use file::{FileContents, Loading, Unchanging, external_files};
pub use ops::{SupportedOp, supported_ops};
use tensmith_ir::{DType, Dim, Graph, SharedBytes, Tensor, TensorError};

/// The newest opset of the default domain whose ops are known.
pub const NEWEST_OPSET: i64 = 29;
/// The oldest opset of the default domain that is imported in full.
pub const OLDEST_OPSET: i64 = 7;

/// The input that a graph with random ops has besides the model's own: two `u64`s, which must differ from run
/// to run. The first is the key of the ops that have no `seed`, and the second of those that have one.
pub const RANDOM_KEYS: &str = "<random keys>";

/// A parsed ONNX model.
pub struct Model {
    graph: proto::GraphProto,
    /// All but the graph.
    proto: proto::ModelProto,
    files: file::Files,
    inputs: Vec<ValueInfo>,
    outputs: Vec<ValueInfo>,
    metadata: Vec<(String, String)>,
}

/// An input or an output, as the model declares it. For an output this is only a hint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// The name that a run knows it by.
    pub name: String,
    /// The element type, unless it is missing or not one of tensmith's.
    pub dtype: Option<DType>,
    /// The shape, if the rank is declared. An axis with neither size nor name is named `{name}_{axis}`.
    pub shape: Option<Vec<Dim>>,
    /// The value that an input has when it is left out: an initializer of the same name.
    pub default: Option<Tensor>,
}

/// What one import is specialised on. The default imports the model as it is declared.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImportOptions {
    /// Named sizes that become constants.
    pub fixed_dims: BTreeMap<String, i64>,
    /// The greatest values of named sizes.
    pub dim_maxima: BTreeMap<String, i64>,
    /// Concrete shapes of inputs, which replace the declared ones.
    pub input_shapes: BTreeMap<String, Vec<usize>>,
    /// Inputs that become constants. They are left out of the graph's signature.
    pub input_values: BTreeMap<String, Tensor>,
    /// The inputs with a [default](ValueInfo::default) that runs will pass. The others become constants.
    pub given_defaults: BTreeSet<String>,
    /// The values to compute, by name, or `None` for the model's outputs. Interior values can be named too.
    pub outputs: Option<Vec<String>>,
    /// Whether an `If` on an input asks for that input's value, so that only one branch is imported.
    pub inlines_switches: bool,
    /// Whether activations are rounded to bytes where a product's `accuracy_level` allows it.
    pub rounds_activations: bool,
    /// The inputs that hold only what earlier runs gave for them.
    pub carried_inputs: BTreeSet<String>,
    /// Whether a size that is 1 in a run broadcasts in it. Otherwise sizes that meet must be equal.
    pub broadcasts_at_run_time: bool,
    /// The [guesses](Imported::guesses) to make the other way.
    pub wrong_guesses: BTreeSet<String>,
}

/// The result of an import.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The verified graph. It takes every input that did not become a constant, in the model's order.
    pub graph: Graph,
    /// What the user should know, although the import went on.
    pub warnings: Vec<String>,
    /// The `node` of each of the graph's checks that tests a guess about a size, and not a need of the model.
    pub guesses: Vec<String>,
}

impl Model {
    /// Opens a model file, and the files of external data beside it.
    pub fn open(path: impl AsRef<Path>, loading: Loading) -> Result<Model, ImportError> {
        let (proto, files) = file::open(path.as_ref(), loading)?;
        signature::describe(proto, files)
    }

    /// Parses a model that is in memory and has no external data. Its weights keep `bytes` alive.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Model, ImportError> {
        let (proto, files) = file::parse(bytes)?;
        signature::describe(proto, files)
    }

    /// As [`Model::from_bytes`], with the contents of each file of external data by its location.
    pub fn from_parts(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        external: impl IntoIterator<Item = (String, Arc<dyn SharedBytes>)>,
    ) -> Result<Model, ImportError> {
        let (proto, mut files) = file::parse(bytes)?;
        files.add_external(external);
        signature::describe(proto, files)
    }

    /// The inputs, those with a default included.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.inputs
    }

    /// The outputs.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.outputs
    }

    /// `producer`, `ir_version`, `opset` and the like, then the model's own `metadata_props`.
    pub fn metadata(&self) -> &[(String, String)] {
        &self.metadata
    }

    /// The locations of the files of external data.
    pub fn external_files(&self) -> impl Iterator<Item = &str> {
        self.files.locations()
    }

    /// The bytes of each file by location, after those of the main file, whose location is empty.
    pub fn files(&self) -> Result<Vec<(&str, Tensor)>, TensorError> {
        self.files.contents()
    }

    /// Builds the model's graph.
    ///
    /// On [`ImportError::NeedsInputs`], add what it names to the options and import again. That may
    /// ask for more, but never for anything that was given.
    pub fn import(&self, options: &ImportOptions) -> Result<Imported, ImportError> {
        import::import_model(self, options)
    }
}
