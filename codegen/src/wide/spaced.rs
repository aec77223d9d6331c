//! Loads and stores of 32-bit elements that lie a few apart, as whole vectors and permutations.
//!
//! Invariant: in a tail, each element of a vector is masked as the lane is that reaches it first.

use iced_x86::Code::*;

use super::Extension;
use super::memory::{LOAD, STORE};
use super::select::{CONDITION, Extent, Selector};
use super::step::Operand::{Any, Use};
use super::step::{Elements, Masking, Operand, Value, WideStep};
use crate::lane::spaced::{covering_starts, place_in};

impl Selector<'_> {
    pub fn load_every(&mut self, step: i64, base: Value, copy: usize) -> Value {
        let lanes = self.lanes() as i64;
        let mut vectors = Vec::new();
        for start in covering_starts(step, lanes) {
            let memory = self.spaced(base, step, start, copy);
            let load = self.extension.pick(LOAD);
            let reaching_lane = |place: i64| ((start + place).abs() + step.abs() - 1) / step.abs();
            let vector = match (self.tail_mask(&reaching_lane), self.extension) {
                (None, _) => self.define(load, &[memory]),
                (Some(mask), Extension::Avx2) => {
                    self.define(VEX_Vmaskmovps_ymm_ymm_m256, &[Use(mask, 4), memory])
                }
                (Some(_), Extension::Avx512) => self.define_masked(load, &[memory], Masking::Zero(CONDITION)),
            };
            vectors.push((start, vector));
        }
        if let [(first, low), (second, high)] = vectors[..] {
            // One has its elements in the even places and the other in the odd ones, so one permutation does.
            let is_high = |place: i64| (second + place) % 2 == 0;
            let both = self.merged(low, high, &is_high);
            let place =
                |lane: i64| place_in(first, step, lanes, lane).or(place_in(second, step, lanes, lane));
            return self.permuted(both, &|lane| place(lane).unwrap_or(0));
        }
        let mut picked = None;
        for (start, vector) in vectors {
            let place = |lane: i64| place_in(start, step, lanes, lane);
            let moved = self.permuted(vector, &|lane| place(lane).unwrap_or(0));
            picked = Some(
                picked.map_or(moved, |so_far| self.merged(so_far, moved, &|lane| place(lane).is_some())),
            );
        }
        picked.expect("a step is not 0")
    }

    pub fn interleave(&mut self, base: Value, values: &[Value], copy: usize) -> Value {
        let count = values.len() as i64;
        for first in (0..count).map(|vector| vector * self.lanes() as i64).collect::<Vec<_>>() {
            let source_lane = |place: i64| (first + place) / count;
            let source = |place: i64| values[((first + place) % count) as usize];
            let mut vector = self.permuted(values[0], &source_lane);
            for (position, &value) in values.iter().enumerate().skip(1) {
                if !values[..position].contains(&value) {
                    let moved = self.permuted(value, &source_lane);
                    vector = self.merged(vector, moved, &|place| source(place) == value);
                }
            }
            let memory = self.spaced(base, count, first, copy);
            let store = self.extension.pick(STORE);
            let step = match (self.tail_mask(&source_lane), self.extension) {
                (None, _) => WideStep::Plain(store, vec![memory, Use(vector, 4)], Masking::None),
                (Some(mask), Extension::Avx2) => {
                    let operands = vec![memory, Use(mask, 4), Use(vector, 4)];
                    WideStep::Plain(VEX_Vmaskmovps_m256_ymm_ymm, operands, Masking::None)
                }
                (Some(_), Extension::Avx512) => {
                    WideStep::Plain(store, vec![memory, Use(vector, 4)], Masking::Merge(CONDITION))
                }
            };
            self.steps.push(step);
        }
        values[0]
    }

    /// The vector that starts `start` elements after the first lane's.
    fn spaced(&self, base: Value, step: i64, start: i64, copy: usize) -> Operand {
        let adjacent = self.elements(base, 4, copy);
        Operand::Elements(Elements { step, ahead: adjacent.ahead * step + start, ..adjacent })
    }

    /// In a tail, the mask that has in each place that of `lane_of(place)`. AVX-512 also gets it as its condition.
    fn tail_mask(&mut self, lane_of: &dyn Fn(i64) -> i64) -> Option<Value> {
        let mask = (self.extent == Extent::Tail).then(|| self.permuted(Value::TailMask, lane_of))?;
        if self.extension == Extension::Avx512 {
            let operands = vec![Operand::Register(CONDITION), Use(mask, 4)];
            self.steps.push(WideStep::Plain(EVEX_Vpmovd2m_kr_zmm, operands, Masking::None));
        }
        Some(mask)
    }

    /// The vector that has in each lane the element of `source` at `place(lane)`.
    fn permuted(&mut self, source: Value, place: &dyn Fn(i64) -> i64) -> Value {
        let places = (0..self.lanes() as i64).map(|lane| (place(lane) as u64) << (4 * lane)).sum();
        let permute = self.extension.pick([VEX_Vpermps_ymm_ymm_ymmm256, EVEX_Vpermps_zmm_k1z_zmm_zmmm512b32]);
        if let Some(&known) = self.permutations.get(&(source, places)) {
            return known;
        }
        let moved = self.apply(permute, Value::Places(places), source);
        self.permutations.insert((source, places), moved);
        moved
    }

    /// `so_far`, with the lanes of `other` for which `is_taken` holds.
    fn merged(&mut self, so_far: Value, other: Value, is_taken: &dyn Fn(i64) -> bool) -> Value {
        let taken: u16 = (0..self.lanes() as i64).map(|lane| u16::from(is_taken(lane)) << lane).sum();
        if self.extension == Extension::Avx512 {
            return self.select(Value::Lanes(taken), other, so_far);
        }
        self.define(
            VEX_Vblendps_ymm_ymm_ymmm256_imm8,
            &[Use(so_far, 4), Any(other), Operand::Immediate(taken.into())],
        )
    }
}
