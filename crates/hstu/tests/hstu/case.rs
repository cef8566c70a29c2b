//! A call of attention as data: its random inputs, and the comparison of its results with the reference.

use crate::reference::Sum;
use fastrand::Rng;
use fbgemm_core::{Context, DType, Tensor, View};
use fbgemm_hstu::{Attention, Mask, Pages};
use fbgemm_testkit::{floats, integers, rounded, to_f64};

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    pub softmax: bool,
    pub portable: bool,
    pub scale: f32,
    /// The lengths of the sequences.
    pub keys: Vec<usize>,
    pub queries: Option<Vec<usize>>,
    /// Tokens that no sequence uses: before the first and after the last, and at the end of each slot.
    pub margin: usize,
    pub slack: usize,
    /// The elements between a token's rows and the next one's, which hold NaN.
    pub gap: usize,
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub contexts: Option<Vec<i64>>,
    pub context_count: i64,
    pub targets: Option<Vec<i64>>,
    pub group: usize,
    pub full: usize,
    /// Each of these is 0 if there is no such input.
    pub interval_heads: usize,
    pub bias_heads: usize,
    pub page_size: usize,
    pub query_scales: Option<Scales>,
}

#[derive(Clone, Copy, Debug)]
pub enum Scales {
    One,
    Each,
}

/// The bounds of each query's intervals.
const BOUNDS: usize = 5;

/// Dense, and rounded to the case's type. Tokens that no sequence uses hold NaN.
pub struct Inputs {
    pub query_tokens: usize,
    pub query_offsets: Vec<i64>,
    pub key_offsets: Vec<i64>,
    pub queries: Vec<f64>,
    pub keys: Vec<f64>,
    pub values: Vec<f64>,
    pub output_gradient: Vec<f64>,
    pub bias: Vec<f64>,
    pub query_scales: Vec<f64>,
    bounds: Vec<i64>,
}

impl Inputs {
    pub fn is_listed(&self, case: &Case, head: usize, token: usize, key: i64) -> bool {
        let bound = |i| self.bounds[(head % case.interval_heads * BOUNDS + i) * self.query_tokens + token];
        case.interval_heads == 0 || key < bound(0) || [1, 3].iter().any(|&i| (bound(i)..bound(i + 1)).contains(&key))
    }
}

/// `[tokens, heads, dim]` on a device, with gaps between its tokens.
pub struct Spaced {
    tensor: Tensor,
    shape: [usize; 3],
    gap: usize,
}

impl Spaced {
    pub fn view(&self) -> View<'_> {
        let [_, heads, dim] = self.shape;
        let (dtype, device) = (self.tensor.dtype(), self.tensor.device());
        let data = self.tensor.view().as_ptr().wrapping_add(self.gap * dtype.size());
        // SAFETY: the tensor has a gap and a token's rows for each token.
        unsafe { View::from_raw_parts(data, dtype, device, &self.shape, &[heads * dim + self.gap, dim, 1]) }.unwrap()
    }
}

#[track_caller]
pub fn assert_matches(context: &Context, case: &Case, what: &str, found: View<'_>, expected: &[Sum]) {
    let found = to_f64(context, found);
    assert_eq!(found.len(), expected.len(), "{what} of {case:?}");
    for (at, (found, due)) in found.iter().zip(expected).enumerate() {
        let (value, tolerance) = (due.value, due.tolerance(case.dtype));
        assert!((found - value).abs() <= tolerance, "{what}[{at}] is {found}, not {value} ± {tolerance}, in {case:?}");
    }
}

impl Case {
    /// Causal HSTU attention.
    pub fn new(dtype: DType, dim: usize, keys: &[usize]) -> Self {
        Self {
            dtype,
            heads: 2,
            dim,
            value_dim: dim,
            softmax: false,
            portable: false,
            scale: 1.0 / 64.0,
            keys: keys.to_vec(),
            queries: None,
            margin: 0,
            slack: 0,
            gap: 0,
            left: None,
            right: Some(0),
            contexts: None,
            context_count: 0,
            targets: None,
            group: 1,
            full: 0,
            interval_heads: 0,
            bias_heads: 0,
            page_size: 0,
            query_scales: None,
        }
    }

    pub fn alpha(&self) -> f32 {
        1.5 / (self.dim as f32).sqrt()
    }

    pub fn query_counts(&self) -> &[usize] {
        self.queries.as_ref().unwrap_or(&self.keys)
    }

    pub fn longest(&self) -> usize {
        self.keys.iter().chain(self.query_counts()).copied().max().unwrap_or(0)
    }

    pub fn inputs(&self) -> Inputs {
        let mut random = Rng::with_seed(self.dim as u64);
        let offsets_of = |lengths: &[usize]| {
            let mut offsets = vec![self.margin as i64];
            lengths.iter().for_each(|length| offsets.push(offsets[offsets.len() - 1] + (length + self.slack) as i64));
            offsets
        };
        let mut draw =
            |count: usize| -> Vec<f64> { (0..count).map(|_| rounded(self.dtype, 3.0 * random.f64() - 1.5)).collect() };
        let mut rows = |lengths: &[usize], dim: usize| {
            let unused = |tokens: usize| vec![f64::NAN; tokens * self.heads * dim];
            let slots =
                lengths.iter().flat_map(|length| [draw(length * self.heads * dim), unused(self.slack)].concat());
            [unused(self.margin), slots.collect(), unused(self.margin)].concat()
        };
        let query_offsets = offsets_of(self.query_counts());
        let query_tokens = query_offsets[self.keys.len()] as usize + self.margin;
        let scales = self.query_scales.map_or(0, |scales| if let Scales::One = scales { 1 } else { query_tokens });
        Inputs {
            queries: rows(self.query_counts(), self.dim),
            keys: rows(&self.keys, self.dim),
            values: rows(&self.keys, self.value_dim),
            output_gradient: rows(self.query_counts(), self.value_dim),
            bias: draw(self.keys.len() * self.bias_heads * self.longest().pow(2)),
            query_scales: draw(scales).iter().map(|scale| scale / 4.0).collect(),
            bounds: self.bounds(&query_offsets, query_tokens),
            key_offsets: offsets_of(&self.keys),
            query_offsets,
            query_tokens,
        }
    }

    /// A prefix and a window, which hide whole tiles and show others. Some queries get an interval from anywhere too.
    fn bounds(&self, offsets: &[i64], tokens: usize) -> Vec<i64> {
        let mut random = Rng::with_seed(3);
        let longest = self.longest() as i64;
        let mut bounds = vec![0; self.interval_heads * BOUNDS * tokens];
        for (head, token) in (0..self.interval_heads).flat_map(|head| (0..tokens).map(move |token| (head, token))) {
            let query = token as i64 - offsets.iter().rfind(|&&offset| offset <= token as i64).unwrap_or(&0);
            let mut column = [longest / 4 * (1 - head as i64), query - 9, query + 3, i32::MAX.into(), i32::MIN.into()];
            if query % 97 == 50 {
                column[3..].fill_with(|| random.i64(-9..longest + 9));
            }
            column.iter().enumerate().for_each(|(i, &bound)| bounds[(head * BOUNDS + i) * tokens + token] = bound);
        }
        bounds
    }

    pub fn spaced(&self, context: &Context, dense: &[f64], dim: usize) -> Spaced {
        let width = self.heads * dim;
        let values: Vec<_> = dense.chunks(width).flat_map(|row| [&vec![f64::NAN; self.gap], row].concat()).collect();
        Spaced {
            tensor: floats(context, self.dtype, &values),
            shape: [dense.len() / width, self.heads, dim],
            gap: self.gap,
        }
    }

    /// Moves each history into shuffled pages, and each sequence's targets into the rows of their queries.
    fn paged(&self, inputs: &Inputs) -> Paged {
        let width = self.heads * self.dim;
        let history = |at: usize| self.keys[at] - self.targets.as_ref().map_or(0, |counts| counts[at] as usize);
        let mut offsets = vec![0];
        (0..self.keys.len()).for_each(|at| offsets.push(offsets[at] + history(at).div_ceil(self.page_size) as i64));
        let mut ids: Vec<i64> = (0..offsets[self.keys.len()] + 1).collect();
        Rng::with_seed(5).shuffle(&mut ids);
        let mut cache = vec![f64::NAN; ids.len() * 2 * self.page_size * width];
        let mut halves = [(); 2].map(|()| vec![f64::NAN; inputs.queries.len()]);
        for (at, key) in (0..self.keys.len()).flat_map(|at| (0..self.keys[at]).map(move |key| (at, key))) {
            for (half, dense) in [&inputs.keys, &inputs.values].into_iter().enumerate() {
                let (to, row) = if key < history(at) {
                    let page = ids[offsets[at] as usize + key / self.page_size] as usize;
                    (&mut cache, (2 * page + half) * self.page_size + key % self.page_size)
                } else {
                    (
                        &mut halves[half],
                        inputs.query_offsets[at] as usize + self.query_counts()[at] + key - self.keys[at],
                    )
                };
                let token = inputs.key_offsets[at] as usize + key;
                to[row * width..][..width].copy_from_slice(&dense[token * width..][..width]);
            }
        }
        let last_length = |at| ((history(at) + self.page_size - 1) % self.page_size + 1) as i64;
        Paged { cache, halves, last_lengths: (0..self.keys.len()).map(last_length).collect(), offsets, ids }
    }

    /// Puts the inputs on the device, and calls `body` with the attention over them and the output's gradient.
    pub fn with_attention<T>(&self, context: &Context, inputs: &Inputs, body: impl FnOnce(Attention, View) -> T) -> T {
        let list = |values: &[i64]| integers(context, if self.gap > 0 { DType::I64 } else { DType::I32 }, values);
        let counts = |lengths: &[usize]| list(&lengths.iter().map(|&length| length as i64).collect::<Vec<_>>());
        let paged = (self.page_size > 0).then(|| self.paged(inputs));
        let [keys, values] = paged.as_ref().map_or([&inputs.keys, &inputs.values], |paged| paged.halves.each_ref());
        let queries = self.spaced(context, &inputs.queries, self.dim);
        let keys = self.spaced(context, keys, self.dim);
        let values = self.spaced(context, values, self.value_dim);
        let output_gradient = self.spaced(context, &inputs.output_gradient, self.value_dim);
        let [query_offsets, key_offsets] = [list(&inputs.query_offsets), list(&inputs.key_offsets)];
        let [used_queries, used_keys] = [counts(self.query_counts()), counts(&self.keys)];
        let [contexts, targets] = [&self.contexts, &self.targets].map(|counts| counts.as_deref().map(list));
        let bounds = integers(context, DType::I32, &inputs.bounds);
        let bias = floats(context, self.dtype, &inputs.bias);
        let query_scales = floats(context, DType::F32, &inputs.query_scales);
        let pages = paged.map(|paged| {
            (
                floats(context, self.dtype, &paged.cache),
                [&paged.offsets, &paged.ids, &paged.last_lengths].map(|l| list(l)),
            )
        });

        let mut mask = Mask::window(self.left, self.right)
            .with_context_count(self.context_count as usize)
            .with_target_group_size(self.group)
            .with_full_attention_for_last(self.full);
        if let Some(counts) = &contexts {
            mask = mask.with_contexts(counts);
        }
        if let Some(counts) = &targets {
            mask = mask.with_targets(counts);
        }
        if self.interval_heads > 0 {
            mask = mask
                .with_intervals(bounds.view().reshape(&[self.interval_heads, BOUNDS, inputs.query_tokens]).unwrap());
        }
        let mut attention = Attention::new(queries.view(), keys.view(), values.view(), &key_offsets)
            .query_offsets(&query_offsets)
            .mask(mask)
            .portable(self.portable)
            .alpha(self.alpha())
            .scale(self.scale);
        if self.softmax {
            attention = attention.softmax();
        }
        if self.slack > 0 {
            attention = attention.used_queries(&used_queries).used_keys(&used_keys);
        }
        if self.bias_heads > 0 {
            let shape = [self.keys.len(), self.bias_heads, self.longest(), self.longest()];
            attention = attention.learned_bias(bias.view().reshape(&shape).unwrap());
        }
        if self.query_scales.is_some() {
            attention = attention.query_scales(&query_scales);
        }
        if let Some((cache, [offsets, ids, last_lengths])) = &pages {
            let cache = cache.view().reshape(&[ids.shape()[0], 2, self.page_size, self.heads, self.dim]).unwrap();
            attention = attention.pages(Pages::new(cache, offsets, ids, last_lengths));
        }
        body(attention, output_gradient.view())
    }

    pub fn check(&self, context: &Context) {
        let inputs = self.inputs();
        let expected = self.expected(&inputs);
        self.with_attention(context, &inputs, |attention, output_gradient| {
            let attended = attention.run(context).unwrap();
            assert_matches(context, self, "output", attended.output.view(), &expected.output);
            assert_eq!(attended.log_sums.is_some(), self.softmax);
            for (found, due) in attended.log_sums.iter().flat_map(|sums| to_f64(context, sums)).zip(&expected.log_sums)
            {
                assert!(found == *due || (found - due).abs() < 1e-4, "a log sum is {found}, not {due}, in {self:?}");
            }
            if self.page_size > 0 {
                return;
            }
            let gradients = attention.backward(context, &attended, output_gradient).unwrap();
            assert_matches(context, self, "dq", gradients.queries.view(), &expected.queries);
            assert_matches(context, self, "dk", gradients.keys.view(), &expected.keys);
            assert_matches(context, self, "dv", gradients.values.view(), &expected.values);
            assert_eq!(gradients.bias.is_some(), self.bias_heads > 0);
            if let Some(bias) = &gradients.bias {
                assert_matches(context, self, "drab", bias.view(), &expected.bias);
            }
        });
    }
}

struct Paged {
    cache: Vec<f64>,
    /// The keys and the values beside it.
    halves: [Vec<f64>; 2],
    offsets: Vec<i64>,
    ids: Vec<i64>,
    last_lengths: Vec<i64>,
}
