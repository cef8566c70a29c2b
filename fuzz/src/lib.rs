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
/// and any checksums to fit the rest, or nearly every change to it would be refused for those alone.
pub fn checkpoint_of(bytes: &[u8]) -> NamedTempFile {
    let mended = || {
        let mut values = serde_json::Deserializer::from_slice(bytes.get(8..)?).into_iter::<Value>();
        let header = values.next()?.ok().filter(|_| bytes[0].is_multiple_of(2))?;
        let end = header.as_object()?.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max()?;
        let (text, data) = bytes[8..].split_at(values.byte_offset());
        let mut file = [&(text.len() as u64).to_le_bytes(), text, data.trim_ascii_start()].concat();
        file.resize(8 + text.len() + end.min(MOST as u64) as usize, 0);
        mend_checksums(&mut file, 8 + text.len(), &header);
        Some(file)
    };
    file_of(mended().as_deref().unwrap_or(bytes))
}

/// Stops at whatever does not fit.
fn mend_checksums(file: &mut [u8], data_start: usize, header: &Value) -> Option<()> {
    let bounds = |tensor: &Value| serde_json::from_value::<[u32; 2]>(tensor["data_offsets"].clone()).ok();
    let in_file = |bounds: [u32; 2]| bounds.map(|offset| data_start + offset as usize);
    let [table, _] = in_file(bounds(header.get("fbgemm-rs.checksums")?)?);
    let mut parts: Vec<_> = header.as_object()?.values().filter_map(bounds).map(in_file).collect();
    parts.sort_unstable();
    parts.pop();
    for (row, [start, end]) in [[0, data_start]].into_iter().chain(parts).enumerate() {
        let checksum = xxhash_rust::xxh3::xxh3_64(file.get(start..end)?);
        file.get_mut(table + 8 * row..table + 8 * row + 8)?.copy_from_slice(&checksum.to_le_bytes());
    }
    Some(())
}

/// Flips the bit of a file that the input chooses.
pub fn flip_a_bit(file: &NamedTempFile, input: &[u8]) {
    let mut bytes = std::fs::read(file).unwrap();
    let bit = xxhash_rust::xxh3::xxh3_64(input) as usize % (8 * bytes.len());
    bytes[bit / 8] ^= 1 << (bit % 8);
    std::fs::write(file, bytes).unwrap();
}

/// A file that can be read is refused only for its format.
pub fn assert_format(error: Error) {
    assert_eq!(error.kind(), ErrorKind::Format, "{error}");
}

/// Indices and offsets of one sample, with rows 0 and 1 in each bag.
pub fn one_sample(features: usize) -> (Vec<i64>, Vec<i64>) {
    ([0, 1].repeat(features), (0..=features as i64).map(|feature| 2 * feature).collect())
}
