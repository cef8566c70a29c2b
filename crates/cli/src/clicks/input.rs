//! Opens a file or standard input, in the format that its first bytes name.

use super::rows::{Key, Rows};
use super::{parquet, text};
use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

const GZIP: &[u8] = b"\x1f\x8b";
const PARQUET: &[u8] = b"PAR1";

/// What messages call the input.
pub fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn open(path: &Path, key: Key<'_>) -> Result<Rows> {
    let input: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let (magic, input) = peek(input)?;
    if magic == PARQUET && path != "-" && path.is_file() {
        return parquet::open(File::open(path)?, key);
    }
    let (magic, mut input) =
        if magic.starts_with(GZIP) { peek(Box::new(MultiGzDecoder::new(input)))? } else { (magic, input) };
    if magic != PARQUET {
        return text::open(input, key);
    }
    // Parquet is read from its end, which a stream does not allow.
    let mut copy = tempfile::tempfile().context("cannot make a temporary file: set TMPDIR")?;
    io::copy(&mut input, &mut copy)?;
    parquet::open(copy, key)
}

/// The first four bytes, and the whole input.
fn peek(mut input: Box<dyn Read>) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(input))))
}
