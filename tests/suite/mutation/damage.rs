//! Ways to damage a file. Most keep its syntax, since damage to bytes seldom gets past the parser.

use std::io::{Cursor, Read};

use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::Format;
use super::originals::zipped;
use crate::onnx_files;

/// Small sizes and axes, and the edges of the integer types.
const NUMBERS: &[i64] =
    &[0, 1, 2, 3, 4, 5, 7, 9, 33, -1, -2, -5, 4097, (1 << 31) - 1, 1 << 32, 1 << 62, i64::MAX, i64::MIN];

/// One of `originals`, damaged in a few places.
pub fn damaged(format: Format, originals: &[Vec<u8>], random: &mut ChaCha8Rng) -> Vec<u8> {
    let mut file = originals.choose(random).unwrap().clone();
    for _ in 0..*[1, 1, 1, 2, 3].choose(random).unwrap() {
        let donor = originals.choose(random).unwrap();
        let structural = match format {
            _ if random.random_ratio(1, 5) => None,
            Format::Onnx => damage_message(&file, donor, random),
            Format::Npz => damage_archive(&file, donor, random),
            Format::Tir | Format::Rules => Some(damage_words(&file, donor, random)),
        };
        file = structural.unwrap_or_else(|| damage_bytes(file, random));
    }
    file
}

fn damage_bytes(mut file: Vec<u8>, random: &mut ChaCha8Rng) -> Vec<u8> {
    let start = random.random_range(0..=file.len());
    let end = file.len().min(start + random.random_range(1..=8));
    let piece = file[start..end].to_vec();
    let replacement = match random.random_range(0..6) {
        0 => return file[..start].to_vec(),
        1 => Vec::new(),
        // Deep nesting and long chains come from this.
        2 => piece.repeat(*[2, 300, 5000].choose(random).unwrap()),
        3 => NUMBERS.choose(random).unwrap().to_le_bytes()[..piece.len()].to_vec(),
        _ => piece.iter().map(|byte| byte ^ (random.random::<u8>() & random.random::<u8>())).collect(),
    };
    file.splice(start..end, replacement);
    file
}

/// Replaces, drops or repeats a word, a number or a sign. New ones come from `donor`.
fn damage_words(text: &[u8], donor: &[u8], random: &mut ChaCha8Rng) -> Vec<u8> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    let split = |text| <[u8]>::chunk_by(text, move |a, b| is_word(a) && is_word(b)).collect::<Vec<_>>();
    let sort = |word: &[u8]| (word[0].is_ascii_digit(), is_word(&word[0]), word[0].is_ascii_whitespace());
    let (mut words, mut donated) = (split(text), split(donor));
    let weight = |&at: &usize| match sort(words[at]) {
        (true, ..) => 12,
        (_, true, _) => 3,
        (.., is_space) => u32::from(!is_space),
    };
    let positions: Vec<usize> = (0..words.len()).collect();
    let Ok(&at) = positions.choose_weighted(random, weight) else { return text.to_vec() };
    let (number, twice) = (NUMBERS.choose(random).unwrap().to_string(), words[at].repeat(2));
    if random.random() {
        donated = words.clone();
    }
    donated.retain(|word| sort(word) == sort(words[at]));
    words[at] = match random.random_range(0..10) {
        0 => &[],
        1 => &twice,
        2..8 if sort(words[at]).0 => number.as_bytes(),
        2 => number.as_bytes(),
        _ => donated.choose(random).unwrap_or(&words[at]),
    };
    words.concat()
}

/// Damages the header of an array, and gives the archive a checksum that fits.
fn damage_archive(file: &[u8], donor: &[u8], random: &mut ChaCha8Rng) -> Option<Vec<u8>> {
    let first_array = |file| {
        let mut array = Vec::new();
        zip::ZipArchive::new(Cursor::new(file)).ok()?.by_index(0).ok()?.read_to_end(&mut array).ok()?;
        let end = array.iter().position(|&byte| byte == b'\n')?;
        Some((array.get(10..=end)?.to_vec(), array[end + 1..].to_vec()))
    };
    let ((header, data), (donated, _)) = (first_array(file)?, first_array(donor)?);
    Some(zipped(&damage_words(&header, &donated, random), &data, random.random()))
}

/// A field of a protocol buffer, read with no schema.
#[derive(Clone)]
enum Field {
    Number(u64, u64),
    Float(u64, f32),
    Bytes(u64, Vec<u8>),
    Message(u64, Vec<Field>),
}

fn damage_message(file: &[u8], donor: &[u8], random: &mut ChaCha8Rng) -> Option<Vec<u8>> {
    let mut fields = decode(file)?;
    let (own, donated) = (flattened(&fields), flattened(&decode(donor)?));
    let mut countdown = random.random_range(0..own.len().max(1));
    let others = if random.random() { own } else { donated };
    edit(&mut fields, &mut countdown, &mut |field| replacements(field, &others, random));
    Some(encode(&fields))
}

fn replacements(field: &Field, others: &[Field], random: &mut ChaCha8Rng) -> Vec<Field> {
    let number = *NUMBERS.choose(random).unwrap();
    let is_alike = |other: &&Field| match (field, other) {
        (Field::Bytes(a, _), Field::Bytes(b, _)) | (Field::Message(a, _), Field::Message(b, _)) => a == b,
        _ => false,
    };
    let ops = tensmith_onnx::supported_ops();
    vec![match (random.random_range(0..10), field) {
        (0, _) => return Vec::new(),
        (1, _) => return vec![field.clone(); 2],
        (_, &Field::Number(tag, _)) => Field::Number(tag, number as u64),
        (_, &Field::Float(tag, _)) => {
            Field::Float(tag, *[f32::NAN, 1e38, number as f32].choose(random).unwrap())
        }
        (_, Field::Bytes(tag, name)) if ops.iter().any(|op| op.name.as_bytes() == name) => {
            Field::Bytes(*tag, ops.choose(random).unwrap().name.into())
        }
        // The elements of a tensor, which may be a shape or an axis.
        (2..9, Field::Bytes(tag, data)) if data.len() >= 8 && data.len().is_multiple_of(8) => {
            let mut data = data.clone();
            let at = 8 * random.random_range(0..data.len() / 8);
            data[at..at + 8].copy_from_slice(&number.to_le_bytes());
            Field::Bytes(*tag, data)
        }
        _ => {
            Field::clone(others.iter().filter(is_alike).collect::<Vec<_>>().choose(random).unwrap_or(&field))
        }
    }]
}

/// Replaces the field that is at `countdown` in [`flattened`], and says whether it was among these.
fn edit(
    fields: &mut Vec<Field>,
    countdown: &mut usize,
    replace: &mut dyn FnMut(&Field) -> Vec<Field>,
) -> bool {
    (0..fields.len()).any(|at| {
        if *countdown == 0 {
            let new = replace(&fields[at]);
            fields.splice(at..=at, new);
            return true;
        }
        *countdown -= 1;
        if let Field::Message(_, inner) = &mut fields[at] { edit(inner, countdown, replace) } else { false }
    })
}

fn flattened(fields: &[Field]) -> Vec<Field> {
    let inner =
        |field: &Field| if let Field::Message(_, inner) = field { flattened(inner) } else { Vec::new() };
    fields.iter().flat_map(|field| [vec![field.clone()], inner(field)].concat()).collect()
}

fn decode(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = take_varint(&mut bytes).filter(|&key| key >= 8)?;
        fields.push(match key & 7 {
            0 => Field::Number(key >> 3, take_varint(&mut bytes)?),
            5 => Field::Float(key >> 3, f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
            2 => {
                let len = take_varint(&mut bytes)? as usize;
                let contents = bytes.split_off(..len)?;
                // Some names would also read as messages.
                match decode(contents).filter(|_| !contents.iter().all(u8::is_ascii_graphic)) {
                    Some(inner) => Field::Message(key >> 3, inner),
                    None => Field::Bytes(key >> 3, contents.to_vec()),
                }
            }
            _ => return None,
        });
    }
    Some(fields)
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let groups = bytes.split_off(..=bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?)?;
    Some(groups.iter().rev().fold(0, |value, group| value << 7 | u64::from(group & 0x7f)))
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let encode_one = |field: &Field| match field {
        Field::Number(tag, value) => onnx_files::number(*tag, *value),
        Field::Float(tag, value) => onnx_files::float(*tag, *value),
        Field::Bytes(tag, contents) => onnx_files::bytes(*tag, contents),
        Field::Message(tag, inner) => onnx_files::bytes(*tag, encode(inner)),
    };
    fields.iter().flat_map(encode_one).collect()
}
