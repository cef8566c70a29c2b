//! Host lists whose length an argument sets. `vec!` would abort the process where these return an error.

use crate::{Result, host};

/// `len` copies of `value`.
pub fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let (mut list, bytes) = (Vec::new(), len.saturating_mul(size_of::<T>()));
    host::check_room(bytes)?;
    list.try_reserve_exact(len).map_err(|_| host::no_room(bytes))?;
    list.resize(len, value);
    Ok(list)
}
