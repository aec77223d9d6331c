//! tensmith's errors as the exceptions of `tensmith.errors`.

use pyo3::PyErr;
use tensmith::ErrorKind;

macro_rules! exceptions {
    ($($kind:ident => $exception:ident,)*) => {
        pyo3::import_exception!(tensmith.errors, Error);
        $(pyo3::import_exception!(tensmith.errors, $exception);)*

        /// The exception for the error's kind.
        pub fn raise(error: impl Into<tensmith::Error>) -> PyErr {
            let error = error.into();
            match error.kind() {
                $(ErrorKind::$kind => $exception::new_err(error.to_string()),)*
                _ => Error::new_err(error.to_string()),
            }
        }
    };
}

exceptions! {
    Io => FileError,
    Model => ModelError,
    Unsupported => UnsupportedError,
    Rule => RuleError,
    Options => OptionsError,
    Input => InputError,
    Index => OutOfRangeError,
    DivisionByZero => DivisionByZeroError,
    Device => DeviceError,
    OutOfMemory => OutOfMemoryError,
}
