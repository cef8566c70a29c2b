//! FBGEMM's two operators for zero-collision hashing. Where its schemas have no optional result, `None` is an undefined
//! tensor.

use super::pruning::{zch_find, zch_take};
use crate::arguments::{TensorArg, TensorArgMut};
use crate::borrows::Borrows;
use crate::devices::TorchDevice;
use crate::shim;
use crate::tensor::TorchTensor;
use fbgemm::{Context, DType, Error, Result, View};
use fbgemm_torch_macros::operator;
use std::time::{SystemTime, UNIX_EPOCH};

/// What FBGEMM's integer arguments are when they are not given.
const UNSET: i64 = -1;

#[operator(fbgemm, explicit)]
fn create_zch_buffer(
    size: i64,
    #[default(false)] support_evict: bool,
    #[default(None)] device: Option<TorchDevice>,
    #[default(false)] long_type: bool,
) -> Result<(TorchTensor, TorchTensor)> {
    if !(0..1 << 60).contains(&size) {
        return Err(Error::invalid("size", "at least 0 and below 2^60", size));
    }
    let device = device.map_or(Ok(TorchDevice::cpu()), |device| device.resolved("device"))?;
    let free_slots = |dtype| TorchTensor::full(device, shim::code(dtype)?, &[size, 1], -1);
    let identities = free_slots(if long_type { DType::I64 } else { DType::I32 })?;
    let metadata = if support_evict { free_slots(DType::I32)? } else { TorchTensor::undefined()? };
    Ok((identities, metadata))
}

fn require(holds: bool, argument: &str, sentence: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::bad_argument(argument, sentence)) }
}

fn hours_since_1970() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| (time.as_secs() / 3600) as i64)
}

/// FBGEMM's schema does not say what this writes. A compiler sees it decomposed, into operators that do.
#[operator(fbgemm)]
fn zero_collision_hash(
    context: &Context,
    borrows: &Borrows,
    input: View,
    #[unmarked] identities: TensorArgMut,
    max_probe: usize,
    #[default(false)] circular_probe: bool,
    #[default(-1)] exp_hours: i64,
    #[default(false)] readonly: bool,
    #[default(None)] local_sizes: Option<View>,
    #[default(None)] offsets: Option<View>,
    #[unmarked]
    #[default(None)]
    metadata: Option<TensorArgMut>,
    #[default(false)] output_on_uvm: bool,
    #[default(false)] disable_fallback: bool,
    #[name("_modulo_identity_DPRECATED")]
    #[default(false)]
    by_second_hash: bool,
    #[default(None)] input_metadata: Option<TensorArg>,
    #[default(-1)] eviction_threshold: i64,
    #[default(0)] eviction_policy: i64,
    #[default(-1)] opt_in_prob: i64,
    #[default(-1)] num_reserved_slots: i64,
    #[default(None)] opt_in_rands: Option<TensorArg>,
    #[unmarked]
    #[default(None)]
    runtime_meta: Option<TensorArgMut>,
) -> Result<(TorchTensor, TorchTensor)> {
    let shape = identities.tensor.geometry("identities")?.shape;
    if !matches!(shape[..], [_, 1]) {
        let sentence = format_args!("`identities` must have one column, but is of shape {shape:?}");
        return Err(Error::bad_argument("identities", sentence));
    }
    if !matches!(eviction_policy, 0 | 1) {
        return Err(Error::invalid("eviction_policy", "0 or 1", eviction_policy));
    }
    if !matches!((opt_in_prob, num_reserved_slots), (UNSET, UNSET) | (0..=100, 1..)) {
        let sentence = format_args!(
            "`opt_in_prob` and `num_reserved_slots` must be -1, or a percentage and above 0, \
             but are {opt_in_prob} and {num_reserved_slots}"
        );
        return Err(Error::bad_argument("opt_in_prob", sentence));
    }
    let reserved = num_reserved_slots.max(0) as usize;
    let fallback = !disable_fallback;
    let by_remainder = !by_second_hash;
    let deliver = |slots: TorchTensor| match output_on_uvm {
        true => slots.to("slots", TorchDevice::cpu(), slots.dtype_code()?),
        false => Ok(slots),
    };
    if readonly {
        let identities = identities.read_only().view()?;
        let slots = zch_find(
            context,
            input,
            identities,
            max_probe,
            reserved,
            circular_probe,
            fallback,
            by_remainder,
            offsets,
            local_sizes,
        )?;
        return Ok((deliver(slots.into())?, TorchTensor::undefined()?));
    }

    let has_stamps = input_metadata.is_some();
    let has_threshold = eviction_threshold != UNSET;
    let evicts_oldest = eviction_policy == 1;
    let expires = exp_hours > 0 || eviction_threshold > 0 || evicts_oldest;
    require(exp_hours <= 0 || !(has_stamps || has_threshold), "exp_hours", "`exp_hours` excludes `input_metadata`")?;
    require(
        has_stamps == has_threshold,
        "input_metadata",
        "`input_metadata` and `eviction_threshold` must come together",
    )?;
    require(expires == metadata.is_some(), "metadata", "`metadata` must be given if and only if slots can expire")?;

    let mut stamps = input_metadata.map(TensorArg::view).transpose()?;
    let mut threshold = eviction_threshold;
    let this_hour;
    if expires && !has_stamps {
        let hour = hours_since_1970();
        let device = identities.tensor.torch_device("identities")?;
        this_hour = TorchTensor::full(device, shim::code(DType::I32)?, &[1], hour as i32)?;
        stamps = Some(borrows.view("input_metadata", &this_hour)?);
        threshold = if exp_hours > 0 { hour - exp_hours } else { UNSET };
    }
    let threshold = i32::try_from(threshold).map_err(|_| Error::invalid("eviction_threshold", "an i32", threshold))?;

    let mut draws = opt_in_rands.map(TensorArg::view).transpose()?;
    let zeros;
    if opt_in_prob == 0 && draws.is_none() {
        zeros = context.zeros(input.dtype(), input.shape())?;
        draws = Some(zeros.view());
    }

    let (slots, evicted) = zch_take(
        context,
        input,
        identities.view_mut()?,
        max_probe,
        reserved,
        circular_probe,
        fallback,
        by_remainder,
        offsets,
        local_sizes,
        metadata,
        stamps,
        threshold,
        evicts_oldest,
        draws,
        opt_in_prob,
        runtime_meta.map(TensorArgMut::view_mut).transpose()?,
    )?;
    let evicted = if expires { evicted.into() } else { TorchTensor::undefined()? };
    Ok((deliver(slots.into())?, evicted))
}
