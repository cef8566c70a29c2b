//! The one error type of every fbgemm-rs crate.

use std::fmt::{self, Display};

/// The result of a fallible fbgemm-rs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument has the wrong type, shape, device or value.
    InvalidArgument,
    /// An index or offset in the data points outside its table or list.
    OutOfBounds,
    /// The memory that the call needs could not be allocated.
    OutOfMemory,
    /// A device, driver or compiler is missing. The message says what to install.
    Unavailable,
    /// The GPU runtime or its compiler reported a failure.
    Device,
    /// A file could not be read or written.
    Io,
    /// A file is damaged, foreign, or from a newer release.
    Format,
}

/// An error that names the operator, the argument and the value at fault, where there are such.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    operator: Option<&'static str>,
    /// Whether a kernel met it, perhaps during an earlier call than the one that reports it.
    deferred: bool,
    argument: Option<String>,
    message: String,
}

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operator that met the failure.
    pub fn operator(&self) -> Option<&str> {
        self.0.operator
    }

    /// The argument at fault.
    pub fn argument(&self) -> Option<&str> {
        self.0.argument.as_deref()
    }
}

/// For the other fbgemm-rs crates.
#[doc(hidden)]
impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, operator: None, deferred: false, argument: None, message: message.to_string() }))
    }

    /// A bad argument, in a whole sentence that names it and says what arrived.
    #[cold]
    pub fn bad_argument(argument: impl Display, sentence: impl Display) -> Self {
        let mut error = Self::new(ErrorKind::InvalidArgument, sentence);
        error.0.argument = Some(argument.to_string());
        error
    }

    /// Reads "`argument` must be {expected}, but is {found}". For a type, shape, device or number; what does not fit
    /// that sentence takes [`Error::bad_argument`].
    #[cold]
    pub fn invalid(argument: impl Display, expected: impl Display, found: impl Display) -> Self {
        Self::bad_argument(&argument, format_args!("`{argument}` must be {expected}, but is {found}"))
    }

    /// As [`Error::invalid`], for one element of a tensor of indices or offsets.
    #[cold]
    pub fn out_of_bounds(argument: &str, position: i64, expected: impl Display, found: i64) -> Self {
        let message = format_args!("`{argument}[{position}]` must be {expected}, but is {found}");
        let mut error = Self::new(ErrorKind::OutOfBounds, message);
        error.0.argument = Some(argument.to_owned());
        error
    }

    /// Names the operator, unless the error names one already.
    pub fn during(mut self, operator: &'static str) -> Self {
        self.0.operator.get_or_insert(operator);
        self
    }

    /// Names the operator whose kernel met this. No caller renames it.
    pub fn deferred(mut self, operator: &'static str) -> Self {
        self.0.deferred = true;
        self.during(operator)
    }

    /// Names the operator as the user called it, where that is another name for the one that failed.
    pub fn called_as(mut self, operator: &'static str) -> Self {
        if !self.0.deferred {
            self.0.operator = Some(operator);
        }
        self
    }
}

impl Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(operator) = self.operator {
            write!(f, "{operator}: ")?;
        }
        f.write_str(&self.message)
    }
}
