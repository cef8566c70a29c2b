//! What a layer does around its attention: norm, gate, concatenation and dropout, in one pass over memory.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;

use crate::rows::{Copies, require};
use fbgemm_core::internal::validate::{self, FLOATS};
use fbgemm_core::internal::{Operator, on_device};
use fbgemm_core::{Context, DType, Error, Result, Tensor, View, ViewMut};

/// The most columns that are normed together: eight for each thread of the largest block.
const MAX_GROUP_WIDTH: usize = 4096;
/// The most columns of the values. A position in a row of the output then fits a `u32`.
const MAX_WIDTH: usize = 1 << 30;
/// Dropout compares draws of this many bits, which an `f32` holds exactly.
const DRAW_BITS: u32 = 24;

/// Layer norm with an optional gate, concatenation and dropout, and its gradients.
///
/// ```text
/// normed = (values - mean) / sqrt(variance + epsilon) * weight + bias      in each row, or each group of its columns
/// gated  = silu(gate) * normed
/// output = dropout(gated),  or dropout([silu(gate), values, gated]) with `concat`
/// ```
///
/// `values` and `gate` are `[rows, width]`, of `f32`, `f16` or `bf16`, and are used in place if they are column slices of
/// wider matrices. `weight` and `bias` are `[width]`, of `f32`. Arithmetic is in `f32`, and each result is rounded once.
///
/// ```
/// use fbgemm_core::{Context, View};
/// use fbgemm_hstu::GatedNorm;
///
/// let context = Context::cpu();
/// let values = View::from(&[1.0f32, 3.0]).reshape(&[1, 2])?;
/// let gate = View::from(&[0.0f32, 100.0]).reshape(&[1, 2])?;
/// let norm = GatedNorm::new(values, &[1.0f32, 2.0], &[0.0f32, 0.0]).gate(gate).epsilon(0.0).concat(true);
/// let output = norm.run(&context)?;
/// assert_eq!(context.to_vec::<f32>(&output)?, [0.0, 100.0, 1.0, 3.0, 0.0, 200.0]);
/// assert_eq!(norm.backward(&context, &output)?.weight.shape(), [2]);
/// # Ok::<(), fbgemm_core::Error>(())
/// ```
#[doc(alias = "gated_norm", alias = "layer_norm", alias = "norm_mul_dropout")]
#[derive(Clone, Copy, Debug)]
pub struct GatedNorm<'a> {
    values: View<'a>,
    weight: View<'a>,
    bias: View<'a>,
    gate: Option<View<'a>>,
    groups: usize,
    epsilon: f32,
    concat: bool,
    dropout: Option<(f64, View<'a>)>,
}

/// What [`GatedNorm::backward`] returns. Each has the shape and type of its input.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatedNormGradients {
    /// That of the values.
    pub values: Tensor,
    /// That of the gate, unless there is none or the caller has given room for it.
    pub gate: Option<Tensor>,
    /// That of the weight.
    pub weight: Tensor,
    /// That of the bias.
    pub bias: Tensor,
}

/// A matrix whose rows are contiguous, and `pitch` bytes apart. It is null if it is left out.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct Pitched {
    data: *mut u8,
    pitch: usize,
}

impl Pitched {
    const NONE: Self = Self { data: std::ptr::null_mut(), pitch: 0 };

    fn of(view: View<'_>) -> Self {
        let stride = if view.shape()[0] > 1 { view.strides()[0] } else { 0 };
        Self { data: view.as_ptr().cast_mut(), pitch: stride * view.dtype().size() }
    }
}

/// A checked call. Its tensors have `rows` rows and at least `width` columns, or three times that for an output with `concat`.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "gpu", derive(fbgemm_codegen::DeviceType))]
struct NormJob {
    values: Pitched,
    gate: Pitched,
    /// In the backward pass, its gradient.
    output: Pitched,
    values_gradient: Pitched,
    gate_gradient: Pitched,
    weight: *const f32,
    bias: *const f32,
    /// Null without dropout.
    seed: *const u64,
    rows: usize,
    width: u32,
    group_width: u32,
    epsilon: f32,
    /// An element is kept if its draw is at least this, and is then multiplied by `kept_scale`.
    threshold: u32,
    kept_scale: f32,
    dtype: DType,
    concat: u32,
}

// SAFETY: tasks only read the inputs, and write disjoint rows of the results.
unsafe impl Sync for NormJob {}

impl<'a> GatedNorm<'a> {
    /// A plain layer norm, with an epsilon of 1e-6.
    pub fn new(values: impl Into<View<'a>>, weight: impl Into<View<'a>>, bias: impl Into<View<'a>>) -> Self {
        Self {
            values: values.into(),
            weight: weight.into(),
            bias: bias.into(),
            gate: None,
            groups: 1,
            epsilon: 1e-6,
            concat: false,
            dropout: None,
        }
    }

    /// Multiplies the normed values by the SiLU of this.
    pub fn gate(self, gate: impl Into<View<'a>>) -> Self {
        Self { gate: Some(gate.into()), ..self }
    }

    /// Norms each of this many equal groups of columns by itself, such as each head. A group has at most 4096 columns.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Puts the gate's SiLU and the values in front of the result, which is then `[rows, 3 * width]`. It needs a gate.
    pub fn concat(self, concat: bool) -> Self {
        Self { concat, ..self }
    }

    /// Zeroes each element of the output with this probability, and scales the others to keep their expectation.
    ///
    /// `seed` is one `i64` on the device, so that a captured graph can have another in each replay. The choice depends
    /// only on it and on the element's position, and is the same on every device.
    pub fn dropout(self, probability: f64, seed: impl Into<View<'a>>) -> Self {
        Self { dropout: Some((probability, seed.into())), ..self }
    }

    /// The output.
    ///
    /// # Errors
    /// If the shapes or types do not fit each other, or a setting is out of its range.
    pub fn run(&self, context: &Context) -> Result<Tensor> {
        Operator::run(context, "gated_norm", |op| {
            let copies = &mut Copies::default();
            let job = self.job(op, copies)?;
            // SAFETY: both back ends write every element, or fail.
            let output = unsafe { op.uninit(job.dtype, &job.output_shape())? };
            if job.rows > 0 {
                on_device!(forward(op, &NormJob { output: Pitched::of(output.view()), ..job }))?;
            }
            Ok(output)
        })
    }

    /// The gradients of the inputs, from that of the output. Nothing is needed from the forward pass.
    ///
    /// # Errors
    /// As for [`GatedNorm::run`], or if `gradient` lacks the output's shape or type.
    pub fn backward<'b>(&self, context: &Context, gradient: impl Into<View<'b>>) -> Result<GatedNormGradients> {
        self.gradients(context, gradient.into(), None)
    }

    /// As [`GatedNorm::backward`], but the gate's gradient goes to the first columns of `gate_gradient`, which may have more.
    ///
    /// So a gate that is a slice of a projection needs no copy.
    ///
    /// # Errors
    /// As there, or if there is no gate, or `gate_gradient` has another type, other rows or fewer columns than that.
    pub fn backward_into<'b, 'c>(
        &self,
        context: &Context,
        gradient: impl Into<View<'b>>,
        gate_gradient: impl Into<ViewMut<'c>>,
    ) -> Result<GatedNormGradients> {
        self.gradients(context, gradient.into(), Some(gate_gradient.into()))
    }

    fn gradients(
        &self,
        context: &Context,
        gradient: View<'_>,
        room: Option<ViewMut<'_>>,
    ) -> Result<GatedNormGradients> {
        Operator::run(context, "gated_norm_backward", |op| {
            let copies = &mut Copies::default();
            let job = self.job(op, copies)?;
            require(op, "gradient", &gradient, job.dtype, &job.output_shape())?;
            let width = job.width as usize;
            let room = room.map(ViewMut::into_view);
            if let Some(room) = &room {
                if self.gate.is_none() {
                    return Err(Error::invalid("gate", "given with `gate_gradient`", "missing"));
                }
                let [_, columns] = validate::axes("gate_gradient", room)?;
                require(op, "gate_gradient", room, job.dtype, &[job.rows, columns.max(width)])?;
            }
            // SAFETY: both back ends write every element of all four, or fail.
            let new = |dtype, shape: &[usize]| unsafe { op.uninit(dtype, shape) };
            let like_values = || new(job.dtype, &[job.rows, width]);
            let gradients = GatedNormGradients {
                values: like_values()?,
                gate: (self.gate.is_some() && room.is_none()).then(like_values).transpose()?,
                weight: new(DType::F32, &[width])?,
                bias: new(DType::F32, &[width])?,
            };
            let job = NormJob {
                output: Pitched::of(copies.with_contiguous_rows(op, gradient)?),
                values_gradient: Pitched::of(gradients.values.view()),
                gate_gradient: gradients.gate.as_ref().map(Tensor::view).or(room).map_or(Pitched::NONE, Pitched::of),
                ..job
            };
            on_device!(backward(op, &job, &gradients.weight, &gradients.bias))?;
            Ok(gradients)
        })
    }

    /// The job without its results. It is valid while `copies` lasts.
    fn job(&self, op: &Operator<'_>, copies: &mut Copies) -> Result<NormJob> {
        validate::device("values", &self.values, op)?;
        validate::dtype("values", &self.values, FLOATS)?;
        let dtype = self.values.dtype();
        let [rows, width] = validate::axes("values", &self.values)?;
        if !(1..=MAX_WIDTH).contains(&width) {
            return Err(Error::invalid("values", "from 1 to 2^30 columns wide", format_args!("{width} wide")));
        }
        if !width.is_multiple_of(self.groups) || width / self.groups > MAX_GROUP_WIDTH {
            let expected =
                format_args!("a divisor of the {width} columns that leaves at most {MAX_GROUP_WIDTH} to each");
            return Err(Error::invalid("groups", expected, self.groups));
        }
        if !(0.0..f32::INFINITY).contains(&self.epsilon) {
            return Err(Error::invalid("epsilon", "finite and at least 0", self.epsilon));
        }
        require(op, "weight", &self.weight, DType::F32, &[width])?;
        require(op, "bias", &self.bias, DType::F32, &[width])?;
        match &self.gate {
            Some(gate) => require(op, "gate", gate, dtype, &[rows, width])?,
            None if self.concat => return Err(Error::invalid("gate", "given with `concat`", "missing")),
            None => {}
        }
        let probability = self.dropout.map_or(0.0, |(probability, _)| probability);
        if !(0.0..=1.0).contains(&probability) {
            return Err(Error::invalid("dropout", "from 0 to 1", probability));
        }
        if let Some((_, seed)) = &self.dropout {
            validate::storage("seed", seed, DType::I64, 1, op)?;
        }
        let draws = 1 << DRAW_BITS;
        let threshold = (probability * f64::from(draws)).round() as u32;
        let mut matrix = |view| copies.with_contiguous_rows(op, view).map(Pitched::of);
        Ok(NormJob {
            values: matrix(self.values)?,
            gate: self.gate.map_or(Ok(Pitched::NONE), matrix)?,
            output: Pitched::NONE,
            values_gradient: Pitched::NONE,
            gate_gradient: Pitched::NONE,
            weight: copies.with_contiguous_rows(op, self.weight)?.as_ptr().cast(),
            bias: copies.with_contiguous_rows(op, self.bias)?.as_ptr().cast(),
            seed: self.dropout.filter(|_| threshold > 0).map_or(std::ptr::null(), |(_, seed)| seed.as_ptr().cast()),
            rows,
            width: width as u32,
            group_width: (width / self.groups) as u32,
            epsilon: self.epsilon,
            threshold,
            kept_scale: draws as f32 / (draws - threshold).max(1) as f32,
            dtype,
            concat: self.concat.into(),
        })
    }
}

impl NormJob {
    fn output_shape(&self) -> [usize; 2] {
        [self.rows, self.gated_column() + self.width as usize]
    }

    /// Where the gated part starts in a row of the output.
    fn gated_column(&self) -> usize {
        if self.concat == 0 { 0 } else { 2 * self.width as usize }
    }
}
