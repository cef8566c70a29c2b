//! torch's calling convention: arguments and results are 64-bit slots of one stack.

use crate::shim::{self, ABI_VERSION, fetch, torch};
use crate::slots::Results;
use fbgemm::{Error, ErrorKind, Result};
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct Operator {
    pub namespace: &'static str,
    pub schema: &'static str,
    pub kernel: unsafe extern "C-unwind" fn(stack: *mut u64, arguments: u64, results: u64),
}

impl Operator {
    pub fn register(&self) -> Result<()> {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let (namespace, name) = (text(self.namespace), text(self.schema.split('(').next().unwrap_or_default()));
        for key in [c"CPU", c"CUDA"] {
            // SAFETY: torch keeps the strings' addresses, so they are leaked, as is the library, which must stay.
            let failed = unsafe {
                let library = fetch!(aoti_torch_library_init_impl(
                    namespace.clone().into_raw(),
                    key.as_ptr(),
                    c"fbgemm-rs".as_ptr(),
                    0
                ))?;
                torch().shim.torch_library_impl(library, name.clone().into_raw(), Some(self.kernel), ABI_VERSION) != 0
            };
            if failed {
                return Err(shim::failure("torch_library_impl"));
            }
        }
        Ok(())
    }
}

/// Runs an operator, and either stores its results or raises its error: as a `RuntimeError`, or as its subclass
/// `torch.OutOfMemoryError`.
///
/// # Safety
/// The stack must have room for the results.
pub unsafe fn run<R: Results>(namespace: &str, name: &'static str, stack: *mut u64, body: impl FnOnce() -> Result<R>) {
    let mut next = stack;
    // SAFETY: the caller's promise.
    let mut put = |slot| unsafe {
        next.write(slot);
        next = next.add(1);
    };
    let error = match catch_unwind(AssertUnwindSafe(|| body().map(|results| results.into_slots(&mut put)))) {
        Ok(Ok(())) => return,
        // Users know the operators of the private namespace by the names that the crates give them.
        Ok(Err(error)) if namespace == "fbgemm" => error.called_as(name),
        Ok(Err(error)) => error.during(name),
        Err(_) => Error::new(ErrorKind::Device, "a bug in fbgemm-rs, whose message is on standard error").during(name),
    };
    let message = error.to_string().replace('\0', " ");
    if error.kind() == ErrorKind::OutOfMemory {
        // SAFETY: `catch_unwind` has returned.
        unsafe { crate::out_of_memory::raise(&message) };
    }
    let message = CString::new(message).unwrap_or_default();
    // SAFETY: this throws a C++ exception, which may pass through Rust frames but not through `catch_unwind`.
    unsafe { torch().shim.aoti_torch_check(false, c"fbgemm_gpu".as_ptr(), c"fbgemm-rs".as_ptr(), 0, message.as_ptr()) }
}

/// Defines `OPERATORS` from functions whose arguments and results follow their schemas, in order.
macro_rules! operators {
    ($($namespace:ident $schema:literal fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $results:ty $body:block)*) => {
        pub static OPERATORS: &[$crate::stack::Operator] = &[$({
            unsafe extern "C-unwind" fn kernel(stack: *mut u64, _arguments: u64, _results: u64) {
                let mut slots = (0..).map(|i| stack.wrapping_add(i));
                // SAFETY: torch has filled the stack by the schema, which these types follow.
                unsafe {
                    $(let $argument = <$type as $crate::slots::Argument>::take(slots.next().unwrap_or(stack).read());)*
                    $crate::stack::run(stringify!($namespace), stringify!($name), stack, move || $name($($argument),*))
                }
            }
            #[allow(clippy::too_many_arguments, clippy::type_complexity, non_snake_case)]
            fn $name($($argument: $type),*) -> $results $body
            $crate::stack::Operator { namespace: stringify!($namespace), schema: concat!(stringify!($name), $schema), kernel }
        }),*];
    };
}

pub(crate) use operators;
