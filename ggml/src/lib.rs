//! A ggml back end on the public API of tensmith.
