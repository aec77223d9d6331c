//! Reads the start of a GGUF file: its metadata, and the list of its tensors.
//!
//! Invariant: nothing is allocated on the header's word alone. A list grows only as its elements are read.

use serde_json::{Map, Value};
use tensmith::{DType, RawFile};

const MAGIC: [u8; 4] = *b"GGUF";
const VERSIONS: [u32; 2] = [2, 3];
const DEFAULT_ALIGNMENT: u64 = 32;
const MOST_AXES: u32 = 4;
/// How much is read from the file at a time.
const PIECE_BYTES: usize = 1 << 20;

type Parsed<T> = Result<T, String>;

pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Entry>,
}

pub(super) struct Entry {
    pub name: String,
    /// Row-major, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    /// Its number among ggml's types.
    pub kind: u32,
    /// From the start of the file.
    pub offset: usize,
}

pub(super) fn read(file: &RawFile) -> Parsed<Header> {
    let mut reader = Reader { file, read: Vec::new(), position: 0 };
    if reader.array().ok() != Some(MAGIC) {
        return Err("this is not a GGUF file".into());
    }
    let version = reader.u32()?;
    if !VERSIONS.contains(&version) {
        return Err(format!(
            "its version is {version}, and only little-endian files of versions 2 and 3 are read"
        ));
    }
    let (tensor_count, key_count) = (reader.size()?, reader.size()?);
    let mut metadata = Map::new();
    for _ in 0..key_count {
        let (key, kind) = (reader.string()?, reader.u32()?);
        metadata.insert(key, reader.value(kind)?);
    }
    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        tensors.push(reader.entry()?);
    }
    let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
    let start = alignment.and_then(|alignment| reader.position.checked_next_multiple_of(alignment as usize));
    let start = start.ok_or("its `general.alignment` is not a positive number")?;
    tensors.iter_mut().for_each(|tensor| tensor.offset = tensor.offset.saturating_add(start));
    Ok(Header { metadata, tensors })
}

struct Reader<'a> {
    file: &'a RawFile,
    /// The start of the file.
    read: Vec<u8>,
    position: usize,
}

impl Reader<'_> {
    fn bytes(&mut self, count: usize) -> Parsed<&[u8]> {
        let end = self.position.checked_add(count).filter(|&end| end <= self.file.size_bytes());
        let end = end.ok_or("it ends within its header\nhelp: download it again")?;
        while self.read.len() < end {
            let len = PIECE_BYTES.min(self.file.size_bytes() - self.read.len());
            let piece =
                self.file.tensor(DType::U8, &[len], self.read.len()).and_then(|piece| Ok(piece.loaded()?));
            self.read.extend(piece.map_err(|cause| cause.to_string())?.bytes());
        }
        Ok(&self.read[std::mem::replace(&mut self.position, end)..end])
    }

    fn array<const BYTES: usize>(&mut self) -> Parsed<[u8; BYTES]> {
        Ok(self.bytes(BYTES)?.try_into().expect("so many bytes were read"))
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Parsed<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into().unwrap_or(usize::MAX))
    }

    fn string(&mut self) -> Parsed<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.bytes(len)?).into())
    }

    fn value(&mut self, kind: u32) -> Parsed<Value> {
        const LIST: u32 = 9;
        if kind != LIST {
            return self.single(kind);
        }
        let (kind, count) = (self.u32()?, self.size()?);
        let mut list = Vec::new();
        for _ in 0..count {
            list.push(self.single(kind)?);
        }
        Ok(list.into())
    }

    fn single(&mut self, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            8 => self.string()?.into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => {
                return Err(format!("its metadata has a value of type {kind}, which is not supported there"));
            }
        })
    }

    fn entry(&mut self) -> Parsed<Entry> {
        let (name, rank) = (self.string()?, self.u32()?);
        if rank > MOST_AXES {
            return Err(format!("its tensor `{name}` has {rank} axes"));
        }
        let mut shape: Vec<usize> = (0..rank).map(|_| self.size()).collect::<Parsed<_>>()?;
        shape.reverse();
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.size()? })
    }
}
