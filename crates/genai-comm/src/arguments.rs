//! The arguments of an all-reduce.

use fbgemm_codegen::{DeviceType, header};
use fbgemm_core::internal::validate::{self, Dense};
use fbgemm_core::{Context, DType, Error, Result, View, ViewMut};

/// One rank's part in an all-reduce, after which every rank's target is the sum of all ranks' sources.
#[derive(Debug)]
#[must_use]
pub struct AllReduce<'a> {
    source: Option<View<'a>>,
    target: ViewMut<'a>,
    bias: Option<View<'a>>,
}

impl<'a> AllReduce<'a> {
    /// `target` has the type of `source`, and as many elements.
    pub fn new(source: impl Into<View<'a>>, target: impl Into<ViewMut<'a>>) -> Self {
        Self { source: Some(source.into()), ..Self::in_place(target) }
    }

    /// The sum replaces `values`.
    pub fn in_place(values: impl Into<ViewMut<'a>>) -> Self {
        Self { source: None, target: values.into(), bias: None }
    }

    /// Adds `bias` to the sum, once. It has as many elements as the target, or the shape of its last axes, and must be
    /// the same on every rank.
    pub fn with_bias(self, bias: impl Into<View<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    pub(crate) fn checked(self, context: &Context, dtypes: &[DType]) -> Result<Checked<'a>> {
        let target = self.target.view();
        validate::device("target", &target, context)?;
        validate::dtype("target", &target, dtypes)?;
        if let Some(source) = &self.source {
            check_same_device_and_dtype(context, source, &target)?;
            validate::len("source", source, target.len())?;
        }
        if let Some(bias) = &self.bias {
            validate::device("bias", bias, context)?;
            validate::dtype("bias", bias, validate::FLOATS)?;
            validate::dtype("bias", bias, &[target.dtype()])?;
            let leading_ones = bias.shape().iter().take_while(|&&extent| extent == 1).count();
            if bias.len() != target.len() && !target.shape().ends_with(&bias.shape()[leading_ones..]) {
                let sentence = format_args!(
                    "`bias` has shape {:?}, which is neither the target's {:?} nor its last axes",
                    bias.shape(),
                    target.shape()
                );
                return Err(Error::bad_argument("bias", sentence));
            }
        }
        let dense = |view: Option<View<'a>>| view.map(|view| Dense::new(context, view)).transpose();
        Ok(Checked { source: dense(self.source)?, bias: dense(self.bias)?, target: self.target })
    }
}

/// Both must be on the context's device.
pub(crate) fn check_same_device_and_dtype(context: &Context, source: &View<'_>, target: &View<'_>) -> Result<()> {
    validate::device("source", source, context)?;
    validate::device("target", target, context)?;
    validate::dtype("source", source, &[target.dtype()])
}

/// Contiguous tensors of one type on one device.
pub(crate) struct Checked<'a> {
    source: Option<Dense<'a>>,
    bias: Option<Dense<'a>>,
    pub(crate) target: ViewMut<'a>,
}

header!("bias.cuh", types(Bias));

/// There is no bias if `len` is zero.
#[repr(C)]
#[derive(DeviceType)]
pub(crate) struct Bias {
    data: *const u8,
    pub(crate) len: usize,
}

impl Bias {
    pub(crate) const NONE: Self = Self { data: std::ptr::null(), len: 0 };
}

impl Checked<'_> {
    /// It has as many elements as the target, and may be the target.
    pub(crate) fn source(&self) -> *const u8 {
        self.source.as_ref().map_or(self.target.view(), Dense::view).as_ptr()
    }

    pub(crate) fn bias(&self) -> Bias {
        self.bias.as_ref().map(Dense::view).map_or(Bias::NONE, |bias| Bias { data: bias.as_ptr(), len: bias.len() })
    }
}
