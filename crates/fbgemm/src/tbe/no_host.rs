//! Stands in for `host.rs` in a build without a GPU or without the cache, where none of these can exist.
#![allow(dead_code)]

use super::ops::{Rows, RowsMut};
use super::{Batch, Plan, Saved};
use fbgemm_core::{Context, Result, Tensor};
use std::any::Any;
use std::sync::Arc;

pub(super) type Options = std::convert::Infallible;

#[derive(Debug)]
pub(super) enum Cache {}

pub(super) struct Cached<'a> {
    pub cache: &'a Cache,
    pub context: &'a Context,
    pub plan: &'a Plan,
    pub tables: &'a Tensor,
}

impl Cache {
    pub fn new(_: &Context, _: &Plan, options: Options) -> Result<(Self, Context)> {
        match options {}
    }
}

impl Cached<'_> {
    pub unsafe fn read<T>(
        &self,
        _: &Batch<'_>,
        _: impl FnOnce(Rows<'_>) -> Result<T>,
    ) -> Result<(T, Arc<dyn Any + Send + Sync>)> {
        match *self.cache {}
    }

    pub unsafe fn update(&self, _: &Saved<'_>, _: impl FnOnce(RowsMut<'_>) -> Result<()>) -> Result<()> {
        match *self.cache {}
    }

    pub fn flush(&self) -> Result<()> {
        match *self.cache {}
    }

    pub fn clear(&self) -> Result<()> {
        match *self.cache {}
    }
}
