//! torch's calling convention: arguments and results are 64-bit slots of one stack.

use crate::schema::Signature;
use crate::shim::torch;
use crate::slots::Results;
use fbgemm::{Error, ErrorKind, Result};
use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Every function under `#[operator]`, in the linker's order.
#[linkme::distributed_slice]
pub static OPERATORS: [Operator];

pub struct Operator {
    pub namespace: &'static str,
    pub name: &'static str,
    pub signature: Signature,
    pub dispatch: Dispatch,
    /// Whether it has the tag `pt2_compliant_tag`.
    pub traceable: bool,
    /// The source of a Python function that gives its results on fake and meta tensors.
    pub fake: Option<&'static str>,
    pub kernel: unsafe extern "C-unwind" fn(stack: *mut u64, arguments: u64, results: u64),
}

/// Which calls an operator's kernel gets.
#[derive(Clone, Copy)]
pub enum Dispatch {
    /// Those with tensors on the CPU or a GPU.
    ByDevice,
    /// All, before autograd and tracing, which see the operators that it calls.
    Composite,
    /// All, after autograd and tracing.
    Explicit,
}

impl Dispatch {
    pub fn keys(self) -> &'static [&'static CStr] {
        match self {
            Self::ByDevice => &[c"CPU", c"CUDA"],
            Self::Composite => &[c"CompositeImplicitAutograd"],
            Self::Explicit => &[c"CompositeExplicitAutograd"],
        }
    }
}

impl Operator {
    /// Without the namespace.
    pub fn schema(&self) -> String {
        self.signature.schema(self.name)
    }

    /// Runs `body`, which takes the arguments off the stack, and either stores its results or raises its error.
    ///
    /// # Safety
    /// torch must have filled the stack by this operator's schema, and `body` must follow its signature.
    pub unsafe fn run<R: Results>(
        &self,
        stack: *mut u64,
        arguments: u64,
        results: u64,
        body: unsafe fn(&'static str, *mut u64) -> R,
    ) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.check_counts(arguments, results)?;
            // SAFETY: the caller's promise. The stack has a slot for each argument, and for each result.
            unsafe { body(self.name, stack).store(stack) }
        }));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(bug())) {
            // SAFETY: `catch_unwind` has returned.
            unsafe { raise(self.namespace, self.name, error) }
        }
    }

    /// The counts differ if another library has defined an operator of this name.
    #[inline]
    fn check_counts(&self, arguments: u64, results: u64) -> Result<()> {
        if arguments == self.signature.parameters.len() as u64 && results == self.signature.results.len() as u64 {
            Ok(())
        } else {
            Err(self.wrong_counts(arguments, results))
        }
    }

    #[cold]
    fn wrong_counts(&self, arguments: u64, results: u64) -> Error {
        let schema = self.schema();
        let message =
            format_args!("torch passes {arguments} arguments for {results} results, but the kernel is {schema}");
        Error::new(ErrorKind::InvalidArgument, message)
    }
}

#[cold]
fn bug() -> Error {
    Error::new(ErrorKind::Device, "a bug in fbgemm-rs, whose message is on standard error")
}

/// Raises an operator's error as a `RuntimeError`, or as its subclass `torch.OutOfMemoryError`.
///
/// # Safety
/// This throws a C++ exception, which may pass through Rust frames but not through `catch_unwind`.
#[cold]
unsafe fn raise(namespace: &str, name: &'static str, error: Error) {
    // Users know the operators of the private namespace by the names that the crates give them.
    let error = if namespace == "fbgemm" { error.called_as(name) } else { error.during(name) };
    let message = error.to_string().replace('\0', " ");
    if error.kind() == ErrorKind::OutOfMemory {
        // SAFETY: the caller's promise.
        unsafe { crate::out_of_memory::raise(&message) };
    }
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: the caller's promise.
    unsafe { torch().shim.aoti_torch_check(false, c"fbgemm_gpu".as_ptr(), c"fbgemm-rs".as_ptr(), 0, message.as_ptr()) }
}
