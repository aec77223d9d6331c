//! The tensmith command.
