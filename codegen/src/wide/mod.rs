//! A vector stage as an x86 function at the full width of AVX2 or AVX-512.
//!
//! The function is `extern "sysv64" fn(first, last, start, end)`. For each *record* in `first..last`,
//! of which there is at least one, it runs the lanes `start..end`. A record has eight bytes for each
//! input of the stage, and then for the result of each fold.
//!
//! Invariants: this knows nothing of shapes or strides. A partial vector at the end goes through the
//! same arithmetic as a whole one, and touches no memory beyond `end`.

mod allocate;
mod assemble;
mod function;
mod memory;
mod select;
mod spaced;
mod step;

use iced_x86::{Code, Register};

use crate::CodegenError;
use crate::plan::{LaneStage, Width};

/// Every fold keeps a register to itself.
const MOST_FOLDS: usize = 8;

/// The vector instructions to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extension {
    Avx2,
    Avx512,
}

/// One instruction, as AVX2 and AVX-512 encode it.
type Encodings = [Code; 2];

impl Extension {
    fn pick(self, encodings: Encodings) -> Code {
        encodings[self as usize]
    }

    fn bytes(self) -> usize {
        32 << self as usize
    }

    fn lanes(self) -> usize {
        self.bytes() / 4
    }

    fn registers(self) -> usize {
        16 << self as usize
    }

    /// The narrowest name of a vector register that covers `lane_bytes` for each lane.
    fn register(self, number: usize, lane_bytes: usize) -> Register {
        let first = match self.lanes() * lane_bytes {
            64 => Register::ZMM0,
            32 => Register::YMM0,
            _ => Register::XMM0,
        };
        first + number as u32
    }
}

/// A stage that is to run at full width.
pub(crate) struct WideLoop {
    pub stage: LaneStage,
    pub extension: Extension,
}

impl WideLoop {
    pub fn assemble(&self) -> Result<Vec<u8>, CodegenError> {
        function::emit(&self.stage, self.extension).finish().map_err(CodegenError::backend)
    }
}

pub(crate) fn can_run(stage: &LaneStage) -> bool {
    stage.width == Width::Vector && stage.folds().len() <= MOST_FOLDS
}

pub(crate) fn input_offset(position: usize) -> i32 {
    8 * position as i32
}

pub(crate) fn result_offset(stage: &LaneStage, fold: usize) -> i32 {
    input_offset(stage.inputs.len() + fold)
}

pub(crate) fn record_bytes(stage: &LaneStage) -> usize {
    result_offset(stage, stage.folds().len()) as usize
}
