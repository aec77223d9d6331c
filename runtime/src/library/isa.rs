//! Chooses the instruction set: the best that the processor has, within the cap `TENSMITH_ISA`.

use tensmith_codegen::Isa;

use super::LibraryError;
use super::simd::Machine;

/// The widest instruction set that the processor has and `TENSMITH_ISA` allows.
pub fn host_isa() -> Result<Isa, LibraryError> {
    let cap = std::env::var_os("TENSMITH_ISA").unwrap_or_default();
    best_within(&cap.to_string_lossy(), host_supports)
}

/// Whether the processor has `isa`, whatever the cap.
pub fn host_supports(isa: Isa) -> bool {
    Machine::detect(isa).is_some()
}

/// Whether, with `isa`, the processor multiplies pairs of bf16 faster than f32.
pub fn has_fast_bf16(isa: Isa) -> bool {
    Machine::detect(isa).is_some_and(Machine::has_fast_dot_bf16)
}

fn best_within(cap: &str, supported: impl Fn(Isa) -> bool) -> Result<Isa, LibraryError> {
    let allowed: &[Isa] = match cap {
        "" => &[Isa::Avx512, Isa::Avx2, Isa::Neon],
        "avx512" => &[Isa::Avx512, Isa::Avx2],
        "avx2" => &[Isa::Avx2],
        "neon" => &[Isa::Neon],
        "cranelift" => &[],
        _ => return Err(LibraryError::UnknownIsa(cap.to_owned())),
    };
    Ok(allowed.iter().copied().find(|&isa| supported(isa)).unwrap_or(Isa::Portable))
}

#[test]
fn the_cap_only_lowers_the_instruction_set() {
    use Isa::*;
    let cases: [(&str, &[Isa], Isa); 7] = [
        ("", &[Avx2, Avx512], Avx512),
        ("", &[Neon], Neon),
        ("", &[], Portable),
        ("avx2", &[Avx2, Avx512], Avx2),
        ("avx512", &[Avx2], Avx2),
        ("avx2", &[Neon], Portable),
        ("cranelift", &[Avx2], Portable),
    ];
    for (cap, host, expected) in cases {
        assert_eq!(best_within(cap, |isa| host.contains(&isa)).unwrap(), expected, "{cap} on {host:?}");
    }
    assert!(best_within("sse9", |_| true).unwrap_err().to_string().contains("`sse9`"));
}
