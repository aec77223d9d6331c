//! The ONNX importer of tensmith.
