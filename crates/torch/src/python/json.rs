//! Calls Rust functions with arguments and results in JSON.

use fbgemm::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What Python raises.
#[derive(Serialize)]
pub enum Exception {
    Import(String),
    Os(String),
    Runtime(String),
    Value(String),
}

pub type Reply<T> = Result<T, Exception>;

pub fn value_error(error: impl ToString) -> Exception {
    Exception::Value(error.to_string())
}

pub fn runtime_error(error: impl ToString) -> Exception {
    Exception::Runtime(error.to_string())
}

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Io | ErrorKind::Format => Self::Os(error.to_string()),
            ErrorKind::InvalidArgument => value_error(error),
            _ => runtime_error(error),
        }
    }
}

/// It goes as text, since JSON's numbers are all finite.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Float(pub f32);

impl TryFrom<String> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse::<f64>().map(|value| Self(value as f32))
    }
}

impl From<Float> for String {
    fn from(value: Float) -> Self {
        format!("{:?}", f64::from(value.0))
    }
}

/// A function that Python can call.
pub trait Function<Arguments> {
    fn run(&self, arguments: &[u8]) -> Reply<Value>;
}

impl<F: Fn() -> Reply<R>, R: Serialize> Function<()> for F {
    fn run(&self, _: &[u8]) -> Reply<Value> {
        serde_json::to_value(self()?).map_err(runtime_error)
    }
}

macro_rules! arities {
    ($(($($argument:ident)*))*) => {$(
        impl<F: Fn($($argument),*) -> Reply<R>, R: Serialize, $($argument: DeserializeOwned),*> Function<($($argument,)*)> for F {
            #[allow(non_snake_case)]
            fn run(&self, arguments: &[u8]) -> Reply<Value> {
                let ($($argument,)*) = serde_json::from_slice(arguments).map_err(value_error)?;
                serde_json::to_value(self($($argument),*)?).map_err(runtime_error)
            }
        }
    )*};
}

arities! { (A) (A B) (A B C) (A B C D) (A B C D E) }
