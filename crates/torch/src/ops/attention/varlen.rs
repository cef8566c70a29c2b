//! FBGEMM's four operators. Those for Ampere and for Hopper differ only in their arguments, and run on every device.
//! Where a schema has no optional result, `None` is an undefined tensor.

use super::Call;
use crate::arguments::{OperatorName, TensorArg, TensorArgMut};
use crate::tensor::TorchTensor;
use fbgemm::hstu::internal::Names;
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

type Forward = (Tensor, TorchTensor);
type Backward = (TorchTensor, TorchTensor, TorchTensor, TorchTensor);

/// An operator whose own parameters stand before the lengths, between those and the mask, and after that. In its body
/// `$call` makes a [`Call`] of `q`, `k`, `v`, the bias and the intervals.
macro_rules! varlen {
    (fn $name:ident([$($before:tt)*], [$($between:tt)*], [$($after:tt)*], $call:ident) -> $results:ident $body:block) => {
        #[operator(fbgemm)]
        fn $name(
            name: OperatorName,
            $($before)*
            cu_seqlens_q: View,
            cu_seqlens_k: View,
            seqused_q: Option<View>,
            seqused_k: Option<View>,
            #[symbolic] max_seqlen_q: i64,
            #[symbolic] _max_seqlen_k: i64,
            #[symbolic] #[default(-1)] scaling_seqlen: i64,
            $($between)*
            #[default(None)] num_contexts: Option<View>,
            #[default(None)] num_targets: Option<View>,
            #[default(1)] target_group_size: usize,
            #[default(-1)] window_size_left: i64,
            #[default(-1)] window_size_right: i64,
            #[default(1.)] alpha: f64,
            $($after)*
        ) -> Result<$results> {
            let $call = |q, k, v, bias, func| Call {
                names: Names { operator: name, ..Names::FBGEMM },
                q,
                k,
                v,
                query_offsets: cu_seqlens_q,
                key_offsets: cu_seqlens_k,
                seqused_q,
                seqused_k,
                alpha,
                divisor: if scaling_seqlen == -1 { max_seqlen_q } else { scaling_seqlen },
                softmax: false,
                window: [window_size_left, window_size_right],
                num_contexts,
                contextual_seq_len: 0,
                num_targets,
                target_group_size,
                min_full_attn_seq_len: 0,
                func,
                bias,
                attn_scale: None,
            };
            $body
        }
    };
}

fn refuse_fp8(quant_mode: i64) -> Result<()> {
    if quant_mode == -1 { Ok(()) } else { Err(Error::invalid("quant_mode", "-1, since FP8 is left out", quant_mode)) }
}

/// The second result is the bias, which FBGEMM pads and callers pass on to the backward pass.
fn forward<'a>(
    context: &Context,
    call: &Call<'a>,
    rab: Option<TensorArg<'_>>,
    paging: [Option<View<'a>>; 4],
) -> Result<Forward> {
    let output = call.paged_attention(paging)?.run(context)?.output;
    Ok((output, rab.map_or_else(TorchTensor::undefined, |rab| rab.tensor.try_clone())?))
}

fn backward(
    context: &Context,
    call: &Call<'_>,
    dout: View<'_>,
    destinations: [Option<TensorArgMut<'_>>; 3],
    has_drab: bool,
) -> Result<Backward> {
    if has_drab && call.bias.is_none() {
        return Err(Error::invalid("rab", "given with `has_drab`", "None"));
    }
    let or_none =
        |gradient: Option<Tensor>| gradient.map_or_else(TorchTensor::undefined, |gradient| Ok(gradient.into()));
    if let [Some(dq), Some(dk), Some(dv)] = destinations {
        let drab = call.backward_into(context, has_drab, dout, [dq, dk, dv])?;
        return Ok((dq.tensor.try_clone()?, dk.tensor.try_clone()?, dv.tensor.try_clone()?, or_none(drab)?));
    }
    let gradients = call.attention(has_drab)?.backward_of(context, None, dout)?;
    let deliver = |gradient: Tensor, destination: Option<TensorArgMut<'_>>| {
        let Some(destination) = destination else { return Ok(gradient.into()) };
        let view = destination.read_only().view()?;
        fbgemm_core::internal::validate::dtype(destination.name, &view, &[gradient.dtype()])?;
        fbgemm_core::internal::validate::shape(destination.name, &view, gradient.shape())?;
        destination.assign(gradient)?;
        destination.tensor.try_clone()
    };
    let [dq, dk, dv] = destinations;
    Ok((
        deliver(gradients.queries, dq)?,
        deliver(gradients.keys, dk)?,
        deliver(gradients.values, dv)?,
        or_none(gradients.bias)?,
    ))
}

varlen! {
    fn hstu_varlen_fwd_80(
        [context: &Context, q: View, k: View, v: View,],
        [],
        [
            #[default(None)] rab: Option<TensorArg>,
            #[default(None)] func: Option<View>,
            #[default(None)] kv_cache: Option<View>,
            #[default(None)] page_offsets: Option<View>,
            #[default(None)] page_ids: Option<View>,
            #[default(None)] last_page_lens: Option<View>,
        ],
        call
    ) -> Forward {
        let call = call(q, k, v, rab.map(TensorArg::view).transpose()?, func);
        forward(context, &call, rab, [kv_cache, page_offsets, page_ids, last_page_lens])
    }
}

varlen! {
    fn hstu_varlen_fwd_90(
        [context: &Context, q: View, k: View, v: View,],
        [],
        [
            #[default(None)] rab: Option<TensorArg>,
            #[default(None)] func: Option<View>,
            #[default(-1)] quant_mode: i64,
            #[default(-1)] _output_dtype: i64,
            #[default(None)] _vt: Option<TensorArg>,
            #[default(None)] _cu_seqlens_vt_descale: Option<TensorArg>,
            #[default(None)] _q_descale: Option<TensorArg>,
            #[default(None)] _k_descale: Option<TensorArg>,
            #[default(None)] _v_descale: Option<TensorArg>,
            #[default(None)] _vt_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_q_block_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_kv_block_descale: Option<TensorArg>,
        ],
        call
    ) -> Forward {
        refuse_fp8(quant_mode)?;
        forward(context, &call(q, k, v, rab.map(TensorArg::view).transpose()?, func), rab, [None; 4])
    }
}

varlen! {
    fn hstu_varlen_bwd_80(
        [context: &Context, dout: View, q: View, k: View, v: View,],
        [
            #[unmarked] #[default(None)] dq: Option<TensorArgMut>,
            #[unmarked] #[default(None)] dk: Option<TensorArgMut>,
            #[unmarked] #[default(None)] dv: Option<TensorArgMut>,
        ],
        [
            #[default(None)] rab: Option<View>,
            #[default(false)] has_drab: bool,
            #[default(None)] func: Option<View>,
            #[default(false)] _deterministic: bool,
        ],
        call
    ) -> Backward {
        backward(context, &call(q, k, v, rab, func), dout, [dq, dk, dv], has_drab)
    }
}

varlen! {
    fn hstu_varlen_bwd_90(
        [
            context: &Context,
            dout: View,
            _dout_t: Option<TensorArg>,
            q: View,
            _q_t: Option<TensorArg>,
            k: View,
            _k_t: Option<TensorArg>,
            v: View,
        ],
        [
            #[unmarked] #[default(None)] dq_: Option<TensorArgMut>,
            #[unmarked] #[default(None)] dk_: Option<TensorArgMut>,
            #[unmarked] #[default(None)] dv_: Option<TensorArgMut>,
        ],
        [
            #[default(-1)] quant_mode: i64,
            #[default(None)] rab: Option<View>,
            #[default(false)] has_drab: bool,
            #[default(None)] func: Option<View>,
            #[default(None)] _q_descale: Option<TensorArg>,
            #[default(None)] _qt_descale: Option<TensorArg>,
            #[default(None)] _k_descale: Option<TensorArg>,
            #[default(None)] _kt_descale: Option<TensorArg>,
            #[default(None)] _v_descale: Option<TensorArg>,
            #[default(None)] _do_descale: Option<TensorArg>,
            #[default(None)] _dot_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_qt_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_kt_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_q_block_descale: Option<TensorArg>,
            #[default(None)] _cu_seqlens_kv_block_descale: Option<TensorArg>,
            #[default(-1)] _output_dtype: i64,
            #[default(false)] _deterministic: bool,
        ],
        call
    ) -> Backward {
        refuse_fp8(quant_mode)?;
        backward(context, &call(q, k, v, rab, func), dout, [dq_, dk_, dv_], has_drab)
    }
}
