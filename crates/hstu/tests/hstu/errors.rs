//! Bad offsets, counts and pages are errors that name the value, and leave the context usable.

use fbgemm_core::{Context, DType, Device, ErrorKind, Result, View};
use fbgemm_hstu::{Attended, Attention, Mask, Pages, Pool};
use fbgemm_testkit::{Suite, assert_error, floats, integers, to_f64};

pub fn add(suite: &mut Suite) {
    suite.on_devices_sparingly("bad_lists_are_errors", bad_lists_are_errors);
    suite.on_gpus_sparingly("bad_lists_give_zeros_until_reported", bad_lists_give_zeros_until_reported);
    suite.once("bad_arguments_are_errors", bad_arguments_are_errors);
}

/// Two sequences of 4 and 6 tokens, whose histories of 3 and 5 are in pages of 4.
#[derive(Clone, Copy)]
struct Lists {
    offsets: [i64; 3],
    used: Option<[i64; 2]>,
    contexts: [i64; 2],
    targets: [i64; 2],
    bias_side: usize,
    /// The offsets, the ids and the last lengths.
    pages: Option<([i64; 3], [i64; 3], [i64; 2])>,
}

const GOOD: Lists =
    Lists { offsets: [0, 4, 10], used: None, contexts: [1, 1], targets: [1, 1], bias_side: 6, pages: None };

impl Lists {
    fn run(self, context: &Context) -> Result<Attended> {
        let list = |values: &[i64]| integers(context, DType::I64, values);
        let ones = floats(context, DType::F16, &[1.0; 256]);
        let shaped = |shape: &[usize]| ones.view().narrow(0, 0, shape.iter().product())?.reshape(shape);
        let rows = shaped(&[10, 1, 8])?;
        let [offsets, contexts, targets] = [&self.offsets[..], &self.contexts, &self.targets].map(list);
        let used = self.used.map(|used| list(&used));
        let pages = self.pages.map(|(offsets, ids, last_lengths)| [&offsets[..], &ids, &last_lengths].map(list));
        let mut attention = Attention::new(rows, rows, rows, &offsets)
            .mask(Mask::causal().with_contexts(&contexts).with_targets(&targets))
            .bias(shaped(&[2, 1, self.bias_side, self.bias_side])?);
        if let Some(used) = &used {
            attention = attention.used_keys(used);
        }
        if let Some([offsets, ids, last_lengths]) = &pages {
            attention = attention.pages(Pages::new(shaped(&[4, 2, 4, 1, 8])?, offsets, ids, last_lengths));
        }
        attention.run(context)
    }
}

fn bad_lists_are_errors(context: &Context) {
    let paged = |offsets, ids, last_lengths| Lists { pages: Some((offsets, ids, last_lengths)), ..GOOD };
    let cases = [
        (Lists { offsets: [-1, 4, 10], ..GOOD }, "`cu_seqlens_k[0]` must be at least 0, but is -1"),
        (Lists { offsets: [0, 4, 3], ..GOOD }, "`cu_seqlens_k[2]` must be at least 4, but is 3"),
        (Lists { offsets: [0, 4, 1 << 40], ..GOOD }, "`cu_seqlens_k[2]` must be at most 10, but is 1099511627776"),
        (Lists { bias_side: 5, ..GOOD }, "`cu_seqlens_k[2]` must be at most 9, but is 10"),
        (Lists { used: Some([5, 6]), ..GOOD }, "`seqused_k[0]` must be at most 4, but is 5"),
        (Lists { targets: [1, 7], ..GOOD }, "`num_targets[1]` must be at most 6, but is 7"),
        (Lists { targets: [-2, 1], ..GOOD }, "`num_targets[0]` must be at least 0, but is -2"),
        (Lists { contexts: [4, 1], ..GOOD }, "`num_contexts[0]` must be at most 3, but is 4"),
        (paged([0, 1, 2], [3, 0, 2], [3, 1]), "`page_offsets[2]` must be 3, but is 2"),
        (paged([0, 1, 4], [3, 0, 2], [3, 1]), "`page_offsets[2]` must be at most 3, but is 4"),
        (paged([0, 1, 3], [3, 0, 4], [3, 1]), "`page_ids[2]` must be at least 0 and below 4, but is 4"),
        (paged([0, 1, 3], [3, 0, 2], [4, 1]), "`last_page_lens[0]` must be 3, but is 4"),
    ];
    let good = to_f64(context, &GOOD.run(context).unwrap().output);
    for (lists, message) in cases {
        assert_error(lists.run(context), ErrorKind::OutOfBounds, &["hstu_attn_varlen_func", message]);
    }
    assert_eq!(to_f64(context, &paged([0, 1, 3], [3, 0, 2], [3, 1]).run(context).unwrap().output), good);

    // These histories overlap, and are long enough for a GPU to cut them into pieces.
    let rows = floats(context, DType::F16, &[1.0; 1200 * 8]);
    let rows = rows.view().reshape(&[1200, 1, 8]).unwrap();
    let offsets = integers(context, DType::I32, &[0, 1100, 9, 1200]);
    let pooled = Pool::new(rows.narrow(0, 0, 3).unwrap(), rows, &offsets).run(context);
    let message = "`offsets[2]` must be at least 1100, but is 9";
    assert_error(pooled, ErrorKind::OutOfBounds, &["single_query_attention", message]);
}

fn bad_lists_give_zeros_until_reported(context: &Context) {
    let context = &context.clone().with_strict(false);
    let attended = Lists { offsets: [0, 4, 3], ..GOOD }.run(context).unwrap();
    assert_error(context.check(), ErrorKind::OutOfBounds, &["`cu_seqlens_k[2]`"]);
    assert_eq!(to_f64(context, &attended.output), [0.0; 80]);
}

fn bad_arguments_are_errors() {
    let context = Context::cpu();
    let shaped = |shape: &[usize]| {
        // SAFETY: with strides of zero, it has one element.
        unsafe { View::from_raw_parts((&raw const ONE).cast(), DType::F32, Device::Cpu, shape, &vec![0; shape.len()]) }
    };
    static ONE: f32 = 1.0;
    let rows = shaped(&[4, 2, 8]).unwrap();
    let good = || Attention::new(rows, rows, rows, &[0, 4]);
    let cases = [
        (Attention::new(rows, shaped(&[4, 1, 8]).unwrap(), rows, &[0, 4]), "`k` must be of shape [4, 2, 8]"),
        (Attention::new(rows, rows, shaped(&[4, 2, 257]).unwrap(), &[0, 4]), "of 1 to 256 elements"),
        (good().query_offsets(&[0, 2, 4]), "`cu_seqlens_q` must be 2 elements long"),
        (good().mask(Mask::none().with_targets(&[1])), "`num_targets` needs a causal mask"),
        (good().mask(Mask::causal().with_target_group_size(0)), "`target_group_size` must be at least 1, but is 0"),
        (good().mask(Mask::none().with_intervals(View::from(&[0; 8]).reshape(&[1, 2, 4]).unwrap())), "an odd number"),
        (good().bias(shaped(&[1, 3, 4, 4]).unwrap()), "`rab` must be of shape [1, 2 or 1,"),
        (good().query_scales(&[1.0f32; 3]), "`attn_scale` must be of shape [4]"),
        (good().alpha(f32::NAN), "`alpha` must be finite"),
    ];
    good().run(&context).unwrap();
    for (attention, message) in cases {
        assert_error(attention.run(&context), ErrorKind::InvalidArgument, &[message]);
    }
}
