//! The runtime of tensmith: devices, threads, matmul, attention, convolution and the executor.
