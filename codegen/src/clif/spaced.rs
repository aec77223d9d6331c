//! Loads and stores of 32-bit elements that lie a few apart, as whole vectors and shuffles.

use cranelift_codegen::ir::{InstBuilder, Value};

use super::Emitter;
use super::ops::{LANES, machine_type};
use crate::lane::spaced::{covering_starts, place_in};
use crate::lane::{Storage, Ty};
use crate::plan::Width;

const WORD: Storage = Storage::Whole(Ty::I32);

impl Emitter<'_> {
    pub(super) fn load_every(&mut self, step: i64, ty: Ty, address: Value, width: Width) -> Value {
        if width == Width::Scalar {
            return self.load(Storage::Whole(ty), address, width);
        }
        let mut picked = None;
        for start in covering_starts(step, LANES) {
            let address = self.builder.ins().iadd_imm_s(address, 4 * start);
            let vector = self.load(WORD, address, width);
            picked = Some(self.merged(picked, vector, &|lane| place_in(start, step, LANES, lane)));
        }
        self.bitcast(machine_type(ty, width), picked.expect("a step is not 0"))
    }

    pub(super) fn interleave(&mut self, address: Value, values: &[Value], width: Width) -> Value {
        let count = values.len() as i64;
        for (position, &value) in (0..).zip(values) {
            if width == Width::Scalar {
                let address = self.builder.ins().iadd_imm_s(address, 4 * position);
                self.store(WORD, address, value);
                continue;
            }
            let first = position * LANES;
            let mut vector = None;
            for (turn, &source) in (0..).zip(values) {
                let place = |lane: i64| ((first + lane) % count == turn).then_some((first + lane) / count);
                vector = Some(self.merged(vector, source, &place));
            }
            let address = self.builder.ins().iadd_imm_s(address, 4 * first);
            self.store(WORD, address, vector.unwrap_or(value));
        }
        values[0]
    }

    /// `so_far`, in which each lane that has a `place` takes the element there in `source`.
    fn merged(&mut self, so_far: Option<Value>, source: Value, place: &dyn Fn(i64) -> Option<i64>) -> Value {
        let byte_source = |byte: usize| {
            place(byte as i64 / 4).map_or(byte, |place| 4 * (LANES + place) as usize + byte % 4)
        };
        self.shuffle(so_far.unwrap_or(source), source, &byte_source)
    }
}
