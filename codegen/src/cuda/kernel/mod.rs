//! Writes a fused kernel as a CUDA function.
//!
//! A value that varies along the spread loop is an array with an element for each lane. Lanes past
//! the loop's end compute on anything, but never load, store, fault or join a reduction.

mod lanes;
mod loops;
mod skips;
mod sorted;
mod totals;
mod values;

use rustc_hash::FxHashMap;
use tensmith_ir::DType;
use tensmith_schedule::kernel::{Analysis, Reg};
use tensmith_schedule::{BufferId, Kernel};

use self::lanes::Lanes;
use self::skips::Skip;
use super::mapping::{self, Mapping, joining};
use super::signature::{Grid, Signature};
use super::{Call, SizeNames};

/// The call that runs `kernel` on `buffers`.
pub(super) fn call(kernel: &Kernel, buffers: &[BufferId]) -> Call {
    let joined = joining::join_short_loops(kernel);
    let kernel = joined.as_ref().unwrap_or(kernel);
    let mapping = Mapping::of(kernel, &Analysis::new(kernel));
    let mut writer = Writer::new(kernel, mapping);
    writer.line("follow_last_launch();");
    let blocks = writer.sorted_scatter().unwrap_or_else(|| writer.rows());

    // These come in the kernel's own order, so they get the names that the writer used.
    let mut signature = Signature::default();
    for (&buffer, (dtype, is_written)) in buffers.iter().zip(writer.pointers()) {
        signature.buffer(buffer, dtype, is_written);
    }
    signature.sizes(&kernel.size_arguments());
    if kernel.can_fault() {
        signature.fault();
    }
    let header = match writer.shared_bytes {
        _ if writer.scans_as_a_team() => "scan.cuh",
        0 => "lanes.cuh",
        _ => "blocks.cuh",
    };
    let grid = Grid { shared_bytes: writer.shared_bytes, ..Grid::new(blocks, mapping.block_threads) };
    signature.call(header, &writer.text, grid)
}

/// Writes a kernel's values and stores as statements.
pub(super) struct Writer<'k> {
    kernel: &'k Kernel,
    pub facts: Analysis<'k>,
    mapping: Mapping,
    pub sizes: SizeNames,
    has_checks: bool,
    /// A value is an array if its lanes differ.
    lanes: Vec<Lanes>,
    skips: FxHashMap<Reg, Skip>,
    /// The dynamic shared memory that the statements so far need.
    shared_bytes: usize,
    pub text: String,
    depth: usize,
}

impl<'k> Writer<'k> {
    pub fn new(kernel: &'k Kernel, mapping: Mapping) -> Writer<'k> {
        Writer {
            kernel,
            facts: Analysis::new(kernel),
            lanes: Lanes::of(kernel, &mapping),
            skips: skips::find(kernel),
            shared_bytes: 0,
            mapping,
            sizes: SizeNames(kernel.size_arguments()),
            has_checks: kernel.can_fault(),
            text: String::new(),
            depth: 1,
        }
    }

    /// The dtype of each buffer, and whether it is written.
    pub fn pointers(&self) -> impl Iterator<Item = (DType, bool)> + use<'k> {
        let kernel = self.kernel;
        let is_written = |position: usize| kernel.stores.iter().any(|store| store.address.buffer == position);
        kernel.buffers.iter().enumerate().map(move |(position, &dtype)| (dtype, is_written(position)))
    }

    /// The declarations of all that the statements take from outside.
    pub fn parameters(&self) -> Vec<String> {
        let mut parameters = self.sizes.parameters(self.pointers());
        if self.has_checks {
            parameters.extend(["Fault* fault".into(), "i64 step".into()]);
        }
        parameters
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text += &format!("{}{}\n", "  ".repeat(self.depth), line.as_ref());
    }

    pub fn open(&mut self, header: &str) {
        self.line(format!("{header} {{").trim_start());
        self.depth += 1;
    }

    pub fn close(&mut self) {
        self.depth -= 1;
        self.line("}");
    }

    fn dtype(&self, value: Reg) -> DType {
        self.kernel.body[value.0].dtype
    }

    pub fn has_lanes(&self, value: Reg) -> bool {
        self.lanes[value.0].differ()
    }

    fn scans_as_a_team(&self) -> bool {
        self.mapping.team > 1 && self.mapping.spreads_a_row(self.kernel) && mapping::scans(self.kernel)
    }

    /// The value in lane `l`.
    pub fn lane(&self, value: Reg) -> String {
        format!("v{}{}", value.0, if self.has_lanes(value) { "[l]" } else { "" })
    }
}
