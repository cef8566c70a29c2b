//! NVRTC and hipRTC, whose interfaces differ only in their names.

use crate::compiler::VARIABLE;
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
    pub(crate) log: Output<P>,
    pub(crate) destroy: unsafe extern "C" fn(*mut *mut P) -> Status,
}

/// The calls that give one of a program's results.
pub(crate) type Output<P> = (Size<P>, Fetch<P>);

impl<P> Rtc<P> {
    pub(crate) fn build(&self, variant: &Variant, target: &Target, image: Output<P>) -> Result<Vec<u8>> {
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
            let read = |(size, fetch): Output<P>| {
                let mut len = 0;
                let mut bytes = vec![0u8; (size(program, &mut len) == 0 && len > 0).then_some(len)?];
                (fetch(program, bytes.as_mut_ptr().cast()) == 0).then_some(bytes)
            };
            let compiled = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr()) == 0;
            let image = compiled.then(|| read(image)).flatten();
            let log = read(self.log).unwrap_or_default();
            (self.destroy)(&mut program);
            image.ok_or_else(|| failed(String::from_utf8_lossy(&log).trim_end_matches('\0')))
        }
    }
}

/// Opens the library that the user chose. Else it is the first of `candidates` that `suits`, or the first that loads.
pub(crate) fn open_best<T>(
    name: &str,
    advice: &str,
    candidates: impl Iterator<Item = PathBuf>,
    open: impl Fn(PathBuf) -> Result<T, libloading::Error>,
    suits: impl Fn(&T) -> bool,
) -> Result<T> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    if let Some(path) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        if path == "none" {
            return Err(unavailable(format!("{name} is turned off by {VARIABLE}=none")));
        }
        let unusable = |error| unavailable(format!("{VARIABLE}={} is not a usable {name}: {error}", path.display()));
        return open(path.clone().into()).map_err(unusable);
    }
    let mut first = None;
    for library in candidates.filter_map(|path| open(path).ok()) {
        if suits(&library) {
            return Ok(library);
        }
        first.get_or_insert(library);
    }
    first.ok_or_else(|| {
        unavailable(format!(
            "{name}, which compiles the GPU kernels, was not found: {advice}, or set {VARIABLE} to its path"
        ))
    })
}
