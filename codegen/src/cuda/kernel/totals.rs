//! Writes the statements for a kernel's reductions and scans.

use tensmith_ir::{DType, Dim, ReduceOp};
use tensmith_schedule::kernel::Reg;

use super::Writer;
use crate::cuda::scalar::{self, type_name};

/// The most terms that one thread sums in `f32`, so that the error does not grow with a row's length.
const MAX_F32_TERMS: usize = 256;

impl Writer<'_> {
    /// Whether a thread adds so many terms that their sum, `wide{value}`, is kept in `f64`.
    fn sums_widely(&self, value: Reg, op: ReduceOp) -> bool {
        let terms = Dim::product(&self.kernel.serial).as_const();
        let is_long = terms.is_none_or(|terms| terms as usize / self.row_threads() > MAX_F32_TERMS);
        is_long && op == ReduceOp::Sum && self.dtype(value) == DType::F32
    }

    /// The threads that share out the points of the serial loops.
    pub(super) fn row_threads(&self) -> usize {
        self.mapping.sharers * if self.mapping.spreads_a_row(self.kernel) { self.mapping.team } else { 1 }
    }

    /// What goes before a statement on each lane of `value`, and after the name of one.
    fn for_lanes(&self, value: Reg) -> (&'static str, &'static str) {
        if self.has_lanes(value) { ("EACH ", "[l]") } else { ("", "") }
    }

    pub(super) fn start_total(&mut self, value: Reg, op: ReduceOp) {
        let wide = self.sums_widely(value, op).then_some(("wide", DType::F64));
        for (prefix, dtype) in wide.into_iter().chain([("v", self.dtype(value))]) {
            let (name, identity) = (format!("{prefix}{}", value.0), scalar::constant(op.identity(dtype)));
            if self.has_lanes(value) {
                self.line(format!("{} {name}[Lanes::COUNT];", type_name(dtype)));
                self.line(format!("EACH {name}[l] = {identity};"));
            } else {
                self.line(format!("{} {name} = {identity};", type_name(dtype)));
            }
        }
    }

    pub(super) fn accumulate(&mut self, value: Reg, op: ReduceOp, term: Reg) {
        let total = self.lane(value);
        let combined = scalar::binary(op.binary(), self.dtype(value), &total, &self.lane(term));
        self.line(format!("EACH_LIVE {total} = {combined};"));
        // A conversion is slow, so a thread's lanes are first added up as they are.
        if self.sums_widely(value, op) {
            let (each, lane) = self.for_lanes(value);
            let identity = scalar::constant(op.identity(DType::F32));
            self.line(format!("{each}wide{}{lane} += {total}, {total} = {identity};", value.0));
        }
    }

    /// Gives every thread of a row the row's total.
    pub(super) fn share_total(&mut self, value: Reg, op: ReduceOp) {
        if self.sums_widely(value, op) {
            let (each, lane) = self.for_lanes(value);
            self.line(format!("{each}v{0}{lane} = f32(wide{0}{lane});", value.0));
        }
        let (dtype, threads) = (self.dtype(value), self.row_threads());
        let combined = scalar::binary(op.binary(), dtype, "a", "b");
        let combine = format!("[]({0} a, {0} b) {{ return {combined}; }}", type_name(dtype));
        if threads > 1 && self.has_lanes(value) {
            let rows = self.mapping.block_teams() / threads;
            let bytes = rows * (threads + 1) * self.mapping.width() * dtype.size_bytes();
            self.shared_bytes = self.shared_bytes.max(bytes);
            self.line(format!("reduce_teams<Lanes, {threads}>(v{}, {combine});", value.0));
        } else if threads > 1 {
            self.line(format!("v{0} = reduce_threads<{threads}>(v{0}, {combine});", value.0));
        }
    }

    /// A team keeps the combination of its earlier steps in `carry{value}`.
    pub(super) fn start_scan(&mut self, value: Reg, op: ReduceOp) {
        if !self.scans_as_a_team() {
            return self.start_total(value, op);
        }
        let dtype = if self.sums_widely(value, op) { DType::F64 } else { self.dtype(value) };
        self.line(format!(
            "{} carry{} = {};",
            type_name(dtype),
            value.0,
            scalar::constant(op.identity(dtype))
        ));
    }

    pub(super) fn scan(&mut self, value: Reg, op: ReduceOp, term: Reg) {
        if !self.scans_as_a_team() && self.sums_widely(value, op) {
            let (_, lane) = self.for_lanes(value);
            return self.line(format!(
                "EACH_LIVE v{0}{lane} = f32(wide{0}{lane} += {1});",
                value.0,
                self.lane(term)
            ));
        }
        if !self.scans_as_a_team() {
            return self.accumulate(value, op, term);
        }
        let dtype = self.dtype(value);
        let name = type_name(dtype);
        let identity = scalar::constant(op.identity(dtype));
        self.line(format!("EACH v{}[l] = Lanes::at(l) < left ? {} : {identity};", value.0, self.lane(term)));
        let function = if op == ReduceOp::Prod && dtype.is_float() { "scan_product" } else { "scan" };
        let combined = scalar::binary(op.binary(), dtype, "a", "b");
        self.line(format!(
            "Scan::{function}(v{0}, carry{0}, {identity}, []({name} a, {name} b) {{ return {combined}; }});",
            value.0
        ));
    }
}
