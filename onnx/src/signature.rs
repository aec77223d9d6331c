//! What a model says about itself: inputs, outputs and metadata.

use rustc_hash::FxHashMap;
use tensmith_ir::Dim;

use crate::file::Files;
use crate::proto::{Dimension, ModelProto, ValueInfoProto, canonical_domain};
use crate::weights::{ElementType, stored};
use crate::{ImportError, Model, ValueInfo};

pub fn describe(mut proto: ModelProto, files: Files) -> Result<Model, ImportError> {
    let graph = proto.graph.take().unwrap_or_default();
    let initializers: FxHashMap<&str, _> = graph.initializer.iter().map(|x| (x.name.as_str(), x)).collect();
    let mut inputs = Vec::new();
    for input in &graph.input {
        let mut info = value_info(input);
        if let Some(initializer) = initializers.get(input.name.as_str()) {
            // A weight of a type that no run can pass is not an input.
            let (tensor, ElementType::Plain(_)) = stored(&input.name, initializer, &files)? else { continue };
            info.default = Some(tensor);
        }
        inputs.push(info);
    }
    let outputs = graph.output.iter().map(value_info).collect();
    let metadata = metadata(&proto);
    Ok(Model { graph, proto, files, inputs, outputs, metadata })
}

fn value_info(proto: &ValueInfoProto) -> ValueInfo {
    let declared = proto.ty.as_ref();
    let inner = declared.and_then(|ty| ty.optional_type.as_ref()?.elem_type.as_ref());
    let tensor = inner.or(declared).and_then(|ty| ty.tensor_type.as_ref());
    let dtype = match tensor.map(|ty| ElementType::from_code(ty.elem_type.into())) {
        Some(Ok(ElementType::Plain(dtype))) => Some(dtype),
        _ => None,
    };
    let dim = |(axis, dim): (usize, &Dimension)| match (dim.dim_value, dim.dim_param.as_str()) {
        (Some(size @ 0..), _) => Dim::from(size),
        // Exporters write these for "anything", so two of them need not be equal.
        (_, "" | "?" | "*" | "-1" | "None") => Dim::named(&format!("{}_{axis}", proto.name)),
        (_, name) => Dim::named(name),
    };
    let shape =
        tensor.and_then(|ty| ty.shape.as_ref()).map(|shape| shape.dim.iter().enumerate().map(dim).collect());
    ValueInfo { name: proto.name.clone(), dtype, shape, default: None }
}

fn metadata(proto: &ModelProto) -> Vec<(String, String)> {
    let opsets = proto.opset_import.iter().map(|opset| match canonical_domain(&opset.domain) {
        "" => opset.version.to_string(),
        domain => format!("{domain} {}", opset.version),
    });
    let standard = [
        ("producer", format!("{} {}", proto.producer_name, proto.producer_version).trim().to_owned()),
        ("ir_version", proto.ir_version.to_string()),
        ("opset", opsets.collect::<Vec<_>>().join(", ")),
        ("domain", proto.domain.clone()),
        (
            "model_version",
            Some(proto.model_version).filter(|&v| v != 0).map_or(String::new(), |v| v.to_string()),
        ),
        ("description", String::from_utf8_lossy(&proto.doc_string).into_owned()),
    ];
    let standard =
        standard.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key.into(), value));
    standard
        .chain(proto.metadata_props.iter().map(|entry| (entry.key.clone(), entry.value.clone())))
        .collect()
}
