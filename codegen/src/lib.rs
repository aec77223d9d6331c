//! The code generators of tensmith: fused kernels to machine code.
