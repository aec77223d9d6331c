//! Gets a model and its external data into memory, and says what a file is when it is not a model.
//!
//! Invariant: external data is sought only below the folder that the model's path names. Links are
//! followed afterwards, since download caches store every file behind one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use memmap2::Mmap;
use prost::Message;
use prost::bytes::Bytes;
use tensmith_ir::SharedBytes;

use crate::proto::{GraphProto, ModelProto, NodeProto, TensorProto};
use crate::{ImportError, Loading};

const LFS_POINTER: &[u8] = b"version https://git-lfs";
const LFS_HELP: &str =
    "is a Git LFS pointer, not the data itself\nhelp: run `git lfs pull`, or download the file";

/// The memory that a model's tensors lie in.
pub struct Files {
    main: Arc<dyn SharedBytes>,
    /// By location.
    external: BTreeMap<String, Arc<dyn SharedBytes>>,
}

/// Some bytes of a file.
type Extent = (Arc<dyn SharedBytes>, Range<usize>);

/// The locations of a model's external data, as it writes them. The files need not be there yet.
pub fn external_files(model: &Path) -> Result<BTreeSet<String>, ImportError> {
    let (proto, _) = open_main(model, Loading::Map)?;
    let tensors = external_tensors(&proto).into_iter();
    Ok(tensors.filter_map(|tensor| external_entry(tensor, "location")).map(str::to_owned).collect())
}

fn open_main(path: &Path, loading: Loading) -> Result<(ModelProto, Arc<dyn SharedBytes>), ImportError> {
    let error = |cause: String| ImportError::File { file: path.display().to_string(), cause };
    let main = load(path, loading).map_err(|cause| error(format!("cannot read the file: {cause}")))?;
    Ok((decode(&main).map_err(error)?, main))
}

pub fn open(path: &Path, loading: Loading) -> Result<(ModelProto, Files), ImportError> {
    let (proto, main) = open_main(path, loading)?;
    let mut external = BTreeMap::new();
    for tensor in external_tensors(&proto) {
        let location = external_entry(tensor, "location").unwrap_or_default();
        if !external.contains_key(location) {
            let data = load_external(path, location, loading).map_err(|cause| ImportError::Tensor {
                name: tensor.name.clone(),
                cause: format!("its external data `{location}` {cause}"),
            })?;
            external.insert(location.to_owned(), data);
        }
    }
    Ok((proto, Files { main, external }))
}

pub fn parse(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<(ModelProto, Files), ImportError> {
    let main: Arc<dyn SharedBytes> = Arc::new(InMemory(Bytes::from_owner(bytes)));
    let proto =
        decode(&main).map_err(|cause| ImportError::File { file: "the model's bytes".into(), cause })?;
    Ok((proto, Files { main, external: BTreeMap::new() }))
}

impl Files {
    pub fn locations(&self) -> impl Iterator<Item = &str> {
        self.external.keys().map(String::as_str)
    }

    /// Where the raw bytes of a tensor lie, unless it keeps its elements in a typed list.
    pub fn locate(&self, tensor: &TensorProto, size_bytes: usize) -> Result<Option<Extent>, String> {
        if tensor.data_location != 1 {
            let start = tensor.raw_data.as_ptr().addr().wrapping_sub(self.main.bytes().as_ptr().addr());
            let inline = || (self.main.clone(), start..start + tensor.raw_data.len());
            return Ok((!tensor.raw_data.is_empty()).then(inline));
        }
        let location = external_entry(tensor, "location").unwrap_or_default();
        let file = self.external.get(location).ok_or_else(|| {
            format!("its data is in the external file `{location}`\nhelp: open the model by its path")
        })?;
        let number = |key: &str, default: usize| match external_entry(tensor, key) {
            Some(text) => text.parse().map_err(|_| format!("its external data has the {key} `{text}`")),
            None => Ok(default),
        };
        let (offset, length, held) =
            (number("offset", 0)?, number("length", size_bytes)?, file.bytes().len());
        match offset.checked_add(length).filter(|&end| end <= held) {
            Some(end) => Ok(Some((file.clone(), offset..end))),
            None => Err(format!(
                "it needs {length} bytes from offset {offset} of `{location}`, which has only {held}\n\
                 help: that file is truncated, or belongs to another model; download it again"
            )),
        }
    }
}

fn decode(file: &Arc<dyn SharedBytes>) -> Result<ModelProto, String> {
    let problem = match ModelProto::decode(Bytes::from_owner(Owner(file.clone()))) {
        Ok(proto) if proto.graph.is_some() => return Ok(proto),
        Ok(_) => "it holds no graph".to_owned(),
        Err(error) => error.to_string(),
    };
    let not_onnx = |what: &str, help: &str| format!("this is {what}, not an ONNX model\nhelp: {help}");
    let export = "export the model with `torch.onnx.export`";
    Err(match file.bytes() {
        [] => "the file is empty\nhelp: download or export it again".into(),
        bytes if bytes.starts_with(LFS_POINTER) => format!("this {LFS_HELP}"),
        [b'P', b'K', 3, 4, ..] => not_onnx("a zip archive, such as a PyTorch checkpoint", export),
        [0x80, 2..=5, ..] => not_onnx("a Python pickle, such as a PyTorch checkpoint", export),
        [b'G', b'G', b'U', b'F', ..] => not_onnx("a GGUF file", "use an ONNX export of the model"),
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            not_onnx("an `.ort` file", "use the file it was made from")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => not_onnx("a safetensors file of weights", export),
        [b'<', ..] => not_onnx("a web page", "download the file itself, not the page about it"),
        // Writers put `ir_version`, field 1, first.
        [0x08, ..] => {
            format!("the model is truncated or damaged ({problem})\nhelp: download or export it again")
        }
        _ => format!("this is not an ONNX model ({problem})"),
    })
}

fn load_external(model: &Path, location: &str, loading: Loading) -> Result<Arc<dyn SharedBytes>, String> {
    let relative = Path::new(location);
    if !relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err("is refused: a location must be a relative path without `..`".into());
    }
    let path = model.with_file_name(relative);
    let help = "help: keep that file beside the model, under that name";
    if !path.is_file() {
        return Err(format!("is missing: there is no file {}\n{help}", path.display()));
    }
    let data = load(&path, loading).map_err(|cause| format!("cannot be read: {cause}"))?;
    // Only a small file is looked into, so that no page of real weights is touched.
    if data.bytes().len() < 1024 && data.bytes().starts_with(LFS_POINTER) {
        return Err(LFS_HELP.into());
    }
    Ok(data)
}

/// The bytes of a file.
pub fn load(path: &Path, loading: Loading) -> io::Result<Arc<dyn SharedBytes>> {
    // A pipe cannot be mapped.
    if loading == Loading::Read || !path.is_file() {
        return Ok(Arc::new(std::fs::read(path)?));
    }
    // SAFETY: `Loading::Map` requires of the caller that the file does not change while it is in use.
    Ok(Arc::new(Mapped(unsafe { Mmap::map(&File::open(path)?) }?)))
}

fn external_entry<'a>(tensor: &'a TensorProto, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

fn external_tensors(model: &ModelProto) -> Vec<&TensorProto> {
    let mut graphs: Vec<&GraphProto> = model.graph.iter().collect();
    let mut nodes: Vec<&NodeProto> = model.functions.iter().flat_map(|function| &function.node).collect();
    let (mut dense, mut sparse) = (Vec::new(), Vec::new());
    while !graphs.is_empty() || !nodes.is_empty() {
        for graph in graphs.drain(..) {
            dense.extend(&graph.initializer);
            sparse.extend(&graph.sparse_initializer);
            nodes.extend(&graph.node);
        }
        for attribute in nodes.drain(..).flat_map(|node| &node.attribute) {
            dense.extend(attribute.t.as_deref());
            sparse.extend(attribute.sparse_tensor.as_deref());
            graphs.extend(attribute.g.as_deref());
        }
    }
    dense.extend(sparse.into_iter().flat_map(|sparse| [&sparse.values, &sparse.indices]));
    dense.retain(|tensor| tensor.data_location == 1);
    dense
}

struct Mapped(Mmap);

impl SharedBytes for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        if !range.is_empty() && range.end <= self.0.len() {
            // SAFETY: the range is inside a read-only mapping of a file that does not change, so a
            // dropped page reads back the same. This is only a hint, and its failure costs nothing.
            let _ = unsafe {
                self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len())
            };
        }
    }
}

struct InMemory(Bytes);

impl SharedBytes for InMemory {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

struct Owner(Arc<dyn SharedBytes>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}
