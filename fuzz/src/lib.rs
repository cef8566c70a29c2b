//! What the targets share.

use fbgemm::{Error, ErrorKind};
use serde_json::Value;
use std::io::Write;
use tempfile::NamedTempFile;

/// The most elements of an output that a target asks for.
pub const MOST: usize = 1 << 16;

pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// The input as a checkpoint. Unless its first byte is odd, the lengths of header and file are made to fit the header,
/// or nearly every change to it would be refused for those alone.
pub fn checkpoint_of(bytes: &[u8]) -> NamedTempFile {
    let mended = || {
        let mut values = serde_json::Deserializer::from_slice(bytes.get(8..)?).into_iter::<Value>();
        let header = values.next()?.ok().filter(|_| bytes[0].is_multiple_of(2))?;
        let end = header.as_object()?.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max()?;
        let (text, data) = bytes[8..].split_at(values.byte_offset());
        let mut file = [&(text.len() as u64).to_le_bytes(), text, data.trim_ascii_start()].concat();
        file.resize(8 + text.len() + end.min(MOST as u64) as usize, 0);
        Some(file)
    };
    file_of(mended().as_deref().unwrap_or(bytes))
}

/// A file that can be read is refused only for its format.
pub fn assert_format(error: Error) {
    assert_eq!(error.kind(), ErrorKind::Format, "{error}");
}

/// Indices and offsets of one sample, with rows 0 and 1 in each bag.
pub fn one_sample(features: usize) -> (Vec<i64>, Vec<i64>) {
    ([0, 1].repeat(features), (0..=features as i64).map(|feature| 2 * feature).collect())
}
