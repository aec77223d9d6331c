//! Random numbers as a hash of a `u64` key and the position.
//!
//! Invariant: a graph has no hidden state, so a key gives the same numbers on every device. A program
//! draws anew by taking a new key as an input.

use crate::{DType, Dim, Expr, Scalar};

/// The bits of a draw: as many as an `f32` holds.
const DRAW_BITS: i64 = 24;

impl<'g> Expr<'g> {
    /// Keys that bear no relation to these, nor to those for any other value of the integer `salt`.
    #[track_caller]
    pub fn derived_key(self, salt: Expr<'g>) -> Expr<'g> {
        let _call = self.builder.enter();
        scrambled_key(self) + salt.cast(DType::U64)
    }

    /// `f32` numbers that are uniform in `[0, 1)`, from a key of rank 0.
    #[track_caller]
    pub fn uniform(self, shape: &[Dim]) -> Expr<'g> {
        let _call = self.builder.enter();
        let key = scrambled_key(self);
        let low = key.cast(DType::U32);
        let high = (key >> 32).cast(DType::U32);
        let positions = self.builder.iota(Dim::product(shape)).cast(DType::U32);
        let bits = scrambled(scrambled(positions ^ low) + high) >> (32 - DRAW_BITS);
        (bits.cast(DType::F32) / (1i64 << DRAW_BITS)).reshape(shape)
    }

    /// `f32` numbers of mean 0 and variance 1, by the Box-Muller transform, from a key of rank 0.
    #[track_caller]
    pub fn normal(self, shape: &[Dim]) -> Expr<'g> {
        let radius = ((1.0 - self.uniform(shape)).log() * -2).sqrt();
        radius * ((!self).uniform(shape) * std::f64::consts::TAU).cos()
    }
}

/// The finaliser of MurmurHash3: a bijection in which each bit affects every other.
fn scrambled(x: Expr<'_>) -> Expr<'_> {
    let x = (x ^ (x >> 16)) * 0x85eb_ca6b;
    let x = (x ^ (x >> 13)) * 0xc2b2_ae35;
    x ^ (x >> 16)
}

/// The same for 64 bits: one step of SplitMix64.
fn scrambled_key(x: Expr<'_>) -> Expr<'_> {
    let word = |bits: u64| x.builder.literal(Scalar::from_bits(DType::U64, bits));
    let x = x + word(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)) * word(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)) * word(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
