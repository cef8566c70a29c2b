//! What the text of a cell means.

use anyhow::{Result, bail};

/// A cell without the spaces, and the quotes after spaces, that people leave around it.
pub fn bare(cell: &[u8]) -> &[u8] {
    let cell = cell.trim_ascii();
    cell.strip_prefix(b"\"").and_then(|cell| cell.strip_suffix(b"\"")).unwrap_or(cell)
}

/// The categories of a cell, which `|` separates.
pub fn categories(cell: &[u8]) -> impl Iterator<Item = &[u8]> {
    cell.split(|&byte| byte == b'|').map(<[u8]>::trim_ascii).filter(|category| !category.is_empty())
}

/// Turns `12.0` into `12`, since a data frame writes whole numbers so once their column has a gap.
pub fn canonical(category: &[u8]) -> &[u8] {
    match category {
        [whole @ .., b'.' | b',', b'0'] => {
            let digits = whole.strip_prefix(b"-").unwrap_or(whole);
            if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) { whole } else { category }
        }
        _ => category,
    }
}

/// A finite number. Without `decimal_comma`, a comma that could as well separate thousands makes it none.
pub fn number(cell: &[u8], decimal_comma: bool) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim();
    let number: f64 = match text.split_once(',') {
        None => text.parse().ok()?,
        Some((_, decimals)) if decimals.len() == 3 && !decimal_comma => return None,
        Some(_) => text.replace(',', ".").parse().ok()?,
    };
    // Adding zero turns -0 into 0.
    number.is_finite().then_some(number + 0.0)
}

/// Whether a cell of a numeric column says that there is no number, as an empty one, `NA` and `?` do.
pub fn is_gap(cell: &[u8]) -> bool {
    !cell.iter().any(u8::is_ascii_digit)
}

/// A number, or a word for yes or no.
pub fn label_value(cell: &[u8]) -> Option<f64> {
    let words = [("true", 1.0), ("yes", 1.0), ("false", 0.0), ("no", 0.0)];
    let word = || words.iter().find(|(word, _)| cell.trim_ascii().eq_ignore_ascii_case(word.as_bytes()));
    number(cell, false).or_else(|| word().map(|&(_, value)| value))
}

pub fn label(cell: &[u8], positive_from: Option<f64>) -> Result<bool> {
    let text = || String::from_utf8_lossy(cell).chars().take(60).collect::<String>();
    match (label_value(cell), positive_from) {
        (None, _) if cell.is_empty() => bail!("the label is empty"),
        (None, _) => bail!("the label `{}` is not a plain number", text()),
        (Some(number), Some(threshold)) => Ok(number >= threshold),
        (Some(1.0), None) => Ok(true),
        (Some(0.0 | -1.0), None) => Ok(false),
        (Some(_), None) => {
            bail!("the label `{}` is neither 0 nor 1: say which labels are positive with --positive-from", text())
        }
    }
}
