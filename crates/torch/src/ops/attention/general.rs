//! The operators behind all Python functions of attention. `_ops/attention.py` has their gradient.

use super::Call;
use crate::arguments::TensorArgMut;
use fbgemm::hstu::internal::{Names, SoftmaxResults};
use fbgemm::{Context, Error, Result, Tensor, View};
use fbgemm_torch_macros::operator;

const OF_MHA: Names =
    Names { query_offsets: "seq_offsets", key_offsets: "seq_offsets", divisor: "max_seq_len", ..Names::FBGEMM };

/// By the numbers of `Caller` in Python.
const CALLERS: [Names; 9] = [
    Names::FBGEMM,
    Names { operator: "hstu_attn_qkvpacked_func", ..Names::FBGEMM },
    Names { operator: "hstu_mha", ..OF_MHA },
    Names { operator: "delta_hstu_mha", ..OF_MHA },
    Names {
        operator: "ragged_attention",
        query_offsets: "query_offsets",
        key_offsets: "offsets",
        bias: "bias",
        divisor: "divisor",
    },
    Names { operator: "hstu_varlen_fwd_80", ..Names::FBGEMM },
    Names { operator: "hstu_varlen_fwd_90", ..Names::FBGEMM },
    Names { operator: "hstu_varlen_bwd_80", ..Names::FBGEMM },
    Names { operator: "hstu_varlen_bwd_90", ..Names::FBGEMM },
];

/// An operator whose own parameters stand around those of a [`Call`], which are in the order of Python's `Options`.
macro_rules! with_call {
    (
        #[operator($($options:tt)*)]
        fn $name:ident([$($before:tt)*], $call:ident, [$($after:tt)*]) -> Result<$results:tt> $body:block
    ) => {
        #[operator($($options)*)]
        fn $name(
            $($before)*,
            q: View,
            k: View,
            v: View,
            bias: Option<View>,
            caller: usize,
            query_offsets: View,
            key_offsets: View,
            alpha: f64,
            #[symbolic] divisor: i64,
            window_left: i64,
            window_right: i64,
            softmax: bool,
            num_targets: Option<View>,
            target_group_size: usize,
            num_contexts: Option<View>,
            contextual_seq_len: usize,
            min_full_attn_seq_len: usize,
            attn_scale: Option<View>,
            seqused_q: Option<View>,
            seqused_k: Option<View>,
            func: Option<View>,
            $($after)*
        ) -> Result<$results> {
            let unknown = || Error::invalid("caller", format_args!("below {}", CALLERS.len()), caller);
            let $call = Call {
                names: *CALLERS.get(caller).ok_or_else(unknown)?,
                q,
                k,
                v,
                query_offsets,
                key_offsets,
                seqused_q,
                seqused_k,
                alpha,
                divisor,
                softmax,
                window: [window_left, window_right],
                num_contexts,
                contextual_seq_len,
                num_targets,
                target_group_size,
                min_full_attn_seq_len,
                func,
                bias,
                attn_scale,
            };
            $body
        }
    };
}

with_call! {
    #[operator(fbgemm_rs, fake = (
        empty(q, [q.shape[0], q.shape[1], v.shape[2]]),
        if softmax { empty(q, [q.shape[1], q.shape[0]], float32) },
    ))]
    fn attention(
        [context: &Context],
        call,
        [
            #[default(None)] kv_cache: Option<View>,
            #[default(None)] page_offsets: Option<View>,
            #[default(None)] page_ids: Option<View>,
            #[default(None)] last_page_lens: Option<View>,
        ]
    ) -> Result<(Tensor, Option<Tensor>)> {
        let attended = call.paged_attention([kv_cache, page_offsets, page_ids, last_page_lens])?.run(context)?;
        Ok((attended.output, attended.log_sums))
    }
}

with_call! {
    #[operator(fbgemm_rs, fake = (like(q), like(k), like(v), if learns_bias { like(bias) }))]
    fn attention_backward(
        [
            context: &Context,
            dout: View,
            output: Option<View>,
            log_sums: Option<View>,
            log_sum_gradient: Option<View>,
            learns_bias: bool
        ],
        call,
        []
    ) -> Result<(Tensor, Tensor, Tensor, Option<Tensor>)> {
        let results = output.zip(log_sums).map(|(output, log_sums)| SoftmaxResults { output, log_sums, log_sum_gradient });
        let gradients = call.attention(learns_bias)?.backward_of(context, results, dout)?;
        Ok((gradients.queries, gradients.keys, gradients.values, gradients.bias))
    }
}

with_call! {
    #[operator(fbgemm_rs, fake = ())]
    fn attention_backward_into(
        [context: &Context, dq: TensorArgMut, dk: TensorArgMut, dv: TensorArgMut, dout: View],
        call,
        []
    ) -> Result<()> {
        call.backward_into(context, false, dout, [dq, dk, dv]).map(drop)
    }
}
