//! Pruning during training: a table has fewer rows than ids, and the most used ids have them.
//!
//! Two flat lists cover the ids of all tables, which `offsets` cuts apart. `addresses` has the I64 row of each id,
//! where row 0 is shared by all that have none, and `utilities` an F32 count of its uses.
//!
//! ```text
//! addresses  [ 0 1 2 0 0 ]   utilities  [ 0 0 9 0 7 ]   ->   addresses  [ 0 0 2 0 1 ], and row 1 should be reset
//! ```

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use fbgemm_core::internal::{on_device, validate};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};
use fbgemm_segments::{Ints, Operator, check};
use std::ops::Range;

/// Every this many ids, one helps to set its table's threshold.
const SAMPLE_STRIDE: usize = 23;
/// The ids that lose a row and those that want one are counted in two halves of one word of a prefix sum.
const MAX_IDS: usize = fbgemm_core::internal::backend::MAX_SORTED;

/// The indices of one feature.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Feature {
    /// Its table, by its index in `offsets`.
    pub table: usize,
    /// Where they are among the batch's.
    pub indices: Range<usize>,
}

impl Feature {
    /// See the fields.
    pub fn new(table: usize, indices: Range<usize>) -> Self {
        Self { table, indices }
    }
}

/// The rows that [`reassign_rows`] has given to other ids. They should be reset.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reassigned {
    /// Those of all tables, as I64.
    pub rows: Tensor,
    /// The I64 offsets that cut them apart.
    pub offsets: Tensor,
}

/// One table, for the host.
struct Table {
    ids: Range<usize>,
    rows: usize,
}

/// The ids whose utilities decide a table's threshold.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Sampling {
    first: usize,
    stride: usize,
    count: usize,
    /// That of the threshold among the sorted samples.
    rank: usize,
}

impl Table {
    fn sampling(&self, step: u64) -> Sampling {
        let ids = self.ids.len();
        let stride = if ids < SAMPLE_STRIDE { 1 } else { SAMPLE_STRIDE };
        let count = ids / stride;
        let pruned_share = 1.0 - self.rows as f32 / ids as f32;
        let rank = ((pruned_share * count as f32) as usize).min(count.saturating_sub(1));
        Sampling { first: step as usize % stride, stride, count, rank }
    }
}

/// This waits for a GPU.
fn tables(op: &Operator<'_>, addresses: View<'_>, offsets: View<'_>, rows: View<'_>) -> Result<Vec<Table>> {
    validate::storage("address_lookups", &addresses, DType::I64, addresses.len(), op)?;
    let offsets = Ints::offsets(op, "buffer_offsets", offsets)?;
    let rows = Ints::vector(op, "emb_sizes", rows)?;
    rows.require_len(offsets.len() - 1)?;
    let offsets = offsets.to_vec(op)?;
    let rows = rows.to_vec(op)?;
    let table = |t: usize| {
        let start = check::within("buffer_offsets", t, offsets[t], 0, addresses.len())?;
        let end = check::within("buffer_offsets", t + 1, offsets[t + 1], start, addresses.len().min(start + MAX_IDS))?;
        Ok(Table { ids: start..end, rows: check::within("emb_sizes", t, rows[t], 0, i64::MAX as usize)? })
    };
    (0..rows.len()).map(table).collect()
}

/// Gives each table's first ids the rows of their own number. `rows` has each table's number of rows.
///
/// # Errors
/// If the lists do not fit each other.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::init_addresses;
///
/// let context = Context::cpu();
/// let mut addresses = [-1i64; 5];
/// init_addresses(&context, &mut addresses, &[0i64, 5], &[3i64])?;
/// assert_eq!(addresses, [0, 1, 2, 0, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "init_address_lookup")]
pub fn init_addresses<'a>(
    context: &Context,
    addresses: impl Into<ViewMut<'a>>,
    offsets: impl Into<View<'a>>,
    rows: impl Into<View<'a>>,
) -> Result<()> {
    Operator::run(context, "init_address_lookup", |op| {
        let addresses = addresses.into();
        let tables = tables(op, addresses.view(), offsets.into(), rows.into())?;
        let len = addresses.view().len();
        let mut addresses = addresses.reshape(&[len])?;
        for table in &tables {
            on_device!(init(op, addresses.reborrow().slice(table.ids.start, table.ids.len())?, table.rows))?;
        }
        Ok(())
    })
}

/// Multiplies the utilities by `decay`, and moves rows from ids at or below their table's threshold to ids above it.
///
/// The threshold is the utility that would leave as many ids as there are rows, judged by a sample that `step` shifts.
/// This waits for a GPU.
///
/// # Errors
/// If the lists do not fit each other.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::reassign_rows;
///
/// let context = Context::cpu();
/// // Id 1 has a row and no uses, and id 4 the opposite.
/// let mut addresses = [0i64, 1, 2, 0, 0];
/// let mut utilities = [0.0f32, 0.0, 9.0, 0.0, 7.0];
/// let moved = reassign_rows(&context, &mut addresses, &mut utilities, &[0i64, 5], &[3i64], 0, 1.0)?;
/// assert_eq!(addresses, [0, 0, 2, 0, 1]);
/// assert_eq!(context.to_vec::<i64>(&moved.rows)?, [1]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "prune_embedding_tables")]
pub fn reassign_rows<'a>(
    context: &Context,
    addresses: impl Into<ViewMut<'a>>,
    utilities: impl Into<ViewMut<'a>>,
    offsets: impl Into<View<'a>>,
    rows: impl Into<View<'a>>,
    step: u64,
    decay: f32,
) -> Result<Reassigned> {
    let addresses = addresses.into();
    let utilities = utilities.into();
    Operator::run(context, "prune_embedding_tables", |op| {
        let tables = tables(op, addresses.view(), offsets.into(), rows.into())?;
        let len = addresses.view().len();
        validate::storage("row_utils", &utilities.view(), DType::F32, len, op)?;
        let mut addresses = addresses.reshape(&[len])?;
        let mut utilities = utilities.reshape(&[len])?;
        let mut parts = Vec::new();
        let mut offsets = vec![0];
        for table in &tables {
            let addresses = addresses.reborrow().slice(table.ids.start, table.ids.len())?;
            let utilities = utilities.reborrow().slice(table.ids.start, table.ids.len())?;
            let part: Tensor = on_device!(reassign(op, addresses, utilities, table.sampling(step), decay))?;
            offsets.push(offsets[parts.len()] + part.view().len() as i64);
            parts.push(part);
        }
        let mut rows = op.zeros(DType::I64, &[offsets[parts.len()] as usize])?;
        for (part, &start) in parts.iter().zip(&offsets) {
            op.copy_into(part, rows.view_mut().slice(start as usize, part.view().len())?)?;
        }
        Ok(Reassigned { rows, offsets: op.copy(&offsets)? })
    })
}

fn check_features(features: &[Feature], indices: &Ints<'_>, offsets: &Ints<'_>) -> Result<()> {
    for (f, feature) in features.iter().enumerate() {
        check::index("buffer_idx", f, feature.table as i64, offsets.len() - 1)?;
        if feature.indices.start > feature.indices.end || feature.indices.end > indices.len() {
            let range = &feature.indices;
            let sentence = format_args!("`features[{f}]` covers {range:?}, but there are {} indices", indices.len());
            return Err(Error::bad_argument(format_args!("features[{f}]"), sentence));
        }
    }
    Ok(())
}

/// A copy of `indices` in which those of these features are replaced by their rows.
///
/// # Errors
/// If an index is not an id of its table.
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::{Feature, remap_indices};
///
/// let context = Context::cpu();
/// let rows = remap_indices(&context, &[4i64, 1], &[Feature::new(0, 0..2)], &[0i64, 0, 2, 0, 1], &[0i64, 5])?;
/// assert_eq!(context.to_vec::<i64>(&rows)?, [1, 0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "remap_indices_update_utils")]
pub fn remap_indices<'a>(
    context: &Context,
    indices: impl Into<View<'a>>,
    features: &[Feature],
    addresses: impl Into<View<'a>>,
    offsets: impl Into<View<'a>>,
) -> Result<Tensor> {
    Operator::run(context, "remap_indices_update_utils", |op| {
        let indices = Ints::vector(op, "values", indices.into())?;
        let addresses = Ints::new(op, "address_lookup", addresses.into())?;
        let offsets = Ints::offsets(op, "buffer_offsets", offsets.into())?;
        let mut rows = op.copy(indices.view())?;
        check_features(features, &indices, &offsets)?;
        on_device!(remap(op, &indices, features, &addresses, &offsets, &mut rows))?;
        Ok(rows)
    })
}

/// Adds to each id's utility the number of times that it is among the indices of these features.
///
/// # Errors
/// As for [`remap_indices`].
///
/// ```
/// use fbgemm_core::Context;
/// use fbgemm_pruning::{Feature, count_uses};
///
/// let context = Context::cpu();
/// let mut utilities = [0.0f32; 3];
/// count_uses(&context, &[2i64, 0, 2], &[Feature::new(0, 0..3)], &mut utilities, &[0i64, 3])?;
/// assert_eq!(utilities, [1.0, 0.0, 2.0]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "remap_indices_update_utils")]
pub fn count_uses<'a>(
    context: &Context,
    indices: impl Into<View<'a>>,
    features: &[Feature],
    utilities: impl Into<ViewMut<'a>>,
    offsets: impl Into<View<'a>>,
) -> Result<()> {
    Operator::run(context, "remap_indices_update_utils", |op| {
        let indices = Ints::vector(op, "values", indices.into())?;
        let offsets = Ints::offsets(op, "buffer_offsets", offsets.into())?;
        let utilities = utilities.into();
        validate::storage("row_util", &utilities.view(), DType::F32, utilities.view().len(), op)?;
        check_features(features, &indices, &offsets)?;
        on_device!(count(op, &indices, features, &offsets, utilities))
    })
}
