//! The arguments that describe a key-value cache.

use crate::arguments::{TensorArgMut, size};
use fbgemm::genai::attention::{CacheFormat, KvCache, KvCacheMut};
use fbgemm::{Context, DType, Error, Result, View, ViewMut};

/// Values of `cache_logical_dtype_int`.
pub const LOGICAL_FP8: i64 = 1;
pub const LOGICAL_INT4: i64 = 2;

/// A cache's tensors are `View`s to read it, and `TensorArgMut`s to write it.
pub struct Cache<'a, T> {
    pub keys: T,
    pub values: T,
    pub qparam_k: Option<T>,
    pub qparam_v: Option<T>,
    pub block_tables: Option<View<'a>>,
    /// It counts only with `block_tables`.
    pub page_size: i64,
    pub logical_dtype: i64,
    pub num_groups: Option<i64>,
}

impl<T> Cache<'_, T> {
    /// One without pages, groups or separate scales.
    pub fn new(keys: T, values: T, logical_dtype: i64) -> Self {
        Self {
            keys,
            values,
            qparam_k: None,
            qparam_v: None,
            block_tables: None,
            page_size: 0,
            logical_dtype,
            num_groups: None,
        }
    }

    /// The format, if the keys are of this type. Bytes are INT4 unless they are said to be FP8.
    fn format(&self, dtype: DType) -> Result<CacheFormat> {
        if !(0..=LOGICAL_INT4).contains(&self.logical_dtype) {
            return Err(Error::invalid("cache_logical_dtype_int", "0, 1 or 2", self.logical_dtype));
        }
        let groups = self.num_groups.unwrap_or(1);
        match dtype {
            DType::BF16 => Ok(CacheFormat::BF16),
            DType::F8E4M3 => Ok(CacheFormat::Fp8PerHead),
            DType::U8 if self.logical_dtype != LOGICAL_FP8 => size("num_groups", groups).map(CacheFormat::Int4),
            DType::U8 if groups == 1 => Ok(CacheFormat::Fp8),
            DType::U8 => Err(Error::invalid("num_groups", "1 for an FP8 cache", groups)),
            _ => Err(Error::invalid("cache_K", "of type bf16, u8 or f8e4m3", dtype)),
        }
    }
}

impl<'a> Cache<'a, View<'a>> {
    pub fn read(&self) -> Result<KvCache<'a>> {
        let mut cache = KvCache::new(self.keys, self.values, self.format(self.keys.dtype())?);
        if let Some((of_keys, of_values)) = both_or_neither("qparam_k", self.qparam_k, "qparam_v", self.qparam_v)? {
            cache = cache.with_scales(of_keys, of_values);
        }
        if let Some(block_tables) = self.block_tables {
            cache = cache.with_pages(block_tables, size("page_size", self.page_size)?);
        }
        Ok(cache)
    }
}

impl Cache<'_, TensorArgMut<'_>> {
    pub fn write<R>(
        &self,
        context: &Context,
        body: &mut dyn FnMut(KvCacheMut<'_>, CacheFormat) -> Result<R>,
    ) -> Result<R> {
        self.keys.change(context, |keys| {
            self.values.change(context, |values| {
                change_optional(context, self.qparam_k, |qparam_k| {
                    change_optional(context, self.qparam_v, |qparam_v| {
                        let format = self.format(keys.view().dtype())?;
                        let mut cache = KvCache::new_mut(keys, values, format);
                        if let Some((of_keys, of_values)) = both_or_neither("qparam_k", qparam_k, "qparam_v", qparam_v)?
                        {
                            cache = cache.with_scales(of_keys, of_values);
                        }
                        if let Some(block_tables) = self.block_tables {
                            cache = cache.with_pages(block_tables, size("page_size", self.page_size)?);
                        }
                        body(cache, format)
                    })
                })
            })
        })
    }
}

/// As [`TensorArgMut::change`], for a tensor that may be absent.
pub fn change_optional<R>(
    context: &Context,
    tensor: Option<TensorArgMut<'_>>,
    body: impl FnOnce(Option<ViewMut<'_>>) -> Result<R>,
) -> Result<R> {
    match tensor {
        Some(tensor) => tensor.change(context, |view| body(Some(view))),
        None => body(None),
    }
}

pub fn both_or_neither<V>(
    first_name: &str,
    first: Option<V>,
    second_name: &str,
    second: Option<V>,
) -> Result<Option<(V, V)>> {
    let missing = |name: &str, other: &str| {
        Error::bad_argument(name, format_args!("`{name}` must be given together with `{other}`"))
    };
    match (first, second) {
        (Some(_), None) => Err(missing(second_name, first_name)),
        (None, Some(_)) => Err(missing(first_name, second_name)),
        (first, second) => Ok(first.zip(second)),
    }
}
