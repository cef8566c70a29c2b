//! torch's calling convention: arguments and results are 64-bit slots of one stack.

use crate::shim::{self, ABI_VERSION, fetch, torch};
use crate::tensor::TorchTensor;
use fbgemm::Result;
use std::ffi::{CString, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A type of a schema's argument.
pub trait Argument {
    /// # Safety
    /// The slot must hold this type. The result takes over whatever the slot owns.
    unsafe fn take(slot: u64) -> Self;
}

macro_rules! arguments {
    ($($type:ty: |$slot:ident| $value:expr;)*) => {$(
        impl Argument for $type {
            unsafe fn take($slot: u64) -> Self {
                $value
            }
        }
    )*};
}

arguments! {
    i64: |slot| slot as i64;
    bool: |slot| slot as u8 != 0;
    f64: |slot| f64::from_bits(slot);
    TorchTensor: |slot| TorchTensor(slot as _);
}

impl Argument for String {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot owns a string, which is deleted after its bytes are copied.
        unsafe {
            let parts = fetch!(torch_string_c_str(slot as _))
                .and_then(|data| Ok((data, fetch!(torch_string_length(slot as _))?)));
            let text = parts
                .map(|(data, len)| String::from_utf8_lossy(std::slice::from_raw_parts(data.cast(), len)).into_owned());
            torch().shim.torch_delete_string(slot as _);
            text.unwrap_or_default()
        }
    }
}

impl<T: Argument> Argument for Vec<T> {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot owns a list, which does not own its items.
        unsafe {
            let len = fetch!(torch_list_size(slot as _)).unwrap_or(0);
            let items = (0..len)
                .filter_map(|i| fetch!(torch_list_get_item(slot as _, i)).ok())
                .map(|item| T::take(item))
                .collect();
            torch().shim.torch_delete_list(slot as _);
            items
        }
    }
}

impl<T: Argument> Argument for Option<T> {
    unsafe fn take(slot: u64) -> Self {
        // SAFETY: the slot is zero, or owns one more slot that C++'s `new` made.
        (slot != 0).then(|| unsafe {
            let inner = (slot as *const u64).read();
            (torch().delete)(slot as *mut c_void);
            T::take(inner)
        })
    }
}

/// What an operator returns.
pub trait Results {
    fn into_slots(self, put: &mut dyn FnMut(u64));
}

impl Results for () {
    fn into_slots(self, _: &mut dyn FnMut(u64)) {}
}

impl Results for fbgemm::Tensor {
    fn into_slots(self, put: &mut dyn FnMut(u64)) {
        put(std::mem::ManuallyDrop::new(TorchTensor::from(self)).0 as u64);
    }
}

impl<A: Results, B: Results> Results for (A, B) {
    fn into_slots(self, put: &mut dyn FnMut(u64)) {
        self.0.into_slots(put);
        self.1.into_slots(put);
    }
}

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

/// Runs an operator, and either stores its results or raises its error as a `RuntimeError`.
///
/// # Safety
/// The stack must have room for the results.
pub unsafe fn run<R: Results>(name: &'static str, stack: *mut u64, body: impl FnOnce() -> Result<R>) {
    let mut next = stack;
    // SAFETY: the caller's promise.
    let mut put = |slot| unsafe {
        next.write(slot);
        next = next.add(1);
    };
    let message = match catch_unwind(AssertUnwindSafe(|| body().map(|results| results.into_slots(&mut put)))) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.during(name).to_string(),
        Err(_) => format!("{name}: a bug in fbgemm-rs, whose message is on standard error"),
    };
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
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
                    $(let $argument = <$type as $crate::stack::Argument>::take(slots.next().unwrap_or(stack).read());)*
                    $crate::stack::run(stringify!($name), stack, move || $name($($argument),*))
                }
            }
            #[allow(clippy::too_many_arguments)]
            fn $name($($argument: $type),*) -> $results $body
            $crate::stack::Operator { namespace: stringify!($namespace), schema: concat!(stringify!($name), $schema), kernel }
        }),*];
    };
}

pub(crate) use operators;
