//! The operators on the indices of pruned tables.

use crate::call::Call;
use crate::plans;
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::inference::Batch;
use fbgemm::inference::ops::{self, Remapping};
use fbgemm::{Result, Tensor};

fn remapping<'a>(
    call: &Call,
    hashed: bool,
    entries: &'a TorchTensor,
    starts: &'a TorchTensor,
) -> Result<Remapping<'a>> {
    Ok(if hashed {
        Remapping::hash_map(call.view("hash_table", entries)?, call.view("hash_table_offsets", starts)?)
    } else {
        Remapping::array(call.view("index_remappings", entries)?, call.view("index_remappings_offsets", starts)?)
    })
}

fn batch<'a>(call: &Call, indices: &'a TorchTensor, offsets: &'a TorchTensor) -> Result<Batch<'a>> {
    Ok(Batch::new(call.view("indices", indices)?, call.view("offsets", offsets)?))
}

fn remap(hashed: bool, [indices, offsets, entries, starts]: [TorchTensor; 4]) -> Result<Tensor> {
    let call = Call::on("indices", &indices)?;
    ops::remap(&call.context, &remapping(&call, hashed, &entries, &starts)?, &batch(&call, &indices, &offsets)?)
}

fn remap_rows(hashed: bool, [rows, tables, entries, starts]: [TorchTensor; 4]) -> Result<Tensor> {
    let call = Call::on("update_row_indices", &rows)?;
    let (tables, rows) = (call.view("update_table_indices", &tables)?, call.view("update_row_indices", &rows)?);
    ops::remap_rows(&call.context, &remapping(&call, hashed, &entries, &starts)?, tables, rows)
}

operators! {
    fbgemm "(Tensor indices, Tensor offsets, Tensor index_remappings, Tensor index_remappings_offsets) -> Tensor"
    fn pruned_array_lookup(indices: TorchTensor, offsets: TorchTensor, entries: TorchTensor, starts: TorchTensor) -> Result<Tensor> {
        remap(false, [indices, offsets, entries, starts])
    }

    fbgemm "(Tensor indices, Tensor offsets, Tensor hash_table, Tensor hash_table_offsets) -> Tensor"
    fn pruned_hashmap_lookup(indices: TorchTensor, offsets: TorchTensor, entries: TorchTensor, starts: TorchTensor) -> Result<Tensor> {
        remap(true, [indices, offsets, entries, starts])
    }

    fbgemm "(Tensor indices, Tensor dense_indices, Tensor offsets, Tensor(a!) hash_table, Tensor hash_table_offsets) -> ()"
    fn pruned_hashmap_insert(indices: TorchTensor, rows: TorchTensor, offsets: TorchTensor, entries: TorchTensor, starts: TorchTensor) -> Result<()> {
        let call = Call::on("hash_table", &entries)?;
        let (batch, rows) = (batch(&call, &indices, &offsets)?, call.view("dense_indices", &rows)?);
        let starts = call.view("hash_table_offsets", &starts)?;
        call.change("hash_table", &entries, |entries| ops::hash_map_insert(&call.context, entries, starts, &batch, rows))
    }

    fbgemm "(Tensor update_row_indices, Tensor update_table_indices, Tensor index_remappings, Tensor index_remappings_offsets) -> Tensor"
    fn pruned_array_lookup_from_row_idx(rows: TorchTensor, tables: TorchTensor, entries: TorchTensor, starts: TorchTensor) -> Result<Tensor> {
        remap_rows(false, [rows, tables, entries, starts])
    }

    fbgemm_rs "(Tensor update_row_indices, Tensor update_table_indices, Tensor entries, Tensor entry_offsets, bool hashed) -> Tensor"
    fn tbe_remap_rows(rows: TorchTensor, tables: TorchTensor, entries: TorchTensor, starts: TorchTensor, hashed: bool) -> Result<Tensor> {
        remap_rows(hashed, [rows, tables, entries, starts])
    }

    // With a module's features and bounds rules.
    fbgemm_rs "(Tensor indices, Tensor offsets, Tensor entries, Tensor entry_offsets, bool hashed, Tensor original_rows, str plan) -> Tensor"
    fn tbe_remap(
        indices: TorchTensor, offsets: TorchTensor, entries: TorchTensor, starts: TorchTensor, hashed: bool, rows: TorchTensor, plan: String,
    ) -> Result<Tensor> {
        let call = Call::on("indices", &indices)?;
        let plan = plans::inference(&call.context, &plan)?;
        let (features, remapping) = (plan.shapes().feature_tables(), remapping(&call, hashed, &entries, &starts)?);
        let remapping = remapping.with_features(&features).with_original_rows(call.view("original_rows_per_table", &rows)?);
        ops::remap(&call.context, &remapping.with_bounds_check(plan.bounds_check()), &batch(&call, &indices, &offsets)?)
    }
}
