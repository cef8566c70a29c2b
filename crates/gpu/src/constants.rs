//! Small tables that are uploaded once per device and then only read.

use crate::{Stream, lock};
use bytemuck::Pod;
use fbgemm_core::internal::backend::Allocation;
use fbgemm_core::{Device, Result};
use std::any::Any;
use std::sync::{Arc, Mutex};

struct Upload {
    device: Device,
    name: &'static str,
    memory: Allocation,
    summary: Arc<dyn Any + Send + Sync>,
}

/// The device copies of an immutable value's tables, by name.
#[derive(Default)]
pub struct Constants(Mutex<Vec<Upload>>);

impl Constants {
    /// The address of the table that `make` returns, valid while `self` lives, and what else `make` worked out.
    pub fn get<T: Pod, S: Any + Send + Sync>(
        &self,
        stream: &Stream<'_>,
        name: &'static str,
        make: impl FnOnce() -> (Vec<T>, S),
    ) -> Result<(*const T, Arc<S>)> {
        let mut uploads = lock(&self.0);
        let device = stream.info().device;
        let mut known = uploads.iter().filter(|upload| upload.device == device && upload.name == name);
        if let Some(found) =
            known.find_map(|u| Some((u.memory.data().cast_const().cast(), u.summary.clone().downcast().ok()?)))
        {
            return Ok(found);
        }
        let (table, summary) = make();
        let memory = stream.gpu.runtime.upload_now(bytemuck::cast_slice(&table))?;
        let summary = Arc::new(summary);
        let address = memory.data().cast_const().cast();
        uploads.push(Upload { device, name, memory, summary: summary.clone() });
        Ok((address, summary))
    }
}

impl std::fmt::Debug for Constants {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Constants")
    }
}
