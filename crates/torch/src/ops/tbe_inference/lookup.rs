//! The operators under the inference module, and the update of its rows.

use crate::call::Call;
use crate::ops::size;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use crate::{gates, plans};
use fbgemm::inference::ops::{self, Options};
use fbgemm::inference::{Batch, Pooling, RowType};
use fbgemm::internal::{Described, replace_rows, stored_rows, update_described};
use fbgemm::{DType, Device, Result, Tensor};

fn look_up(
    plan: &str,
    [weights, indices, offsets]: [&TorchTensor; 3],
    scales: &Option<TorchTensor>,
    warning: Option<&TorchTensor>,
) -> Result<Tensor> {
    let call = Call::on("weights", weights)?;
    let (plan, options) = (plans::inference(&call.context, plan)?, Options::new());
    let options =
        if let Some(count) = warning { options.with_warning(call.view_mut("warning", count)?) } else { options };
    let (tables, batch) =
        (call.view("weights", weights)?, Batch::new(call.view("indices", indices)?, call.view("offsets", offsets)?));
    gates::reading(&call.context, std::slice::from_ref(weights), || {
        if plan.pooling() != Pooling::None {
            let batch = call.optional("per_sample_weights", scales)?.map_or(batch, |scales| batch.with_weights(scales));
            return ops::lookup(&call.context, &plan, tables, &batch, options);
        }
        // As in FBGEMM, weights belong to pooling, and a CPU hands out rows of 8 bits as they are.
        let as_stored =
            plan.output_dtype() == DType::U8 && plan.tables().iter().all(|table| table.row_type == RowType::Int8);
        if as_stored && call.context.device() == Device::Cpu {
            return stored_rows(&call.context, &plan, tables, &batch, options);
        }
        ops::lookup(&call.context, &plan, tables, &batch, options)
    })
}

operators! {
    fbgemm_rs "(str plan, Tensor weights, Tensor indices, Tensor offsets, Tensor? per_sample_weights) -> Tensor"
    fn tbe_inference(plan: String, weights: TorchTensor, indices: TorchTensor, offsets: TorchTensor, scales: Option<TorchTensor>) -> Result<Tensor> {
        look_up(&plan, [&weights, &indices, &offsets], &scales, None)
    }

    // Also counts the repairs, which makes it no function of its arguments, so compiled graphs use the one above.
    fbgemm_rs "(str plan, Tensor weights, Tensor indices, Tensor offsets, Tensor? per_sample_weights, Tensor(a!) warning) -> Tensor"
    fn tbe_inference_counting(
        plan: String, weights: TorchTensor, indices: TorchTensor, offsets: TorchTensor, scales: Option<TorchTensor>, warning: TorchTensor,
    ) -> Result<Tensor> {
        look_up(&plan, [&weights, &indices, &offsets], &scales, Some(&warning))
    }

    // `table` is `[rows, row bytes]`.
    fbgemm_rs "(Tensor(a!) table, Tensor indices, Tensor rows) -> ()"
    fn tbe_update_rows(table: TorchTensor, indices: TorchTensor, rows: TorchTensor) -> Result<()> {
        let call = Call::on("table", &table)?;
        let (indices, rows) = (call.view("indices", &indices)?, call.view("rows", &rows)?);
        let written = call.view_mut("table", &table)?;
        gates::writing(&call.context, std::slice::from_ref(&table), || replace_rows(&call.context, written, indices, rows))
    }

    fbgemm "(Tensor(a!) dev_weights, Tensor(b!) uvm_weights, Tensor weights_placements, Tensor weights_offsets, Tensor weights_tys, \
        Tensor D_offsets, Tensor update_weights, Tensor update_table_indices, Tensor update_row_indices, Tensor update_offsets, \
        int row_alignment=1, Tensor(c!)? lxu_cache_weights=None, Tensor? lxu_cache_locations=None) -> ()"
    fn emb_inplace_update(
        own: TorchTensor, managed: TorchTensor, placements: TorchTensor, starts: TorchTensor, types: TorchTensor, columns: TorchTensor,
        bytes: TorchTensor, tables: TorchTensor, rows: TorchTensor, offsets: TorchTensor, row_alignment: i64,
        cache: Option<TorchTensor>, lines: Option<TorchTensor>,
    ) -> Result<()> {
        let call = Call::on("update_weights", &bytes)?;
        let cache = cache.as_ref().filter(|cache| !matches!(cache.is_defined(), Ok(false))).map(|cache| call.view_mut("lxu_cache_weights", cache));
        let described = Described {
            buffers: [call.view_mut("dev_weights", &own)?, call.view_mut("uvm_weights", &managed)?],
            placements: call.view("weights_placements", &placements)?,
            starts: call.view("weights_offsets", &starts)?,
            types: call.view("weights_tys", &types)?,
            columns: call.view("D_offsets", &columns)?,
            bytes: call.view("update_weights", &bytes)?,
            tables: call.view("update_table_indices", &tables)?,
            rows: call.view("update_row_indices", &rows)?,
            offsets: call.view("update_offsets", &offsets)?,
            row_alignment: size("row_alignment", row_alignment)?,
            cache: cache.transpose()?.zip(call.optional("lxu_cache_locations", &lines)?),
        };
        let update = || gates::writing(&call.context, std::slice::from_ref(&managed), || update_described(&call.context, described));
        if own.storage_address() == managed.storage_address() { update() } else { gates::writing(&call.context, std::slice::from_ref(&own), update) }
    }
}
