//! Checks the plugin's structs and constants against ggml's own headers, by compiling assertions in C.
//!
//! `GGML_SOURCE_DIRS` lists the `ggml` folders of llama.cpp's sources, as `PATH` lists folders.

use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use ggml_tensmith::abi;

/// An expression of C, and the value that the plugin takes it to have.
type Fact = (String, i64);

fn field_size<Struct, Field>(_: fn(&Struct) -> &Field) -> usize {
    size_of::<Field>()
}

macro_rules! fields {
    ($c:literal, $rust:ty: $($field:ident)*) => {{
        let mut facts = Vec::<Fact>::new();
        $(
            let name = stringify!($field).trim_start_matches("r#");
            let size = field_size(|whole: &$rust| &whole.$field);
            facts.push((format!("offsetof(struct {}, {name})", $c), offset_of!($rust, $field) as i64));
            facts.push((format!("sizeof(((struct {} *) 0)->{name})", $c), size as i64));
        )*
        facts
    }};
}

macro_rules! layout {
    ($c:literal, $rust:ty: $($field:ident)*) => {
        [vec![(format!("sizeof(struct {})", $c), size_of::<$rust>() as i64)], fields!($c, $rust: $($field)*)].concat()
    };
}

macro_rules! constants {
    ($($name:ident)*) => { vec![$((format!("GGML_{}", stringify!($name)), abi::$name as i64)),*] };
}

fn common_facts() -> Vec<Fact> {
    [
        layout!("ggml_tensor", abi::Tensor:
            r#type buffer ne nb op op_params flags src view_src view_offs data name extra padding),
        layout!("ggml_hash_set", abi::HashSet: size used keys),
        layout!("ggml_cgraph", abi::Graph:
            size n_nodes n_leafs nodes grads grad_accs leafs use_counts visited_hash_set order uid),
        layout!("ggml_backend_i", abi::BackendTable:
            get_name free set_tensor_async get_tensor_async set_tensor_2d_async get_tensor_2d_async
            cpy_tensor_async synchronize graph_plan_create graph_plan_free graph_plan_update
            graph_plan_compute graph_compute event_record event_wait graph_optimize),
        layout!("ggml_backend", abi::Backend: guid iface device context),
        fields!("ggml_backend_dev_caps", abi::Caps: r#async host_buffer buffer_from_host_ptr events),
        layout!("ggml_backend_dev_props", abi::Props: name description memory_free memory_total r#type device_id),
        vec![("offsetof(struct ggml_backend_dev_props, caps)".into(), offset_of!(abi::Props, caps) as i64)],
        layout!("ggml_backend_device_i", abi::DeviceTable:
            get_name get_description get_memory get_type get_props init_backend get_buffer_type
            get_host_buffer_type buffer_from_host_ptr supports_op supports_buft offload_op
            event_new event_free event_synchronize),
        layout!("ggml_backend_device", abi::Device: iface reg context),
        layout!("ggml_backend_reg_i", abi::RegistryTable: get_name get_device_count get_device get_proc_address),
        layout!("ggml_backend_reg", abi::Registry: api_version iface context),
        constants!(
            MAX_SRC STATUS_ALLOC_FAILED STATUS_FAILED STATUS_SUCCESS STATUS_ABORTED
            TENSOR_FLAG_OUTPUT TENSOR_FLAG_PARAM TENSOR_FLAG_COMPUTE
            BACKEND_BUFFER_USAGE_WEIGHTS BACKEND_BUFFER_USAGE_COMPUTE BACKEND_BUFFER_USAGE_ANY
            BACKEND_DEVICE_TYPE_IGPU OP_POOL_MAX OP_POOL_AVG
            ROPE_TYPE_NORMAL ROPE_TYPE_NEOX ROPE_TYPE_MROPE ROPE_TYPE_VISION ROPE_TYPE_IMROPE
        ),
    ]
    .concat()
}

fn assertions(facts: &[Fact]) -> String {
    facts
        .iter()
        .map(|(c, value)| format!("_Static_assert({c} == {value}, \"{c} is not {value}\");\n"))
        .collect()
}

/// The C compiler's complaints, if it has any.
fn compile(ggml: &Path, body: &str) -> Result<(), String> {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, format!("#include \"ggml-impl.h\"\n#include \"ggml-backend-impl.h\"\n{body}"))
        .unwrap();
    let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    command.arg("-fsyntax-only").arg("-I").arg(ggml.join("include")).arg("-I").arg(ggml.join("src"));
    let output = command.arg(file.path()).output().expect("a C compiler");
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[test]
fn structs_and_constants_match_the_headers() {
    let Some(folders) = std::env::var_os("GGML_SOURCE_DIRS") else {
        return eprintln!("skipped: GGML_SOURCE_DIRS does not say where ggml's headers are");
    };
    let newer = assertions(&layout!("ggml_backend_dev_caps", abi::Caps: mmap_support));
    let body = format!("{}#if GGML_BACKEND_API_VERSION >= 3\n{newer}#endif\n", assertions(&common_facts()));
    for ggml in std::env::split_paths(&folders) {
        compile(&ggml, &body).unwrap_or_else(|errors| panic!("{}:\n{errors}", ggml.display()));
        let wrong = compile(&ggml, &assertions(&[("sizeof(struct ggml_tensor)".into(), 1)]));
        assert!(wrong.is_err_and(|errors| errors.contains("is not 1")), "a wrong size went unnoticed");
    }
}
