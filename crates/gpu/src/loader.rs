//! Finds or makes the image of a kernel variant, once per device.

use crate::compiler::{Compiler, CompilerSource};
use crate::driver::{Driver, Function, outside_capture};
use crate::{cache, lock};
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Loader {
    find_compiler: CompilerSource,
    compiler: OnceLock<Result<Arc<dyn Compiler>>>,
    cache: Option<PathBuf>,
    loaded: Mutex<HashMap<Variant, Vec<Function>>>,
    /// A variant's own lock is held while it compiles, so that other threads launch or compile theirs meanwhile.
    loading: Mutex<HashMap<Variant, Arc<Mutex<()>>>>,
}

impl Loader {
    pub(crate) fn new(find_compiler: CompilerSource, cache: Option<PathBuf>) -> Self {
        Self { find_compiler, compiler: OnceLock::new(), cache, loaded: Mutex::default(), loading: Mutex::default() }
    }

    pub(crate) fn function(&self, driver: &dyn Driver, variant: Variant, entry: usize) -> Result<Function> {
        let known = || lock(&self.loaded).get(&variant).map(|functions| functions[entry]);
        if let Some(function) = known() {
            return Ok(function);
        }
        let variant_lock = lock(&self.loading).entry(variant).or_default().clone();
        let _loading = lock(&variant_lock);
        if let Some(function) = known() {
            return Ok(function);
        }
        let image = self.image(variant, &driver.info().target)?;
        let functions = outside_capture(driver, || driver.load(&image, variant.template.entries))?;
        Ok(lock(&self.loaded).entry(variant).or_insert(functions)[entry])
    }

    /// Whether this very variant can be had, and not only a fallback.
    pub(crate) fn has(&self, variant: Variant, target: &Target) -> bool {
        lock(&self.loaded).contains_key(&variant)
            || variant.aot_image(target).is_some()
            || self.compiler.get_or_init(&self.find_compiler).is_ok()
    }

    /// Images of an `aot` build come first. Without a compiler, a more general one is the fallback.
    fn image(&self, variant: Variant, target: &Target) -> Result<Cow<'static, [u8]>> {
        if !variant.template.runs_on(target) {
            return Err(Error::new(ErrorKind::Unavailable, format_args!("{variant} does not run on {target}")));
        }
        if let Some(image) = variant.aot_image(target) {
            return Ok(image.into());
        }
        match self.compiler.get_or_init(&self.find_compiler) {
            Ok(compiler) => cache::image(self.cache.as_deref(), &**compiler, &variant, target).map(Cow::Owned),
            Err(missing) => variant
                .fallbacks()
                .find_map(|other| other.aot_image(target))
                .map(Cow::Borrowed)
                .ok_or_else(|| missing.clone()),
        }
    }
}
