//! The crate's error type.

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why text could not be generated. The message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A model's files are missing or malformed, or ask for something that is not supported.
    #[error("{0}")]
    Model(String),
    /// The settings or the prompt do not suit the model.
    #[error("{0}")]
    Settings(String),
    /// Not even the shortest context fits.
    #[error("{0}")]
    DoesNotFit(String),
    /// Compiling, running or downloading failed.
    #[error(transparent)]
    Tensmith(#[from] tensmith::Error),
}

impl From<tensmith::TensorError> for Error {
    fn from(error: tensmith::TensorError) -> Error {
        Error::Tensmith(error.into())
    }
}
