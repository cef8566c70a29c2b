//! Host lists whose length an argument sets. `vec!` would abort the process where these return an error.

use crate::{Result, host};

/// Makes room for `more` further items.
#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    host::check_room(bytes)?;
    list.try_reserve(more).map_err(|_| host::no_room(bytes))
}

/// An empty list with room for `len` items.
#[inline]
pub fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, len)?;
    Ok(list)
}

/// `len` copies of `value`.
pub fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut list = with_capacity(len)?;
    list.resize(len, value);
    Ok(list)
}

/// The items, in a list.
#[inline(always)]
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = with_capacity(items.len())?;
    list.extend(items);
    Ok(list)
}
