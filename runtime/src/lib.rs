//! The runtime of tensmith: devices, threads, matmul, attention, convolution and the executor.

pub mod library;
pub mod pool;
