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
            let reaching_lane = |place: i64| ((start + place).abs() + step.abs() - 1) / step.abs();
            vectors.push((start, self.load_spaced(self.spaced(base, step, start, copy), &reaching_lane)));
        }
        if let [(first, low), (second, high)] = vectors[..] {
            let in_low = |lane: i64| place_in(first, step, lanes, lane);
            let place = |lane: i64| in_low(lane).or(place_in(second, step, lanes, lane)).unwrap_or(0);
            if self.extension == Extension::Avx512 {
                return self.picked_from_two([low, high], &place, &|lane| in_low(lane).is_none());
            }
            // One has its elements in the even places and the other in the odd ones, so one permutation does.
            let both = self.merged(low, high, &|place| (second + place) % 2 == 0);
            return self.permuted(both, &place);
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

    pub fn load_of_pair(&mut self, side: i64, base: Value, copy: usize) -> Value {
        let lanes = self.lanes() as i64;
        let vectors = self.pairs.get(&(base, copy)).copied().unwrap_or_else(|| {
            [0, lanes].map(|start| {
                self.load_spaced(self.spaced(base, 2, start, copy), &|place| (start + place) / 2)
            })
        });
        self.pairs.insert((base, copy), vectors);
        self.picked_from_two(vectors, &|lane| (2 * lane + side) % lanes, &|lane| 2 * lane >= lanes)
    }

    /// In a tail, the element in each place is loaded only if the lane that reaches it is live.
    fn load_spaced(&mut self, memory: Operand, reaching_lane: &dyn Fn(i64) -> i64) -> Value {
        let load = self.extension.pick(LOAD);
        match (self.tail_mask(reaching_lane), self.extension) {
            (None, _) => self.define(load, &[memory]),
            (Some(mask), Extension::Avx2) => {
                self.define(VEX_Vmaskmovps_ymm_ymm_m256, &[Use(mask, 4), memory])
            }
            (Some(_), Extension::Avx512) => self.define_masked(load, &[memory], Masking::Zero(CONDITION)),
        }
    }

    /// The vector that has in each lane the element at `place(lane)`, of `high` or else of `low`.
    fn picked_from_two(
        &mut self,
        [low, high]: [Value; 2],
        place: &dyn Fn(i64) -> i64,
        is_in_high: &dyn Fn(i64) -> bool,
    ) -> Value {
        if self.extension == Extension::Avx2 {
            let [low, high] = [low, high].map(|source| self.permuted(source, place));
            return self.merged(low, high, is_in_high);
        }
        let places = Value::PlacesInTwo(self.places(place), self.lane_bits(is_in_high));
        let (result, permute) = (self.local(), EVEX_Vpermt2ps_zmm_k1z_zmm_zmmm512b32);
        self.steps.push(WideStep::Overwriting(permute, [result, low, places, high]));
        result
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

    fn places(&self, place: &dyn Fn(i64) -> i64) -> u64 {
        (0..self.lanes() as i64).map(|lane| (place(lane) as u64) << (4 * lane)).sum()
    }

    fn lane_bits(&self, is_set: &dyn Fn(i64) -> bool) -> u16 {
        (0..self.lanes() as i64).map(|lane| u16::from(is_set(lane)) << lane).sum()
    }

    /// The vector that has in each lane the element of `source` at `place(lane)`.
    fn permuted(&mut self, source: Value, place: &dyn Fn(i64) -> i64) -> Value {
        let places = self.places(place);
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
        let taken = self.lane_bits(is_taken);
        if self.extension == Extension::Avx512 {
            return self.select(Value::Lanes(taken), other, so_far);
        }
        self.define(
            VEX_Vblendps_ymm_ymm_ymmm256_imm8,
            &[Use(so_far, 4), Any(other), Operand::Immediate(taken.into())],
        )
    }
}
