//! Finds or makes the image of a kernel variant, once per device.

use crate::compiler::{Compiler, CompilerSource};
use crate::driver::{Driver, Function, outside_capture};
use crate::{cache, lock};
use fbgemm_codegen::{Kernel, Target};
use fbgemm_core::{Error, ErrorKind, Result};
use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Loader {
    find_compiler: CompilerSource,
    compiler: OnceLock<Result<Arc<dyn Compiler>>>,
    cache: Option<PathBuf>,
    loaded: Mutex<HashMap<Kernel, Vec<Function>>>,
    /// A variant's own lock is held while it compiles, so that other threads launch or compile theirs meanwhile.
    loading: Mutex<HashMap<Kernel, Arc<Mutex<()>>>>,
}

impl Loader {
    pub(crate) fn new(find_compiler: CompilerSource, cache: Option<PathBuf>) -> Self {
        Self { find_compiler, compiler: OnceLock::new(), cache, loaded: Mutex::default(), loading: Mutex::default() }
    }

    pub(crate) fn function(&self, driver: &dyn Driver, kernel: Kernel, entry: &str) -> Result<Function> {
        let entries = kernel.family.entries;
        let place = entries.iter().position(|name| *name == entry);
        let place = place.ok_or_else(|| Error::invalid("entry", format_args!("one of {entries:?}"), entry))?;
        let known = || lock(&self.loaded).get(&kernel).map(|functions| functions[place]);
        if let Some(function) = known() {
            return Ok(function);
        }
        let turn = lock(&self.loading).entry(kernel).or_default().clone();
        let _loading = lock(&turn);
        if let Some(function) = known() {
            return Ok(function);
        }
        let image = self.image(kernel, &driver.info().target)?;
        let functions = outside_capture(driver, || driver.load(&image, entries))?;
        Ok(lock(&self.loaded).entry(kernel).or_insert(functions)[place])
    }

    /// Whether this very variant can be had, and not only a stand-in.
    pub(crate) fn has(&self, kernel: Kernel, target: &Target) -> bool {
        lock(&self.loaded).contains_key(&kernel)
            || kernel.packed(target).is_some()
            || self.compiler.get_or_init(&self.find_compiler).is_ok()
    }

    /// The pack comes first. Without a compiler, a more general variant stands in for one that it lacks.
    fn image(&self, kernel: Kernel, target: &Target) -> Result<Cow<'static, [u8]>> {
        if !kernel.family.runs_on(target) {
            return Err(Error::new(ErrorKind::Unavailable, format_args!("{kernel} does not run on {target}")));
        }
        if let Some(image) = kernel.packed(target) {
            return Ok(image.into());
        }
        match self.compiler.get_or_init(&self.find_compiler) {
            Ok(compiler) => cache::image(self.cache.as_deref(), &**compiler, &kernel, target).map(Cow::Owned),
            Err(missing) => kernel
                .fallbacks()
                .find_map(|other| other.packed(target))
                .map(Cow::Borrowed)
                .ok_or_else(|| missing.clone()),
        }
    }
}
