//! What the code looks like, for every named target, whatever the host is.

use tensmith_ir::Dim;

use super::random::Generator;
use super::shapes::{embedding, softmax};
use crate::listing;

#[test]
fn a_kernel_prints_with_its_math_unexpanded() {
    let expected = "\
kernel(b0: f32, b1: f32) parallel i0 < rows serial j0 < 47 {
  v0: f32 = b0[47*i0 + j0]
  v1: f32 = reduce_max(v0)
  v2: f32 = sub(v0, v1)
  v3: f32 = exp(v2)
  v4: f32 = reduce_sum(v3)
  v5: f32 = div(v3, v4)
  b1[47*i0 + j0] = v5
}";
    let mut kernel = softmax(1.into(), 47.into(), [47, 1]).kernel;
    kernel.parallel[0] = Dim::named("rows");
    assert_eq!(kernel.to_string(), expected);
}

#[test]
fn each_target_uses_its_own_vectors() {
    let (softmax, gather) = (softmax(4.into(), 300.into(), [300, 1]).kernel, embedding(&[0, 1], 2).kernel);
    for (kernel, target, wanted, unwanted) in [
        (&softmax, "x86-64", "mulps", "vfmadd"),
        (&softmax, "x86-64-avx2", "vfmadd213ps ymm", "zmm"),
        (&softmax, "x86-64-avx512", "vfmadd213ps zmm", "vmaskmovps"),
        (&softmax, "aarch64", "fmla", "wide0"),
        (&gather, "x86-64", "movups", "wide0"),
        (&gather, "x86-64-avx2", "vmovups ymm", "vmovss"),
    ] {
        let assembly = listing(kernel, target).unwrap().assembly;
        assert!(assembly.contains(wanted) && !assembly.contains(unwanted), "{target}:\n{assembly}");
    }
}

#[test]
fn x86_is_listed_whole_and_in_one_syntax() {
    for (seed, target) in (0..30).zip(["x86-64", "x86-64-avx2", "x86-64-avx512"].into_iter().cycle()) {
        let assembly = listing(&Generator::case(seed).kernel, target).unwrap().assembly;
        assert!(!assembly.contains(['%', '$']) && !assembly.contains("(bad)"), "{assembly}");
        for (number, function) in assembly.split("\nwide").enumerate() {
            assert!(function.contains("  ret\n"), "{assembly}");
            assert!(number == 0 || assembly.contains(&format!(", wide{}\n", number - 1)), "{assembly}");
            for target in function.lines().filter_map(|line| line.strip_prefix("  j")?.split_once(' ')) {
                assert!(function.contains(&format!("\n{}:\n", target.1)), "{assembly}");
            }
        }
    }
}

#[test]
fn softmax_computes_exp_in_one_pass_only() {
    let assembly = listing(&softmax(4.into(), 300.into(), [300, 1]).kernel, "x86-64-avx2").unwrap().assembly;
    assert_eq!(
        assembly.split("\nwide").map(|function| function.contains("vfmadd")).collect::<Vec<_>>(),
        [false, false, true, false]
    );
}

#[test]
fn random_kernels_compile_for_every_target_and_always_alike() {
    for (seed, target) in (0..60).zip(["x86-64-avx512", "aarch64"].into_iter().cycle()) {
        let kernel = Generator::case(seed).kernel;
        assert_eq!(listing(&kernel, target).unwrap(), listing(&kernel, target).unwrap());
    }
}

#[test]
fn an_unknown_target_is_an_error_that_lists_the_others() {
    let error = listing(&embedding(&[0], 1).kernel, "z80").unwrap_err().to_string();
    assert_eq!(
        error,
        "there is no target `z80`\nhelp: the targets are x86-64, x86-64-avx2, x86-64-avx512, aarch64"
    );
}
