//! FBGEMM's own lookups in quantized tables, which saved models hold.

use crate::arguments::{OperatorName, TensorArg, TensorArgMut};
use crate::borrows::Borrows;
use crate::gates;
use crate::shim;
use crate::tensor::TorchTensor;
use fbgemm::cache::internal::lxu::{self, Features, Quantized, Replacement};
use fbgemm::inference::{Batch, Pooling, RowType};
use fbgemm::internal::{DescribedTables, Output, SPARSE_TYPES, lookup_described};
use fbgemm::{Context, DType, Device, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::Operator;
use fbgemm_torch_macros::operator;
use std::slice;
use std::sync::atomic::{AtomicI64, Ordering};

/// A lookup's arguments apart from its tables.
struct Request<'a> {
    borrows: &'a Borrows,
    indices: View<'a>,
    offsets: View<'a>,
    pooling_mode: i64,
    indice_weights: Option<TensorArg<'a>>,
    output_dtype: usize,
}

/// As in FBGEMM, the default depends on the device.
fn row_alignment_on(context: &Context, given: Option<i64>) -> Result<usize> {
    match given {
        None | Some(-1) => Ok(if context.device() == Device::Cpu { 1 } else { 16 }),
        Some(alignment) => crate::arguments::size("row_alignment", alignment),
    }
}

/// Both are -1 where no table has that type.
fn fp8(exponent_bits: Option<i32>, exponent_bias: Option<i32>) -> (u32, i32) {
    exponent_bits.and_then(|bits| u32::try_from(bits).ok()).zip(exponent_bias).unwrap_or((4, 7))
}

impl Request<'_> {
    fn pooling(&self) -> Result<Pooling> {
        match self.pooling_mode {
            0 => Ok(Pooling::Sum),
            1 => Ok(Pooling::Mean),
            2 => Ok(Pooling::None),
            other => Err(Error::invalid("pooling_mode", "0, 1 or 2", other)),
        }
    }

    fn output(&self, tables: &DescribedTables<'_>, device: Device) -> Result<Output> {
        let has_only = |only| SPARSE_TYPES.iter().zip(tables.max_dims).all(|(&own, dim)| own == only || dim == 0);
        let is_unpooled_on_cpu = self.pooling()? == Pooling::None && device == Device::Cpu;
        let unknown = || Error::invalid("output_dtype", "0, 1, 2, 3 or 5", self.output_dtype);
        match SPARSE_TYPES.get(self.output_dtype).ok_or_else(unknown)? {
            RowType::Int4 => Ok(Output::Stored(RowType::Int4)),
            RowType::Int8 if is_unpooled_on_cpu && has_only(RowType::Int8) => Ok(Output::Stored(RowType::Int8)),
            RowType::Int8 => Ok(Output::Values(DType::U8)),
            other => other.dtype().map(Output::Values).ok_or_else(unknown),
        }
    }

    fn run(&self, context: &Context, tables: DescribedTables<'_>) -> Result<TorchTensor> {
        let pooling = self.pooling()?;
        let output = self.output(&tables, context.device())?;
        // Weights belong to pooling, and may be of any type. An empty tensor stands for none.
        let as_floats = |weights: TensorArg<'_>| {
            let device = weights.tensor.torch_device(weights.name)?;
            weights.tensor.to(weights.name, device, shim::code(DType::F32)?)
        };
        let weights = self.indice_weights.filter(|_| pooling != Pooling::None).map(as_floats).transpose()?;
        let weights = weights.as_ref().map(|weights| self.borrows.view("indice_weights", weights)).transpose()?;
        let weights = weights.filter(|weights| !weights.is_empty());
        let batch = Batch::from_parts(self.indices, self.offsets, weights, None);
        let result = lookup_described(context, tables, &batch, pooling, output)?;
        if output == Output::Stored(RowType::Int4) { as_nibbles(context, result) } else { Ok(result.into()) }
    }
}

/// A matrix of bytes as one of `quint4x2`, with twice the columns. torch cannot view the one as the other.
fn as_nibbles(context: &Context, bytes: Tensor) -> Result<TorchTensor> {
    let shape = [bytes.shape()[0], bytes.shape()[1]];
    let like = TorchTensor::from(bytes);
    let (nibbles, data) = like.new_quint4x2(&[shape[0] as i64, 2 * shape[1] as i64])?;
    if shape[0] > 0 {
        // SAFETY: nothing else has either tensor, and the new one has a byte for each two of its elements.
        unsafe {
            let to = ViewMut::from_raw_parts(data, DType::U8, context.device(), &shape)?;
            context.copy_into(like.view("output")?, to)?;
        }
    }
    Ok(nibbles)
}

/// Keeps updates of either buffer away. Buffers in one storage have one gate.
fn reading<T>(context: &Context, buffers: [TensorArg<'_>; 2], body: impl FnOnce() -> Result<T>) -> Result<T> {
    let [first, second] = buffers;
    let inner = || gates::reading(context, slice::from_ref(second.tensor), body);
    if first.tensor.storage_address(first.name)? == second.tensor.storage_address(second.name)? {
        return inner();
    }
    gates::reading(context, slice::from_ref(first.tensor), inner)
}

#[operator(fbgemm, device = indices)]
fn int_nbit_split_embedding_codegen_lookup_function(
    context: &Context,
    borrows: &Borrows,
    dev_weights: TensorArg,
    uvm_weights: TensorArg,
    weights_placements: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    #[symbolic] total_D: usize,
    max_int2_D: usize,
    max_int4_D: usize,
    max_int8_D: usize,
    max_float16_D: usize,
    max_float32_D: usize,
    indices: View,
    offsets: View,
    pooling_mode: i64,
    indice_weights: Option<TensorArg>,
    #[default(1)] output_dtype: usize,
    #[default(None)] lxu_cache_weights: Option<View>,
    #[default(None)] lxu_cache_locations: Option<View>,
    #[default(None)] row_alignment: Option<i64>,
    #[default(0)] max_float8_D: Option<usize>,
    #[default(-1)] fp8_exponent_bits: Option<i32>,
    #[default(-1)] fp8_exponent_bias: Option<i32>,
) -> Result<TorchTensor> {
    let tables = DescribedTables {
        buffers: [dev_weights.view()?, uvm_weights.view()?],
        placements: weights_placements,
        starts: weights_offsets,
        types: weights_tys,
        columns: D_offsets,
        total_dim: total_D,
        max_dims: [max_float32_D, max_float16_D, max_int8_D, max_int4_D, max_int2_D, 0, max_float8_D.unwrap_or(0)],
        row_alignment: row_alignment_on(context, row_alignment)?,
        fp8: fp8(fp8_exponent_bits, fp8_exponent_bias),
        cache: lxu_cache_weights.zip(lxu_cache_locations),
    };
    let request = Request { borrows, indices, offsets, pooling_mode, indice_weights, output_dtype };
    reading(context, [dev_weights, uvm_weights], || request.run(context, tables))
}

fn required<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Error::bad_argument(name, format_args!("`{name}` is None, but there is a cache")))
}

/// On a GPU with a cache, this first brings the batch's rows into that, in place of the least recently used.
#[operator(fbgemm, device = indices)]
fn int_nbit_split_embedding_uvm_caching_codegen_lookup_function(
    context: &Context,
    name: OperatorName,
    borrows: &Borrows,
    dev_weights: TensorArg,
    #[unmarked] uvm_weights: TensorArgMut,
    weights_placements: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    #[symbolic] total_D: usize,
    max_int2_D: usize,
    max_int4_D: usize,
    max_int8_D: usize,
    max_float16_D: usize,
    max_float32_D: usize,
    indices: View,
    offsets: View,
    pooling_mode: i64,
    #[default(None)] indice_weights: Option<TensorArg>,
    #[default(1)] output_dtype: usize,
    #[unmarked]
    #[default(None)]
    lxu_cache_weights: Option<TensorArgMut>,
    #[default(None)] _lxu_cache_locations: Option<TensorArg>,
    #[default(-1)] row_alignment: Option<i64>,
    #[default(0)] max_float8_D: Option<usize>,
    #[default(-1)] fp8_exponent_bits: Option<i32>,
    #[default(-1)] fp8_exponent_bias: Option<i32>,
    #[default(None)] cache_hash_size_cumsum: Option<View>,
    #[default(-1)] total_cache_hash_size: Option<i64>,
    #[default(None)] cache_index_table_map: Option<View>,
    #[unmarked]
    #[default(None)]
    lxu_cache_state: Option<TensorArgMut>,
    #[unmarked]
    #[default(None)]
    lxu_state: Option<TensorArgMut>,
) -> Result<TorchTensor> {
    static CLOCK: AtomicI64 = AtomicI64::new(1);

    let on_device = dev_weights.view()?;
    let row_alignment = row_alignment_on(context, row_alignment)?;
    let request = Request { borrows, indices, offsets, pooling_mode, indice_weights, output_dtype };
    let look_up = |in_host: View<'_>, cache: Option<(View<'_>, View<'_>)>| {
        let tables = DescribedTables {
            buffers: [on_device, in_host],
            placements: weights_placements,
            starts: weights_offsets,
            types: weights_tys,
            columns: D_offsets,
            total_dim: total_D,
            max_dims: [max_float32_D, max_float16_D, max_int8_D, max_int4_D, max_int2_D, 0, max_float8_D.unwrap_or(0)],
            row_alignment,
            fp8: fp8(fp8_exponent_bits, fp8_exponent_bias),
            cache,
        };
        request.run(context, tables)
    };
    let buffers = [dev_weights, uvm_weights.read_only()];
    let cache = match lxu_cache_weights {
        Some(cache) if context.device() != Device::Cpu && cache.tensor.storage_address(cache.name)?.is_some() => cache,
        _ => return reading(context, buffers, || look_up(uvm_weights.read_only().view()?, None)),
    };

    let op = Operator { context, name };
    let mut in_host = uvm_weights.view_mut()?;
    let mut lines = cache.view_mut()?;
    let mut tags = required("lxu_cache_state", lxu_cache_state)?.view_mut()?;
    let times = required("lxu_state", lxu_state)?.view_mut()?;
    let first_keys = required("cache_hash_size_cumsum", cache_hash_size_cumsum)?;
    let feature_of_key = required("cache_index_table_map", cache_index_table_map)?;
    let total = crate::arguments::size("total_cache_hash_size", total_cache_hash_size.unwrap_or(-1))?;
    let keys = lxu::linearize(&op, first_keys, indices, Features::Bags { offsets, first_bags: None, base: 0 })?;
    let mut locations = context.zeros(DType::I32, &[indices.len()])?;
    let populate_and_look_up = || {
        let tables = lxu::Tables {
            weights: in_host.reborrow(),
            first_keys,
            feature_of_key,
            starts: weights_offsets,
            columns: D_offsets,
            quantized: Some(Quantized { types: weights_tys, row_alignment }),
            tags: tags.reborrow(),
            lines: lines.reborrow(),
        };
        let lru = Replacement::Lru { times, now: CLOCK.fetch_add(1, Ordering::Relaxed), pins: None };
        lxu::populate(&op, tables, total, keys.view(), lru, None)?;
        lxu::lookup(&op, keys.view(), None, tags.view(), total as i64, None, locations.view_mut())?;
        look_up(in_host.view(), Some((lines.view(), locations.view())))
    };
    // The cache's gate keeps other calls from evicting rows that this one has found, so it cannot be a table's too.
    let cache_storage = cache.tensor.storage_address(cache.name)?;
    for buffer in buffers {
        if buffer.tensor.storage_address(buffer.name)? == cache_storage {
            let sentence = format_args!("`lxu_cache_weights` shares its storage with `{}`", buffer.name);
            return Err(Error::bad_argument("lxu_cache_weights", sentence));
        }
    }
    gates::writing(context, slice::from_ref(cache.tensor), || reading(context, buffers, populate_and_look_up))
}
