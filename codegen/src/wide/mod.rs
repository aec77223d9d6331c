//! A stage as an x86 function at the full width of AVX2 or AVX-512.
//!
//! The function is `extern "sysv64" fn(first, last, start, end)`. For each *record* in `first..last`,
//! of which there is at least one, it runs the lanes `start..end`. A record has eight bytes for each
//! input of the stage, and then for the result of each fold.
//!
//! Invariants: this knows nothing of shapes or strides. A partial vector at the end goes through the
//! same arithmetic as a whole one, and touches no memory beyond `end`.

mod allocate;
mod arithmetic;
mod assemble;
mod bytes;
mod doubles;
mod function;
mod memory;
mod select;
mod spaced;
mod step;
pub(crate) mod transpose;

use iced_x86::{Code, Register};

use crate::CodegenError;
use crate::plan::{Direction, LaneStage, Sweep, Width};

/// Every fold keeps a register to itself.
const MOST_FOLDS: usize = 8;
/// A sweep with fewer lanes is as fast one lane at a time, with no call.
const FEWEST_DOUBLE_LANES: usize = 16;
/// A tail of bytes is copied one by one, which takes this many lanes to pay for.
const FEWEST_BYTE_LANES: usize = 256;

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

    fn words(self) -> usize {
        self.bytes() / 4
    }

    fn registers(self) -> usize {
        16 << self as usize
    }

    /// The narrowest name of a vector register that covers `lane_bytes` for each of its 32-bit words.
    fn register(self, number: usize, lane_bytes: usize) -> Register {
        let first = match self.words() * lane_bytes {
            64 => Register::ZMM0,
            32 => Register::YMM0,
            _ => Register::XMM0,
        };
        first + number as u32
    }
}

/// How many bytes of a vector each lane has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LaneSize {
    Byte = 1,
    Word = 4,
    Double = 8,
}

/// A stage that is to run at full width.
pub(crate) struct WideLoop {
    stage: LaneStage,
    extension: Extension,
    lane_size: LaneSize,
}

impl WideLoop {
    /// The loop of a sweep, if vectors can run it. Only 32-bit lanes have AVX-512's encodings.
    pub fn of(sweep: &Sweep, widest: Extension) -> Option<WideLoop> {
        let (stage, nodes) = (&sweep.stage, &sweep.stage.nodes);
        let has_bytes = || nodes.iter().all(|node| bytes::fits(nodes, node));
        let has_doubles = || nodes.iter().all(|node| doubles::fits(nodes, node));
        let (extension, lane_size) = match stage.width {
            _ if stage.folds().len() > MOST_FOLDS => return None,
            Width::Vector if sweep.longest >= FEWEST_BYTE_LANES && has_bytes() => {
                (Extension::Avx2, LaneSize::Byte)
            }
            Width::Vector => (widest, LaneSize::Word),
            Width::Scalar if sweep.longest >= FEWEST_DOUBLE_LANES && has_doubles() => {
                (Extension::Avx2, LaneSize::Double)
            }
            Width::Scalar => return None,
        };
        Some(WideLoop { stage: stage.clone(), extension, lane_size })
    }

    fn lanes(&self) -> usize {
        self.extension.bytes() / self.lane_size as usize
    }
}

/// What a kernel calls to work at full width.
pub(crate) enum WideFunction {
    Loop(WideLoop),
    Transpose(Direction),
}

impl WideFunction {
    pub fn assemble(&self) -> Result<Vec<u8>, CodegenError> {
        let asm = match self {
            WideFunction::Loop(wide) => function::emit(wide),
            WideFunction::Transpose(direction) => transpose::emit(*direction),
        };
        asm.finish().map_err(CodegenError::backend)
    }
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
