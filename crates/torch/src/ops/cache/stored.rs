//! Tables in a store. They train through the operators of `tbe_training`.

use crate::call::Call;
use crate::ops::size;
use crate::ops::tbe_training::sources::{SOURCES, with_stored};
use crate::stack::operators;
use crate::tensor::TorchTensor;
use fbgemm::cache::{self, Usage};
use fbgemm::tbe::Slot;
use fbgemm::{Element, Error, Result, Tensor};
use fbgemm_core::internal::validate;

fn run<T>(module: i64, call: &Call, body: impl FnOnce(&mut cache::StoredBags) -> Result<T>) -> Result<T> {
    with_stored(SOURCES.get("module", module)?.stored("module")?, call, body)
}

/// A one-dimensional argument's elements, which must be `len` if that is given.
fn list<T: Element>(call: &Call, name: &'static str, tensor: &TorchTensor, len: Option<usize>) -> Result<Vec<T>> {
    let view = call.view(name, tensor)?;
    validate::vector(name, &view, &[T::DTYPE], &call.context)?;
    validate::len(name, &view, len.unwrap_or(view.len()))?;
    call.context.to_vec(view)
}

/// No name means the weights.
fn slot(name: Option<String>) -> Result<Option<Slot>> {
    let find = |name: String| {
        Slot::ALL.iter().copied().find(|slot| slot.name() == name).ok_or_else(|| Error::invalid("slot", "known", name))
    };
    name.map(find).transpose()
}

operators! {
    // The ids are on the CPU, as are the results.
    fbgemm_rs "(int module, int table, str? slot, Tensor ids) -> Tensor"
    fn stored_read(module: i64, table: i64, name: Option<String>, ids: TorchTensor) -> Result<Tensor> {
        let call = Call::on("ids", &ids)?;
        run(module, &call, |bags| bags.read(size("table", table)?, slot(name)?, call.view("ids", &ids)?.as_slice()?))
    }

    fbgemm_rs "(int module, int table, str? slot, Tensor ids, Tensor values) -> ()"
    fn stored_write(module: i64, table: i64, name: Option<String>, ids: TorchTensor, values: TorchTensor) -> Result<()> {
        let call = Call::on("values", &values)?;
        let (ids, values) = (call.view("ids", &ids)?.as_slice()?, call.view("values", &values)?);
        run(module, &call, |bags| bags.write(size("table", table)?, slot(name)?, ids, values))
    }

    // The id, the time and the count of each row that exists, on the device of `like`.
    fbgemm_rs "(int module, int table, Tensor like) -> (Tensor, Tensor, Tensor)"
    fn stored_rows(module: i64, table: i64, like: TorchTensor) -> Result<(Tensor, Tensor, Tensor)> {
        let call = Call::on("like", &like)?;
        let rows = run(module, &call, |bags| bags.rows(size("table", table)?))?;
        let ids: Vec<_> = rows.iter().map(|(id, _)| *id).collect();
        let times: Vec<_> = rows.iter().map(|(_, usage)| usage.time as i64).collect();
        let counts: Vec<_> = rows.iter().map(|(_, usage)| usage.count).collect();
        Ok((call.context.copy(&ids)?, call.context.copy(&times)?, call.context.copy(&counts)?))
    }

    // Gives these rows what `stored_rows` gave for them, and drops the table's others.
    fbgemm_rs "(int module, int table, Tensor ids, Tensor times, Tensor counts) -> ()"
    fn stored_retain(module: i64, table: i64, ids: TorchTensor, times: TorchTensor, counts: TorchTensor) -> Result<()> {
        let call = Call::on("ids", &ids)?;
        let ids: Vec<i64> = list(&call, "ids", &ids, None)?;
        let times: Vec<i64> = list(&call, "times", &times, Some(ids.len()))?;
        let counts: Vec<f32> = list(&call, "counts", &counts, Some(ids.len()))?;
        let histories = times.into_iter().zip(counts).map(|(time, count)| Usage::new(time as u64, count));
        run(module, &call, |bags| bags.retain(size("table", table)?, ids.into_iter().zip(histories).collect()))
    }
}
