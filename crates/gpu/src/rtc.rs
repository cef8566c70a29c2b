//! NVRTC and hipRTC, whose interfaces differ only in their names.

use crate::compiler::{Compiler, VARIABLE};
use fbgemm_codegen::{Target, Variant};
use fbgemm_core::{Error, ErrorKind, Result};
use std::ffi::{CString, c_char, c_int, c_uint};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

type Status = c_uint;
type Strings = *const *const c_char;
pub(crate) type Size<P> = unsafe extern "C" fn(*mut P, *mut usize) -> Status;
pub(crate) type Fetch<P> = unsafe extern "C" fn(*mut P, *mut c_char) -> Status;
pub(crate) type Create<P> =
    unsafe extern "C" fn(*mut *mut P, *const c_char, *const c_char, c_int, Strings, Strings) -> Status;

/// The entry points of a library that stays loaded. `P` is its opaque program type.
pub(crate) struct Rtc<P> {
    pub(crate) identity: String,
    pub(crate) options: &'static [&'static str],
    pub(crate) target_option: &'static str,
    pub(crate) create: Create<P>,
    pub(crate) compile: unsafe extern "C" fn(*mut P, c_int, Strings) -> Status,
    pub(crate) log: (Size<P>, Fetch<P>),
    pub(crate) image: (Size<P>, Fetch<P>),
    pub(crate) destroy: unsafe extern "C" fn(*mut *mut P) -> Status,
}

impl<P> Compiler for Rtc<P> {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn compile(&self, variant: &Variant, target: &Target) -> Result<Vec<u8>> {
        let failed = |why: &str| {
            Error::new(
                ErrorKind::Device,
                format_args!("{} cannot compile {variant:?} for {target}: {why}", self.identity),
            )
        };
        let text = |text: String| CString::new(text).map_err(|error| failed(&error.to_string()));
        let source = text(variant.source())?;
        let name = text(variant.template.file.name().to_owned())?;
        let options = self.options.iter().map(|option| option.to_string());
        let options =
            options.chain([format!("{}{target}", self.target_option)]).map(text).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let mut program = null_mut();
        // SAFETY: the strings outlive the program, each buffer has the size that the library asked for, and the
        // program is destroyed once, after its last use.
        unsafe {
            if (self.create)(&mut program, source.as_ptr(), name.as_ptr(), 0, null(), null()) != 0 {
                return Err(failed("no program could be created"));
            }
            let read = |(size, fetch): (Size<P>, Fetch<P>)| {
                let mut len = 0;
                let mut bytes = vec![0u8; (size(program, &mut len) == 0 && len > 0).then_some(len)?];
                (fetch(program, bytes.as_mut_ptr().cast()) == 0).then_some(bytes)
            };
            let compiled = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) == 0;
            let image = compiled.then(|| read(self.image)).flatten();
            let log = read(self.log).unwrap_or_default();
            (self.destroy)(&mut program);
            image.ok_or_else(|| failed(String::from_utf8_lossy(&log).trim_end_matches('\0')))
        }
    }
}

/// Opens the library that the user chose, or else the first of `candidates` that loads.
pub(crate) fn open_first<T>(
    name: &str,
    advice: &str,
    mut candidates: impl Iterator<Item = PathBuf>,
    open: impl Fn(PathBuf) -> Result<T, libloading::Error>,
) -> Result<T> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    match std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        Some(value) if value == "none" => Err(unavailable(format!("{name} is turned off by {VARIABLE}=none"))),
        Some(path) => open(path.clone().into())
            .map_err(|error| unavailable(format!("{VARIABLE}={} is not a usable {name}: {error}", path.display()))),
        None => candidates.find_map(|path| open(path).ok()).ok_or_else(|| {
            unavailable(format!(
                "{name}, which compiles the GPU kernels, was not found: {advice}, or set {VARIABLE} to its path"
            ))
        }),
    }
}
