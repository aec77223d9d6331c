//! Checks the plugin's declarations against ONNX Runtime's own headers, by compiling assertions in C.
//!
//! `ORT_INCLUDE_DIR` is the folder that has `onnxruntime_c_api.h`, in the version `abi::API_VERSION`.

use std::path::Path;
use std::process::Command;

use tensmith_ort::abi::{self, Field};

/// A type of Rust's, as C spells it.
fn c_type(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointee) = rust.strip_prefix("*const") {
        return format!("{} const *", c_type(pointee));
    }
    if let Some(pointee) = rust.strip_prefix("*mut") {
        return format!("{} *", c_type(pointee));
    }
    if let Some((_, function)) = rust.split_once("fn(") {
        let (arguments, result) = function.split_once(')').unwrap();
        let arguments: Vec<String> = arguments.split(',').map(c_type).collect();
        return format!(
            "{} (*)({})",
            c_type(result.trim().strip_prefix("->").unwrap()),
            arguments.join(", ")
        );
    }
    let c = match rust {
        "" | "()" | "c_void" => "void",
        "c_char" => "char",
        "c_int" => "int",
        "u32" => "uint32_t",
        "i64" => "int64_t",
        "usize" => "size_t",
        same => same,
    };
    c.into()
}

fn field_facts(owner: &str, fields: &[Field]) -> Vec<String> {
    let mut facts = Vec::new();
    for (name, offset, ty) in fields {
        facts.push(format!("offsetof({owner}, {name}) == {offset}"));
        if !ty.starts_with("Absent") {
            facts.push(format!(
                "__builtin_types_compatible_p(__typeof__((({owner} *) 0)->{name}), {})",
                c_type(ty)
            ));
        }
    }
    facts
}

/// Expressions of C that must hold.
fn facts() -> Vec<String> {
    let mut facts = vec![format!("ORT_API_VERSION == {}", abi::API_VERSION)];
    facts.extend(abi::CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    macro_rules! fields {
        ($($name:ident)*) => { $(facts.extend(field_facts(stringify!($name), abi::$name::FIELDS));)* };
    }
    macro_rules! sizes {
        ($($name:ident)*) => { $(facts.push(format!("sizeof({}) == {}", stringify!($name), size_of::<abi::$name>()));)* };
    }
    fields!(OrtApiBase OrtApi OrtEpApi OrtEp OrtEpFactory OrtNodeComputeInfo OrtNodeFusionOptions);
    sizes!(OrtEp OrtEpFactory OrtNodeComputeInfo OrtNodeFusionOptions);
    sizes!(OrtErrorCode OrtLoggingLevel OrtHardwareDeviceType ONNXType ONNXTensorElementDataType OrtOpAttrType);
    sizes!(OrtAllocatorType OrtMemType);
    facts
}

/// The C compiler's complaints, if it has any.
fn compile(headers: &Path, facts: &[String]) -> Result<(), String> {
    let assertions: String =
        facts.iter().map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")).collect();
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, format!("#include <stddef.h>\n#include \"onnxruntime_c_api.h\"\n{assertions}"))
        .unwrap();
    let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    let output =
        command.arg("-fsyntax-only").arg("-I").arg(headers).arg(file.path()).output().expect("a C compiler");
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[test]
fn declarations_match_the_headers() {
    let Some(headers) = std::env::var_os("ORT_INCLUDE_DIR") else {
        return eprintln!("skipped: ORT_INCLUDE_DIR does not say where ONNX Runtime's headers are");
    };
    compile(headers.as_ref(), &facts()).unwrap_or_else(|errors| panic!("{errors}"));
    let wrong = field_facts("OrtApiBase", &[("GetApi", 0, "fn(usize) -> *const OrtApi")]);
    let errors = compile(headers.as_ref(), &wrong).expect_err("a wrong signature went unnoticed");
    assert!(errors.contains("static assertion failed"), "{errors}");
}
