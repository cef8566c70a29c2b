//! Prepares text for the `csv` crate, which counts lines only by LF, splits only at one byte, skips blank lines, and
//! takes an open quote to end with the file.

use csv::{Reader, ReaderBuilder};
use std::io::{BufRead, BufReader, Cursor, Error, ErrorKind, Read, Result};

/// The most bytes of a line, and of a cell that spans lines.
const LONGEST: usize = 1 << 24;
/// What `::` is turned into: ASCII's unit separator.
pub(super) const DOUBLE_COLON: u8 = 0x1F;

/// With `keep_blank`, a blank line is a record of one empty cell.
pub(super) fn records(input: impl Read, delimiter: u8, keep_blank: bool) -> Reader<impl Read> {
    let lines = Lines {
        input: BufReader::new(LineFeeds { inner: input, after_return: false }),
        delimiter,
        keep_blank,
        line: Cursor::default(),
        number: 0,
        open: None,
    };
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(lines)
}

/// A quoted cell that has not ended yet.
#[derive(Clone, Copy)]
struct OpenQuote {
    line: u64,
    bytes: usize,
}

impl OpenQuote {
    fn error(self) -> Error {
        let message = format!(
            "line {} opens a quote that is not closed: remove it, or double it and put the cell in quotes",
            self.line
        );
        Error::new(ErrorKind::InvalidData, message)
    }
}

struct Lines<R> {
    input: R,
    delimiter: u8,
    keep_blank: bool,
    line: Cursor<Vec<u8>>,
    number: u64,
    open: Option<OpenQuote>,
}

impl<R: BufRead> Lines<R> {
    /// Reads the next line into the empty `line`, and ends it with LF. At the end of the file it stays empty.
    fn next(&mut self, line: &mut Vec<u8>) -> Result<()> {
        self.number += 1;
        if self.input.by_ref().take(LONGEST as u64).read_until(b'\n', line)? == 0 {
            return self.open.map_or(Ok(()), |open| Err(open.error()));
        }
        if line.last() != Some(&b'\n') {
            if line.len() == LONGEST {
                return Err(Error::new(ErrorKind::InvalidData, format!("line {} is longer than 16 MiB", self.number)));
            }
            line.push(b'\n');
        }
        if self.open.is_some() || self.delimiter == DOUBLE_COLON || line.contains(&b'"') {
            self.scan(line)?;
        } else if self.keep_blank && line.len() == 1 {
            line.splice(..0, *b"\"\"");
        }
        Ok(())
    }

    /// Follows the quotes of a line, and replaces each `::` outside them.
    fn scan(&mut self, line: &mut Vec<u8>) -> Result<()> {
        let mut starts_cell = self.open.is_none();
        let mut read = 0;
        let mut written = 0;
        while read < line.len() {
            let rest = &line[read..];
            let mut byte = rest[0];
            match (self.open, rest) {
                (Some(_), [b'"', b'"', ..]) => {
                    line[written] = b'"';
                    written += 1;
                    read += 1;
                }
                (Some(open), [b'"', after @ ..]) => {
                    // A quote in the middle of a later line's cell belongs to that line.
                    if open.line < self.number && !self.ends_cell(after) {
                        return Err(open.error());
                    }
                    self.open = None;
                }
                (None, [b'"', ..]) if starts_cell => self.open = Some(OpenQuote { line: self.number, bytes: 0 }),
                (None, [b':', b':', ..]) if self.delimiter == DOUBLE_COLON => {
                    byte = DOUBLE_COLON;
                    read += 1;
                }
                _ => {}
            }
            starts_cell = self.open.is_none() && byte == self.delimiter;
            line[written] = byte;
            written += 1;
            read += 1;
        }
        line.truncate(written);
        if let Some(open) = &mut self.open {
            open.bytes += written;
            if open.bytes > LONGEST {
                return Err(open.error());
            }
        }
        Ok(())
    }

    fn ends_cell(&self, rest: &[u8]) -> bool {
        let spaces = rest.iter().take_while(|&&byte| byte == b' ').count();
        match rest[spaces..] {
            [b':', b':', ..] => self.delimiter == DOUBLE_COLON,
            [byte, ..] => byte == b'\n' || byte == self.delimiter,
            [] => true,
        }
    }
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        if self.line.fill_buf()?.is_empty() {
            let mut line = std::mem::take(&mut self.line).into_inner();
            line.clear();
            self.next(&mut line)?;
            self.line = Cursor::new(line);
        }
        self.line.read(buffer)
    }
}

/// Turns CRLF and CR into LF.
struct LineFeeds<R> {
    inner: R,
    after_return: bool,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            let count = self.inner.read(buffer)?;
            let mut kept = 0;
            for at in 0..count {
                let byte = buffer[at];
                if !(std::mem::replace(&mut self.after_return, byte == b'\r') && byte == b'\n') {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
