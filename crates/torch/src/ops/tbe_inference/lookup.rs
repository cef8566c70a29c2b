//! The operators under the inference module, and the update of its rows.

use crate::arguments::{TensorArg, TensorArgMut};
use crate::{gates, plans};
use fbgemm::inference::ops::{self, Options};
use fbgemm::inference::{Batch, Pooling, RowType};
use fbgemm::internal::{Described, replace_rows, stored_rows, update_described};
use fbgemm::{Context, DType, Device, Result, Tensor, View, ViewMut};
use fbgemm_torch_macros::operator;
use std::slice;

fn lookup(
    context: &Context,
    plan: &str,
    weights: TensorArg<'_>,
    batch: Batch<'_>,
    per_sample_weights: Option<View<'_>>,
    options: Options<'_>,
) -> Result<Tensor> {
    let plan = plans::inference(context, plan)?;
    let tables = weights.view()?;
    gates::reading(context, slice::from_ref(weights.tensor), || {
        if plan.pooling() != Pooling::None {
            // As in FBGEMM, an empty tensor stands for no weights.
            let per_sample_weights = per_sample_weights.filter(|weights| !weights.is_empty());
            let batch = per_sample_weights.map_or(batch, |weights| batch.with_weights(weights));
            return ops::lookup(context, &plan, tables, &batch, options);
        }
        // As in FBGEMM, weights belong to pooling, and a CPU hands out rows of 8 bits as they are.
        let as_stored =
            plan.output_dtype() == DType::U8 && plan.tables().iter().all(|table| table.row_type == RowType::Int8);
        if as_stored && context.device() == Device::Cpu {
            return stored_rows(context, &plan, tables, &batch, options);
        }
        ops::lookup(context, &plan, tables, &batch, options)
    })
}

#[operator(fbgemm_rs)]
fn tbe_inference(
    context: &Context,
    plan: &str,
    weights: TensorArg,
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
) -> Result<Tensor> {
    lookup(context, plan, weights, Batch::new(indices, offsets), per_sample_weights, Options::new())
}

/// Also counts what is out of bounds. That makes it no pure function, so compiled graphs use the one above.
#[operator(fbgemm_rs)]
fn tbe_inference_counting(
    context: &Context,
    plan: &str,
    weights: TensorArg,
    indices: View,
    offsets: View,
    per_sample_weights: Option<View>,
    warning: ViewMut,
) -> Result<Tensor> {
    let options = Options::new().with_warning(warning);
    lookup(context, plan, weights, Batch::new(indices, offsets), per_sample_weights, options)
}

/// `table` is `[rows, row bytes]`.
#[operator(fbgemm_rs, fake = ())]
fn tbe_update_rows(context: &Context, table: TensorArgMut, indices: View, rows: View) -> Result<()> {
    let written = table.view_mut()?;
    gates::writing(context, slice::from_ref(table.tensor), || replace_rows(context, written, indices, rows))
}

#[operator(fbgemm, device = update_weights, fake = ())]
fn emb_inplace_update(
    context: &Context,
    dev_weights: TensorArgMut,
    uvm_weights: TensorArgMut,
    weights_placements: View,
    weights_offsets: View,
    weights_tys: View,
    D_offsets: View,
    update_weights: View,
    update_table_indices: View,
    update_row_indices: View,
    update_offsets: View,
    #[default(1)] row_alignment: usize,
    #[default(None)] lxu_cache_weights: Option<ViewMut>,
    #[default(None)] lxu_cache_locations: Option<View>,
) -> Result<()> {
    let described = Described {
        buffers: [dev_weights.view_mut()?, uvm_weights.view_mut()?],
        placements: weights_placements,
        starts: weights_offsets,
        types: weights_tys,
        columns: D_offsets,
        bytes: update_weights,
        tables: update_table_indices,
        rows: update_row_indices,
        offsets: update_offsets,
        row_alignment,
        cache: lxu_cache_weights.zip(lxu_cache_locations),
    };
    let update =
        || gates::writing(context, slice::from_ref(uvm_weights.tensor), || update_described(context, described));
    // Buffers in one storage have one gate.
    if dev_weights.tensor.storage_address(dev_weights.name)? == uvm_weights.tensor.storage_address(uvm_weights.name)? {
        return update();
    }
    gates::writing(context, slice::from_ref(dev_weights.tensor), update)
}
