//! End-to-end tests, through the public API alone. They are one binary, so that they link once.

mod allocation;
mod attention;
mod baddbmm;
mod builder;
mod byte_products;
mod carry;
mod coded_weights;
mod contractions;
mod cuda;
mod defined_ops;
mod devices;
mod edges;
mod errors;
mod fast_paths;
mod ggml_formats;
mod half_rounding;
mod harness;
mod integers;
#[cfg(target_os = "linux")]
mod long_lived;
mod long_rows;
#[cfg(unix)]
mod mutation;
mod narrow_storage;
mod onnx;
mod onnx_files;
mod ops;
mod padding;
mod random_programs;
mod replaced_files;
mod reports;
mod rules_in_models;
mod service;
mod shared_weights;
mod soundness;
mod specialization;
mod stacked_views;
mod structural_zeros;
mod text_form;
