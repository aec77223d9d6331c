//! What is generated compiles, which takes no GPU.

use tensmith::{DType, Listing, Model, Options};
use tensmith_ir::{BinaryOp, ReduceOp, UnaryOp};
use tensmith_runtime::device::cuda::compile_source;

use crate::Test;
use crate::attention::ATTENTIONS;
use crate::decoding;
use crate::layouts::KERNELS;
use crate::long_rows::ROWS;
use crate::programs::{PRODUCTS, PROGRAMS, on_gpu, text};

pub const TESTS: &[Test] = tests![
    programs_compile,
    decoding_compiles,
    attention_compiles,
    layouts_compile,
    long_rows_compile,
    every_op_compiles
];

/// The programs take these in turn.
const ARCHITECTURES: [&str; 5] = ["sm_90a", "sm_80", "sm_120", "sm_89", "sm_100"];

pub fn is_installed() -> bool {
    compile_source("", "sm_80").is_some()
}

fn compile_all(sources: &[(String, &str)]) {
    compile_with(sources, &on_gpu());
}

fn compile_with(sources: &[(String, &str)], options: &Options) {
    let compile = |(text, architecture): &(String, &str)| {
        let planned = tensmith::explain(Model::parse(text).unwrap(), options).unwrap();
        let compiled = compile_source(&planned.listing(Listing::Cuda).unwrap(), architecture);
        let code = compiled.expect("NVRTC is installed").unwrap_or_else(|log| panic!("{text}\n{log}"));
        assert!(code.starts_with(b"\x7fELF"));
    };
    std::thread::scope(|scope| {
        for share in sources.chunks(sources.len().div_ceil(4)) {
            scope.spawn(move || share.iter().for_each(compile));
        }
    });
}

fn programs_compile() {
    let dtypes = ["bf16", "f32"].into_iter().cycle();
    let small = PROGRAMS.iter().zip(dtypes).map(|((_, program), dtype)| text(program, dtype));
    let mut sources: Vec<(String, &str)> = small.zip(ARCHITECTURES.into_iter().cycle()).collect();
    for ((dtype, method, program), other) in PRODUCTS.iter().zip(ARCHITECTURES.into_iter().cycle()) {
        let is_portable =
            ["mma.sync", "FFMA", "gathering", "direct", "sliding", "few rows", "streaming"].contains(method);
        sources.push((text(program, dtype), if is_portable { other } else { "sm_90a" }));
    }
    compile_all(&sources);
}

fn decoding_compiles() {
    let products: Vec<_> = decoding::products().zip(ARCHITECTURES.into_iter().cycle()).collect();
    for rows in [1, 3] {
        compile_with(&products, &decoding::approximately().dim("n", rows));
    }
    let halved: Vec<_> = decoding::products().step_by(3).map(|text| (text, "sm_90a")).collect();
    compile_with(&halved, &decoding::approximately().dim("n", 130));
    compile_with(&[(decoding::CACHE.into(), "sm_90a")], &decoding::with_cache(on_gpu()));
}

fn attention_compiles() {
    let mut sources = Vec::new();
    for ((dtype, method, program), other) in ATTENTIONS.iter().zip(ARCHITECTURES.into_iter().cycle()) {
        sources.push((
            text(program, dtype),
            if ["wgmma", "log_total", "exponential"].iter().any(|word| method.contains(word)) {
                "sm_90a"
            } else {
                other
            },
        ));
    }
    compile_all(&sources);
}

fn layouts_compile() {
    let texts = KERNELS.iter().enumerate().map(|(position, (dtype, sizes, program))| {
        let text = text(program, dtype);
        // Some have their size fixed.
        sizes.get(position % 3).map_or(text.clone(), |size| with_size(&text, *size))
    });
    compile_all(&texts.zip(["sm_90a"].into_iter().cycle()).collect::<Vec<_>>());
}

/// `text` with a number for the word `n`.
fn with_size(text: &str, size: usize) -> String {
    let words = text.split_inclusive(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words
        .map(|word| {
            if word.len() == 2 && word.starts_with('n') {
                word.replace('n', &size.to_string())
            } else {
                word.into()
            }
        })
        .collect()
}

fn long_rows_compile() {
    let sorts =
        ["bool", "f64", "i8"].map(|dtype| (dtype, "x: T[2, 3, n]) { return argsort(x, descending = true)"));
    let texts = ROWS.iter().chain(&sorts).map(|(dtype, program)| text(program, dtype));
    let sources: Vec<(String, &str)> = texts.zip(ARCHITECTURES.into_iter().cycle()).collect();
    compile_all(&sources);
}

fn every_op_compiles() {
    let mut sources = Vec::new();
    // Every operation on every dtype, in a few kernels for each.
    for &dtype in DType::ALL {
        let unary = UnaryOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(x)", op.name()));
        let binary = BinaryOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(x, y)", op.name()));
        let reductions = ReduceOp::ALL
            .iter()
            .filter(|op| op.domain().contains(dtype))
            .map(|op| format!("{}(z)", op.name()));
        let casts = DType::ALL.iter().map(|to| format!("cast(x, {to})"));
        let all = unary
            .chain(binary)
            .chain(reductions)
            .chain(casts)
            .chain(["select(x < y, x, 1)".into()])
            .collect::<Vec<_>>()
            .join(", ");
        sources.push((text(&format!("x: T[3], y: T[3], z: T[n]) {{ return {all}"), dtype.name()), "sm_80"));
    }
    compile_all(&sources);
}
