//! Text files, as the editors and shells of any system save them.

use std::path::Path;

use crate::{Error, Result};

/// Reads a text file as tensmith reads its own: UTF-8, or UTF-16 if a byte order mark says so. The mark is
/// dropped, and each CRLF becomes a line feed.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
    decode(bytes).map_err(|cause| Error::io("read", path, format!("{cause}\nhelp: save it as UTF-8")))
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(&bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(&bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|cause| {
            let valid = &cause.as_bytes()[..cause.utf8_error().valid_up_to()];
            format!("line {} is not UTF-8", valid.split(|&byte| byte == b'\n').count())
        })?,
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().map(|&pair| unit(pair)).collect();
    // The mark of little-endian UTF-32 starts as that of UTF-16 does.
    let is_utf16 = rest.is_empty() && units.get(1) != Some(&0);
    let text = String::from_utf16(&units).ok().filter(|_| is_utf16);
    text.ok_or_else(|| "it starts with the byte order mark of UTF-16, but is not that".into())
}

#[test]
fn every_way_to_save_a_text_reads_alike() {
    let marked = "\u{feff}größe\r\n🙂\r\n";
    let in_utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    for bytes in [marked.into(), in_utf16(u16::to_le_bytes), in_utf16(u16::to_be_bytes)] {
        assert_eq!(decode(bytes).unwrap(), "größe\n🙂\n");
    }
    assert_eq!(decode(b"a\ngr\xf6\xdfe".into()).unwrap_err(), "line 2 is not UTF-8");
    assert!(decode(b"\xff\xfe\0\0a\0\0\0".into()).is_err());
}
