//! The random numbers of the search. It starts a sequence for every attempt, so that has to cost nothing.

use rand::RngCore;

/// Steele, Lea and Flood's SplitMix64, which gives the same numbers on every host.
pub(super) struct Random(pub u64);

impl RngCore for Random {
    fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    fn next_u32(&mut self) -> u32 {
        (self.next_u64() >> 32) as u32
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        rand::rand_core::impls::fill_bytes_via_next(self, bytes);
    }
}

/// A number that looks random, and is another for each `topic`.
pub(super) fn scrambled(seed: u64, topic: u64) -> u64 {
    Random(seed ^ topic.rotate_left(40)).next_u64()
}
