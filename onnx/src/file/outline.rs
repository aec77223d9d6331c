//! Reads a model file without its large weights, which can then stay where they are.
//!
//! Invariant: the outline decodes to the same model as the file, except that a large `raw_data` has become
//! [`TensorProto::left_in_file`](crate::proto::TensorProto::left_in_file). What is malformed stays so.

use std::ops::Range;

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use tensmith_ir::{DType, Tensor, TensorError};

use crate::proto::LEFT_IN_FILE_TAG;

const RAW_DATA_TAG: u32 = 9;
/// A key and a length, or a key and a number.
const LONGEST_HEADER_BYTES: usize = 20;
/// How much is read at a time in search of headers.
const WINDOW_BYTES: usize = 16 << 10;
/// The decoder refuses messages that nest deeper.
const MOST_DEPTH: usize = 100;

/// The messages that may have a weight inside.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
}

impl Message {
    /// The message in the field `tag`, by the numbers of `onnx.proto`.
    fn inner(self, tag: u32) -> Option<Message> {
        match (self, tag) {
            (Message::Model, 7) | (Message::Attribute, 6) => Some(Message::Graph),
            (Message::Graph, 1) => Some(Message::Node),
            (Message::Node, 5) => Some(Message::Attribute),
            (Message::Graph | Message::Attribute, 5) => Some(Message::Tensor),
            _ => None,
        }
    }
}

/// The outline of the model whose file has the bytes of `file`.
pub(super) fn outline(file: &Tensor) -> Result<Vec<u8>, TensorError> {
    Reader { file, window: Vec::new(), window_start: 0 }.message(Message::Model, 0..file.size_bytes(), 0)
}

struct Reader<'a> {
    file: &'a Tensor,
    window: Vec<u8>,
    window_start: usize,
}

enum Field {
    /// With the range of what follows the header.
    Whole(u32, Range<usize>),
    /// ONNX has none, but the decoder would skip one.
    Group,
    Malformed,
}

impl Reader<'_> {
    fn message(&mut self, kind: Message, range: Range<usize>, depth: usize) -> Result<Vec<u8>, TensorError> {
        let mut out = Vec::new();
        let mut unchanged = range.start..range.start;
        while unchanged.end < range.end {
            let (tag, payload) = match self.field(unchanged.end..range.end)? {
                Field::Whole(tag, payload) => (tag, payload),
                Field::Group => {
                    unchanged.end = range.end;
                    break;
                }
                // The decoder stops here too, so the rest, which may be huge, need not be read.
                Field::Malformed => {
                    unchanged.end = range.end.min(unchanged.end + WINDOW_BYTES);
                    break;
                }
            };
            let is_weight = kind == Message::Tensor && tag == RAW_DATA_TAG;
            let inner = kind.inner(tag).filter(|_| depth < MOST_DEPTH);
            if payload.len() < Tensor::LEAST_STORED_BYTES || (!is_weight && inner.is_none()) {
                unchanged.end = payload.end;
                continue;
            }
            self.copy(unchanged, &mut out)?;
            unchanged = payload.end..payload.end;
            match inner {
                Some(inner) => write_bytes(tag, &self.message(inner, payload, depth + 1)?, &mut out)?,
                None => write_left_in_file(payload, &mut out)?,
            }
        }
        self.copy(unchanged, &mut out)?;
        Ok(out)
    }

    /// The field that `rest` of a message starts with.
    fn field(&mut self, rest: Range<usize>) -> Result<Field, TensorError> {
        let header_end = rest.end.min(rest.start + LONGEST_HEADER_BYTES);
        if header_end > self.window_start + self.window.len() {
            self.window_start = rest.start;
            self.window.resize(WINDOW_BYTES.min(self.file.size_bytes() - rest.start), 0);
            self.file.read_bytes(rest.start, &mut self.window)?;
        }
        let mut header = &self.window[rest.start - self.window_start..header_end - self.window_start];
        let Ok((tag, wire_type)) = decode_key(&mut header) else { return Ok(Field::Malformed) };
        let length = match wire_type {
            WireType::Varint => decode_varint(&mut header).map(|_| 0),
            WireType::ThirtyTwoBit => Ok(4),
            WireType::SixtyFourBit => Ok(8),
            WireType::LengthDelimited => decode_varint(&mut header),
            WireType::StartGroup => return Ok(Field::Group),
            WireType::EndGroup => return Ok(Field::Malformed),
        };
        let start = header_end - header.len();
        Ok(match length {
            Ok(length) if length <= (rest.end - start) as u64 => {
                Field::Whole(tag, start..start + length as usize)
            }
            _ => Field::Malformed,
        })
    }

    fn copy(&self, range: Range<usize>, out: &mut Vec<u8>) -> Result<(), TensorError> {
        let start = out.len();
        reserve(out, range.len())?;
        out.resize(start + range.len(), 0);
        self.file.read_bytes(range.start, &mut out[start..])
    }
}

fn write_left_in_file(data: Range<usize>, out: &mut Vec<u8>) -> Result<(), TensorError> {
    // Of several `raw_data` the last counts, so an earlier one is overwritten.
    write_bytes(RAW_DATA_TAG, &[], out)?;
    let mut ends = Vec::new();
    encode_varint(data.start as u64, &mut ends);
    encode_varint(data.end as u64, &mut ends);
    write_bytes(LEFT_IN_FILE_TAG, &ends, out)
}

fn write_bytes(tag: u32, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), TensorError> {
    reserve(out, LONGEST_HEADER_BYTES + bytes.len())?;
    encode_key(tag, WireType::LengthDelimited, out);
    encode_varint(bytes.len() as u64, out);
    out.extend_from_slice(bytes);
    Ok(())
}

fn reserve(out: &mut Vec<u8>, more: usize) -> Result<(), TensorError> {
    out.try_reserve(more)
        .map_err(|_| TensorError::TooLarge { dtype: DType::U8, shape: vec![out.len() + more] })
}
