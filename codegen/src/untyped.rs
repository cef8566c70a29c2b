//! Kernels whose parameters are mirrored by hand.

use crate::{AT_RUN_TIME, KernelTemplate, SourceFile, TemplateConstant, Variant};
use std::collections::BTreeMap;
use std::sync::Mutex;

pub type Kernel = Variant;
pub type Source = SourceFile;
pub const FLOAT_TYPES: &[u32] = &[0, 1, 2];
pub const OFF_AND_ON: &[u32] = &[0, 1];

pub struct Constant {
    pub name: &'static str,
    pub values: &'static [u32],
    pub general: u32,
}

impl Constant {
    pub const fn new(name: &'static str, values: &'static [u32]) -> Self {
        Self { name, values, general: AT_RUN_TIME }
    }
}

pub struct Template {
    pub source: Source,
    pub entries: &'static [&'static str],
    pub constants: &'static [Constant],
    pub hopper_only: bool,
    pub pack: bool,
}

pub struct Catalog {
    pub module: &'static str,
    pub families: &'static [&'static Template],
    pub common: fn() -> Vec<Kernel>,
}

#[macro_export]
macro_rules! pack {
    () => {
        const PACK: bool = false;
    };
}

#[macro_export]
macro_rules! source {
    ($folder:literal, $name:literal, [$($include:tt)*]) => {{
        const FILE: $crate::SourceFile =
            $crate::SourceFile { package: env!("CARGO_PKG_NAME"), path: $name, text: include_str!(concat!($folder, $name)) };
        #[$crate::linkme::distributed_slice($crate::HEADERS)]
        #[linkme(crate = $crate::linkme)]
        static HEADER: $crate::Header = $crate::Header { file: FILE, declare: |_| () };
        $crate::source!(@ $($include)*);
        FILE
    }};
    (@) => {};
    (@ source!$arguments:tt $(, $($rest:tt)*)?) => { let _ = source!$arguments; $crate::source!(@ $($($rest)*)?); };
    (@ $first:tt $(:: $more:tt)* $(, $($rest:tt)*)?) => { $crate::source!(@ $($($rest)*)?); };
}

impl Template {
    pub const fn new(pack: bool, source: Source, entries: &'static [&'static str]) -> Self {
        Self { source, entries, constants: &[], hopper_only: false, pack }
    }

    pub fn template(&'static self) -> &'static KernelTemplate {
        static KNOWN: Mutex<BTreeMap<usize, &'static KernelTemplate>> = Mutex::new(BTreeMap::new());
        KNOWN.lock().unwrap().entry(std::ptr::from_ref(self).addr()).or_insert_with(|| {
            let constant = |c: &'static Constant| TemplateConstant {
                name: c.name,
                tested: Box::leak(Box::new(|| c.values.to_vec())),
                general: Box::leak(Box::new(|| c.general)),
            };
            Box::leak(Box::new(KernelTemplate {
                file: self.source,
                entries: self.entries,
                constants: self.constants.iter().map(constant).collect::<Vec<_>>().leak(),
                hopper_only: self.hopper_only,
                common: Vec::new,
                declare: |_, _| (),
            }))
        })
    }

    pub fn with(&'static self, values: &[u32]) -> Kernel {
        self.template().with_values(values.iter().copied())
    }

    pub fn general(&'static self) -> Kernel {
        self.template().general()
    }
}

pub trait Module {
    fn templates(self) -> Vec<&'static KernelTemplate>;
}

impl Module for &'static Catalog {
    fn templates(self) -> Vec<&'static KernelTemplate> {
        let typed = crate::templates().into_iter().filter(|template| template.module() == self.module);
        self.families.iter().map(|family| family.template()).chain(typed).collect()
    }
}

impl Module for &str {
    fn templates(self) -> Vec<&'static KernelTemplate> {
        crate::templates().into_iter().filter(|template| template.module() == self).collect()
    }
}
