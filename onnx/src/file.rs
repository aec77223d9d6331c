//! Opens a model and its external data, and says what a file is when it is not a model.
//!
//! Invariant: external data is sought only below the folder that the model's path names. Links are
//! followed afterwards, since download caches store every file behind one.

mod contents;
mod outline;
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use contents::Opener;
pub use contents::{FileContents, Loading, Unchanging};
use prost::Message;
use prost::bytes::Bytes;
use tensmith_ir::{SharedBytes, Tensor, TensorError};

use crate::ImportError;
use crate::proto::{GraphProto, ModelProto, NodeProto, TensorProto};

const LFS_POINTER: &[u8] = b"version https://git-lfs";
const LFS_HELP: &str =
    "is a Git LFS pointer, not the data itself\nhelp: run `git lfs pull`, or download the file";

/// What a model's tensors lie in.
pub struct Files {
    main: FileContents,
    /// What the model was decoded from: the main file, or its outline.
    decoded: Arc<dyn SharedBytes>,
    /// By location.
    external: BTreeMap<String, FileContents>,
}

/// Some bytes of a file.
type Extent = (FileContents, Range<usize>);

/// The locations of a model's external data, as it writes them. The files need not be there yet.
pub fn external_files(model: &Path) -> Result<BTreeSet<String>, ImportError> {
    let (proto, _) = open_main(model, &mut Opener::new(Loading::OnDemand))?;
    let tensors = external_tensors(&proto).into_iter();
    Ok(tensors.filter_map(|tensor| external_entry(tensor, "location")).map(str::to_owned).collect())
}

fn open_main(path: &Path, opener: &mut Opener) -> Result<(ModelProto, Files), ImportError> {
    let main = opener.open(path).map_err(|cause| unreadable(path, cause))?;
    decode_main(main, &path.display().to_string())
}

fn decode_main(main: FileContents, name: &str) -> Result<(ModelProto, Files), ImportError> {
    let decoded = match main.memory() {
        Some(memory) => memory.clone(),
        None => Arc::new(outline::outline(&main.first_bytes(usize::MAX)?)?),
    };
    let proto = decode(&decoded).map_err(|cause| ImportError::File { file: name.into(), cause })?;
    Ok((proto, Files { main, decoded, external: BTreeMap::new() }))
}

fn unreadable(path: &Path, cause: io::Error) -> ImportError {
    let file = path.display().to_string();
    match cause.kind() {
        io::ErrorKind::OutOfMemory => ImportError::OutOfMemory { file },
        _ => ImportError::Data(TensorError::Unreadable { file, cause: cause.to_string() }),
    }
}

pub fn open(path: &Path, loading: Loading) -> Result<(ModelProto, Files), ImportError> {
    let mut opener = Opener::new(loading);
    let (proto, mut files) = open_main(path, &mut opener)?;
    for tensor in external_tensors(&proto) {
        let location = external_entry(tensor, "location").unwrap_or_default();
        if !files.external.contains_key(location) {
            let data = open_external(path, &tensor.name, location, &mut opener)?;
            files.external.insert(location.to_owned(), data);
        }
    }
    Ok((proto, files))
}

pub fn parse(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<(ModelProto, Files), ImportError> {
    decode_main(FileContents::in_memory(InMemory(Bytes::from_owner(bytes))), "the model's bytes")
}

impl Files {
    pub fn add_external(&mut self, files: impl IntoIterator<Item = (String, Arc<dyn SharedBytes>)>) {
        for (location, contents) in files {
            self.external.insert(location, FileContents::sharing(contents));
        }
    }

    pub fn locations(&self) -> impl Iterator<Item = &str> {
        self.external.keys().map(String::as_str)
    }

    /// The bytes of each file by location, after those of the main file, whose location is empty.
    pub fn contents(&self) -> Result<Vec<(&str, Tensor)>, TensorError> {
        let external = self.external.iter().map(|(location, file)| (location.as_str(), file));
        let all = [("", &self.main)].into_iter().chain(external);
        all.map(|(location, file)| Ok((location, file.first_bytes(usize::MAX)?))).collect()
    }

    fn locate_inline(&self, tensor: &TensorProto) -> Option<Extent> {
        if !tensor.raw_data.is_empty() {
            let start = tensor.raw_data.as_ptr().addr() - self.decoded.bytes().as_ptr().addr();
            return Some((FileContents::sharing(self.decoded.clone()), start..start + tensor.raw_data.len()));
        }
        let &[start, end] = tensor.left_in_file.last_chunk()?;
        let is_within = start <= end && end <= self.main.size_bytes() as u64;
        is_within.then(|| (self.main.clone(), start as usize..end as usize))
    }

    /// Where the raw bytes of a tensor lie, unless it keeps its elements in a typed list.
    pub fn locate(&self, tensor: &TensorProto, size_bytes: usize) -> Result<Option<Extent>, String> {
        if tensor.data_location != 1 {
            return Ok(self.locate_inline(tensor));
        }
        let location = external_entry(tensor, "location").unwrap_or_default();
        let file = self.external.get(location).ok_or_else(|| {
            format!("its data is in the external file `{location}`\nhelp: open the model by its path")
        })?;
        let number = |key: &str, default: usize| match external_entry(tensor, key) {
            Some(text) => text.parse().map_err(|_| format!("its external data has the {key} `{text}`")),
            None => Ok(default),
        };
        let offset = number("offset", 0)?;
        // Some writers put 0 for a length that follows from the shape.
        let length = Some(number("length", 0)?).filter(|&length| length > 0).unwrap_or(size_bytes);
        let held = file.size_bytes();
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

fn open_external(
    model: &Path,
    tensor: &str,
    location: &str,
    opener: &mut Opener,
) -> Result<FileContents, ImportError> {
    /// Only a file so small is looked into, so that no page of real weights is touched.
    const LONGEST_POINTER_BYTES: usize = 1024;
    let refusal = |cause: &str| ImportError::Tensor {
        name: tensor.into(),
        cause: format!("its external data `{location}` {cause}"),
    };
    let relative = Path::new(location);
    if !relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(refusal("is refused: a location must be a relative path without `..`"));
    }
    let path = model.with_file_name(relative);
    let help = "help: keep that file beside the model, under that name";
    if !path.is_file() {
        return Err(refusal(&format!("is missing: there is no file {}\n{help}", path.display())));
    }
    let data = opener.open(&path).map_err(|cause| unreadable(&path, cause))?;
    if data.size_bytes() < LONGEST_POINTER_BYTES
        && data.first_bytes(LFS_POINTER.len())?.bytes() == LFS_POINTER
    {
        return Err(refusal(LFS_HELP));
    }
    Ok(data)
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
