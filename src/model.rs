//! A tensor program before it is compiled, from any front end.
//!
//! Invariant: a model never changes. Editing one gives another, which shares its weights.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tensmith_ir::dim::Dims;
use tensmith_ir::{Builder, DType, Dim, Graph, SharedBytes, Symbol, Tensor, distinct};
use tensmith_onnx::{ImportError, ImportOptions, Loading, Unchanging};

#[cfg(feature = "download")]
use crate::hub::download_model as download;
use crate::{Error, ErrorKind, Result, Tensors};

/// A tensor program, ready for [`compile`](crate::compile). Cloning is cheap.
#[derive(Clone)]
pub struct Model {
    source: Source,
    /// Applied in order to each graph that `source` gives.
    edits: Vec<Edit>,
    /// The values to import, if not the model's own outputs.
    selected: Option<Vec<String>>,
    inputs: Arc<[ValueInfo]>,
    outputs: Arc<[ValueInfo]>,
}

type Edit = Arc<dyn Fn(&Builder) + Send + Sync>;

#[derive(Clone)]
enum Source {
    Graph(Arc<Graph>),
    Onnx(Arc<tensmith_onnx::Model>),
    /// A graph that the verifier refused.
    Invalid(Error),
}

impl Model {
    /// Opens a `.tir` or ONNX file. A program that is compiled from it does not depend on the file.
    ///
    /// Large weights are read as they are compiled, which keeps the peak of memory low. If their file is
    /// written to before that, compiling fails with [`ErrorKind::Io`].
    ///
    /// With the `download` feature, `hf:OWNER/REPO/FILE` is a file on the Hugging Face Hub.
    pub fn open(path: impl AsRef<Path>) -> Result<Model> {
        Model::load(path.as_ref(), Loading::OnDemand)
    }

    /// As [`Model::open`], but reads the files into memory at once, where they stay beside the packed weights.
    pub fn read(path: impl AsRef<Path>) -> Result<Model> {
        Model::load(path.as_ref(), Loading::Read)
    }

    /// As [`Model::open`], but maps the files. That is the quickest, and processes share the pages of
    /// weights that are not packed, such as embeddings.
    ///
    /// # Safety
    /// Nothing writes to the files or truncates them while the model, or anything made from it, lives.
    /// Otherwise results mix two models, or the process ends with `SIGBUS`.
    #[allow(unsafe_code)]
    pub unsafe fn map(path: impl AsRef<Path>) -> Result<Model> {
        // SAFETY: this is the caller's promise.
        Model::load(path.as_ref(), Loading::Map(unsafe { Unchanging::promise() }))
    }

    fn load(path: &Path, loading: Loading) -> Result<Model> {
        if let Some(address) = path.to_str().and_then(|text| text.strip_prefix("hf:")) {
            return Model::load_file(&download(address)?, loading);
        }
        Model::load_file(path, loading)
    }

    fn load_file(path: &Path, loading: Loading) -> Result<Model> {
        if is_text(path) {
            let text = crate::read_text(path)?;
            return Model::parse_named(&path.display().to_string(), &text);
        }
        if std::fs::metadata(path).map_err(|cause| Error::io("read", path, cause))?.is_dir() {
            return Err(Error::io("read", path, "it is a folder\nhelp: name the .onnx or .tir file in it"));
        }
        Ok(Model::onnx(tensmith_onnx::Model::open(path, loading)?))
    }

    /// An ONNX model that is in memory and has no external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Model> {
        Ok(Model::onnx(tensmith_onnx::Model::from_bytes(bytes)?))
    }

    /// An ONNX model that is in memory, with the contents of each file of its external data by location.
    /// Nothing is copied, and models that are given the same contents share their packed form.
    pub fn from_parts(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        external: impl IntoIterator<Item = (String, Arc<dyn SharedBytes>)>,
    ) -> Result<Model> {
        Ok(Model::onnx(tensmith_onnx::Model::from_parts(bytes, external)?))
    }

    /// A program in the `.tir` text form.
    pub fn parse(text: &str) -> Result<Model> {
        Model::parse_named("<text>", text)
    }

    fn parse_named(file: &str, text: &str) -> Result<Model> {
        let graph = tensmith_ir::text::parse_file(file, text);
        graph.map(Model::verified).map_err(|cause| Error::new(ErrorKind::Model, cause))
    }

    /// The program that `build` writes.
    ///
    /// ```
    /// use tensmith::{DType, Model, dims};
    ///
    /// let model = Model::build(|g| {
    ///     let x = g.input("x", DType::F32, dims!["batch", 4]);
    ///     let w = g.input("w", DType::F32, [4, 8]);
    ///     g.output("y", (x.matmul(w) + 1.0).gelu());
    /// })?;
    /// assert_eq!(model.outputs()[0].to_string(), "y: f32[batch, 8]");
    /// # Ok::<(), tensmith::Error>(())
    /// ```
    #[track_caller]
    pub fn build(build: impl FnOnce(&Builder)) -> Result<Model> {
        let builder = Builder::new();
        build(&builder);
        Ok(Model::verified(builder.finish()?))
    }

    fn verified(graph: Graph) -> Model {
        let (inputs, outputs) = signature(&graph);
        Model { source: Source::Graph(Arc::new(graph)), edits: Vec::new(), selected: None, inputs, outputs }
    }

    fn onnx(model: tensmith_onnx::Model) -> Model {
        let describe = |info: &tensmith_onnx::ValueInfo| ValueInfo {
            name: info.name.clone(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            default: info.default.clone(),
        };
        Model {
            inputs: model.inputs().iter().map(describe).collect(),
            outputs: model.outputs().iter().map(describe).collect(),
            source: Source::Onnx(Arc::new(model)),
            edits: Vec::new(),
            selected: None,
        }
    }

    /// The inputs, as declared. State is not among them.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.inputs
    }

    /// The outputs, as declared. In an ONNX file their types are only hints.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.outputs
    }

    /// An ONNX file's `producer`, `ir_version`, `opset` and the like, then its own properties.
    pub fn metadata(&self) -> &[(String, String)] {
        match &self.source {
            Source::Graph(_) | Source::Invalid(_) => &[],
            Source::Onnx(model) => model.metadata(),
        }
    }

    /// The other files that hold an ONNX model's weights, as paths from the model's folder.
    pub fn external_files(&self) -> Vec<&str> {
        match &self.source {
            Source::Graph(_) | Source::Invalid(_) => Vec::new(),
            Source::Onnx(model) => model.external_files().collect(),
        }
    }

    /// The bytes that an ONNX model was opened from, as `u8`: its main file under the empty name, then
    /// its [external files](Model::external_files). Large ones are [still in the file](Tensor::is_in_file).
    pub fn files(&self) -> Result<Tensors> {
        match &self.source {
            Source::Graph(_) | Source::Invalid(_) => Ok(Tensors::new()),
            Source::Onnx(model) => Ok(model.files()?.into_iter().collect()),
        }
    }

    /// Makes later imports independent of the model's files.
    pub(crate) fn keep_files(&self) -> Result<()> {
        self.files()?.iter().try_for_each(|(_, contents)| Ok(contents.keep()?))
    }

    /// The model that computes only these outputs. Of an ONNX file, interior values can be named too.
    pub fn select_outputs(&self, names: &[&str]) -> Result<Model> {
        let declared = |name: &str| self.outputs.iter().find(|output| output.name == name).cloned();
        let owned: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
        if matches!(self.source, Source::Onnx(_)) && self.edits.is_empty() {
            let untyped =
                |name: &str| ValueInfo { name: name.into(), dtype: None, shape: None, default: None };
            let outputs = names.iter().map(|name| declared(name).unwrap_or_else(|| untyped(name))).collect();
            return Ok(Model { selected: Some(owned), outputs, ..self.clone() });
        }
        if let Some(name) = names.iter().find(|name| declared(name).is_none()) {
            return Err(Error::unknown("output", name, self.outputs.iter().map(ValueInfo::name)));
        }
        self.extend(move |g| {
            let outputs = g.take_outputs();
            for (name, value) in
                owned.iter().filter_map(|name| outputs.iter().find(|output| output.0 == *name))
            {
                g.output(name, *value);
            }
        })
    }

    /// The model with more ops, such as pooling. `edit` goes on from where the model ends, and is called
    /// again whenever the model is compiled. The model's structure must not depend on its inputs' values.
    ///
    /// ```
    /// use tensmith::{Model, ReducedDim};
    ///
    /// let encoder = Model::parse("fn main(x: f32[batch, length, 8]) { return tanh(x) }")?;
    /// let pooled = encoder.extend(|g| {
    ///     let (_, hidden) = g.take_outputs()[0];
    ///     g.output("embedding", hidden.mean(&[1], ReducedDim::Drop));
    /// })?;
    /// assert_eq!(pooled.outputs()[0].to_string(), "embedding: f32[batch, 8]");
    /// # Ok::<(), tensmith::Error>(())
    /// ```
    pub fn extend(&self, edit: impl Fn(&Builder) + Send + Sync + 'static) -> Result<Model> {
        let mut model = self.clone();
        model.edits.push(Arc::new(edit));
        let graph = model.import(&ImportOptions::default())?.graph;
        if let Source::Graph(_) = self.source {
            return Ok(Model::verified(graph));
        }
        let (inputs, outputs) = signature(&graph);
        let optional = self.inputs.iter().filter(|input| input.default.is_some());
        Ok(Model { inputs: inputs.iter().chain(optional).cloned().collect(), outputs, ..model })
    }

    /// The graph under `options`.
    pub(crate) fn import(&self, options: &ImportOptions) -> Result<Import, ImportFailure> {
        let (mut graph, warnings, guesses) = match &self.source {
            Source::Graph(graph) => (Graph::clone(graph), Vec::new(), Vec::new()),
            Source::Invalid(error) => return Err(error.clone().into()),
            Source::Onnx(model) => {
                let imported =
                    model.import(&ImportOptions { outputs: self.selected.clone(), ..options.clone() })?;
                (imported.graph, imported.warnings, imported.guesses)
            }
        };
        for edit in &self.edits {
            let builder = Builder::from_graph(graph);
            edit(&builder);
            graph = builder.finish().map_err(Error::from)?;
        }
        let narrowed = |symbol: Symbol| match options.fixed_dims.get(symbol.name()) {
            Some(&size) => Some(size.into()),
            None => {
                let most = *options.dim_maxima.get(symbol.name())?;
                (most < symbol.greatest()).then(|| Symbol::ranged(symbol.name(), symbol.least(), most).into())
            }
        };
        let sized = !options.fixed_dims.is_empty() || !options.dim_maxima.is_empty();
        if sized && graph.symbols().into_iter().any(|symbol| narrowed(symbol).is_some()) {
            graph = graph.with_dims(&narrowed).map_err(Error::from)?;
        }
        Ok(Import { graph, warnings, guesses })
    }

    pub(crate) fn is_onnx(&self) -> bool {
        matches!(self.source, Source::Onnx(_))
    }

    /// The named sizes that a user can set.
    pub(crate) fn symbols(&self) -> Vec<Symbol> {
        let dims = self.inputs.iter().flat_map(|input| input.shape.iter().flatten());
        let mut symbols: Vec<Symbol> = dims.flat_map(|dim| dim.symbols()).copied().collect();
        if let Source::Graph(graph) = &self.source {
            symbols.extend(graph.symbols());
        }
        distinct(symbols)
    }
}

pub(crate) fn is_text(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("tir"))
}

#[cfg(not(feature = "download"))]
fn download(address: &str) -> Result<std::path::PathBuf> {
    let help = "help: turn on the `download` feature of tensmith";
    Err(Error::new(ErrorKind::Unsupported, format!("this build cannot download `hf:{address}`\n{help}")))
}

/// A model's graph, with what [`tensmith_onnx::Imported`] says about it.
pub(crate) struct Import {
    pub(crate) graph: Graph,
    pub(crate) warnings: Vec<String>,
    pub(crate) guesses: Vec<String>,
}

/// Why a model gave no graph.
pub(crate) enum ImportFailure {
    /// It would, given the values and the shapes of these inputs.
    Needs {
        values: Vec<String>,
        shapes: Vec<String>,
        error: Error,
    },
    Failed(Error),
}

impl From<ImportError> for ImportFailure {
    fn from(error: ImportError) -> ImportFailure {
        match error.clone() {
            ImportError::NeedsInputs { values, shapes, .. } => {
                ImportFailure::Needs { values, shapes, error: error.into() }
            }
            _ => ImportFailure::Failed(error.into()),
        }
    }
}

impl From<Error> for ImportFailure {
    fn from(error: Error) -> ImportFailure {
        ImportFailure::Failed(error)
    }
}

impl From<ImportFailure> for Error {
    fn from((ImportFailure::Needs { error, .. } | ImportFailure::Failed(error)): ImportFailure) -> Error {
        error
    }
}

/// The model of what [`Builder::finish`] returns. If the graph is not valid, compiling it says why.
impl From<Graph> for Model {
    fn from(graph: Graph) -> Model {
        match graph.verify() {
            Ok(()) => Model::verified(graph),
            Err(cause) => Model {
                source: Source::Invalid(Error::new(ErrorKind::Model, cause)),
                ..Model::verified(Graph::default())
            },
        }
    }
}

impl From<&Model> for Model {
    fn from(model: &Model) -> Model {
        model.clone()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("inputs", &self.inputs).field("outputs", &self.outputs).finish()
    }
}

/// Whether the library gives this input, and not its caller.
pub(crate) fn is_hidden(input: &str) -> bool {
    input == tensmith_onnx::RANDOM_KEYS || input.starts_with(tensmith_passes::carry::LENGTH_PREFIX)
}

/// The inputs that a caller gives, and the outputs.
pub(crate) fn signature(graph: &Graph) -> (Arc<[ValueInfo]>, Arc<[ValueInfo]>) {
    let describe = |name: &str, value| {
        let tensmith_ir::Type { dtype, shape, .. } = graph[value].ty.clone();
        ValueInfo { name: name.to_owned(), dtype: Some(dtype), shape: Some(shape), default: None }
    };
    let inputs = graph.signature().zip(&graph.inputs);
    let inputs = inputs.filter(|(input, _)| !is_hidden(&input.name));
    let inputs = inputs.filter(|(_, value)| graph.updates.iter().all(|(state, _)| state != *value));
    (
        inputs.map(|(input, &value)| describe(&input.name, value)).collect(),
        graph.outputs.iter().map(|output| describe(&output.name, output.value)).collect(),
    )
}

/// An input or an output. It prints as `name: f32[batch, 384]`.
#[derive(Clone, PartialEq)]
pub struct ValueInfo {
    name: String,
    dtype: Option<DType>,
    shape: Option<Vec<Dim>>,
    default: Option<Tensor>,
}

impl ValueInfo {
    /// The name that a run knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type, unless an ONNX file leaves it out.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The size of each axis, unless an ONNX file leaves the rank out.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.shape.as_deref()
    }

    /// The value that an input has when a run does not give it.
    pub fn default(&self) -> Option<&Tensor> {
        self.default.as_ref()
    }
}

impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.dtype.map_or("?", DType::name))?;
        match &self.shape {
            Some(shape) => write!(f, "{}", Dims(shape)),
            None => f.write_str("[..]"),
        }
    }
}

impl fmt::Debug for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
