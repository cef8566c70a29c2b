//! The arguments that describe a key-value cache.

use super::attention::{self, format};
use crate::call::Call;
use crate::ops::size;
use crate::tensor::TorchTensor as T;
use fbgemm::genai::attention::{CacheFormat, KvCache, KvCacheMut};
use fbgemm::{Error, Result, Tensor, ViewMut};

pub struct Cache {
    pub rows: [T; 2],
    pub scales: [Option<T>; 2],
    pub pages: (Option<T>, i64),
    pub logical: i64,
    pub groups: Option<i64>,
}

/// As [`Call::change`], for a tensor that may be absent.
pub fn change<R>(
    call: &Call,
    name: &'static str,
    tensor: Option<&T>,
    body: impl FnOnce(Option<ViewMut<'_>>) -> Result<R>,
) -> Result<R> {
    match tensor.filter(|tensor| !matches!(tensor.is_defined(), Ok(false))) {
        Some(tensor) => call.change(name, tensor, |view| body(Some(view))),
        None => body(None),
    }
}

pub fn both<V>(names: [&str; 2], first: Option<V>, second: Option<V>) -> Result<Option<(V, V)>> {
    match (first, second) {
        (Some(_), None) => Err(Error::invalid(names[1], format_args!("given, as `{}` is", names[0]), "None")),
        (None, Some(_)) => Err(Error::invalid(names[0], format_args!("given, as `{}` is", names[1]), "None")),
        (first, second) => Ok(first.zip(second)),
    }
}

impl Cache {
    pub fn read(&self, call: &Call) -> Result<KvCache<'_>> {
        let (kind, pages) = ((self.logical, self.groups), (&self.pages.0, self.pages.1));
        attention::cache(call, self.rows.each_ref(), kind, self.scales.each_ref(), pages)
    }

    pub fn write(
        &self,
        call: &Call,
        body: &mut dyn FnMut(KvCacheMut<'_>, CacheFormat) -> Result<Tensor>,
    ) -> Result<Tensor> {
        call.change("cache_K", &self.rows[0], |keys| {
            call.change("cache_V", &self.rows[1], |values| {
                change(call, "qparam_k", self.scales[0].as_ref(), |of_keys| {
                    change(call, "qparam_v", self.scales[1].as_ref(), |of_values| {
                        let format = format(keys.view().dtype(), self.logical, self.groups)?;
                        let mut cache = KvCache::new_mut(keys, values, format);
                        if let Some((keys, values)) = both(["qparam_k", "qparam_v"], of_keys, of_values)? {
                            cache = cache.with_scales(keys, values);
                        }
                        if let Some(table) = call.optional("block_tables", &self.pages.0)? {
                            cache = cache.with_pages(table, size("page_size", self.pages.1)?);
                        }
                        body(cache, format)
                    })
                })
            })
        })
    }
}
