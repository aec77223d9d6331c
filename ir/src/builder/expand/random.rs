//! Random numbers as a hash of the seed and the position.
//!
//! Invariant: a program has no hidden state, so a seed gives the same numbers on every run and device.

use crate::{Builder, DType, Dim, Expr};

#[doc(hidden)]
impl Builder {
    /// `f32` numbers that are uniform in `[0, 1)`.
    pub fn uniform(&self, shape: &[Dim], seed: u32) -> Expr<'_> {
        let key = scrambled(self.scalar(DType::U32, seed.into()) + 0x9e37_79b9);
        let bits = scrambled(scrambled(self.iota(Dim::product(shape)).cast(DType::U32) ^ key) + key);
        ((bits >> 8).cast(DType::F32) / f64::from(1 << 24)).reshape(shape)
    }

    /// `f32` numbers of mean 0 and variance 1, by the Box-Muller transform.
    pub fn normal(&self, shape: &[Dim], seed: u32) -> Expr<'_> {
        let radius = ((1.0 - self.uniform(shape, seed)).log() * -2).sqrt();
        radius * (self.uniform(shape, !seed) * std::f64::consts::TAU).cos()
    }
}

/// The finaliser of MurmurHash3: a bijection in which each bit affects every other.
fn scrambled(x: Expr<'_>) -> Expr<'_> {
    let x = (x ^ (x >> 16)) * 0x85eb_ca6b;
    let x = (x ^ (x >> 13)) * 0xc2b2_ae35;
    x ^ (x >> 16)
}
