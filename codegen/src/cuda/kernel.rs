//! Writes a fused kernel as a CUDA function.
//!
//! A value that varies along the spread loop is an array with an element for each lane. Lanes past
//! the loop's end compute on anything, but never load, store, fault or join a reduction.

use tensmith_ir::{DType, Dim, ReduceOp};
use tensmith_schedule::kernel::{Address, Affine, Analysis, InstrKind, Reg, Store};
use tensmith_schedule::{BufferId, Kernel};

use super::mapping::{self, ACROSS_THREADS, Mapping};
use super::scalar::{self, type_name};
use super::signature::{Grid, Signature};
use super::{Call, SizeNames, div_ceil};

/// The most terms that one thread sums in `f32`, so that the error does not grow with a row's length.
const MAX_F32_TERMS: usize = 256;

/// The call that runs `kernel` on `buffers`.
pub(super) fn call(kernel: &Kernel, buffers: &[BufferId]) -> Call {
    let mapping = Mapping::of(kernel, &Analysis::new(kernel));
    let mut writer = Writer::new(kernel, mapping);
    writer.line("follow_last_launch();");
    let rows = writer.find_row();
    if mapping.is_resident {
        writer.single_pass();
    } else {
        writer.passes();
    }

    // These come in the kernel's own order, so they get the names that the writer used.
    let mut signature = Signature::default();
    for (&buffer, (dtype, is_written)) in buffers.iter().zip(writer.pointers()) {
        signature.buffer(buffer, dtype, is_written);
    }
    signature.sizes(&kernel.size_arguments());
    if kernel.can_fault() {
        signature.fault();
    }
    let block_threads = mapping.block_threads();
    let blocks = div_ceil(rows, block_threads / mapping.team);
    let header = if writer.scans_as_a_team() { "scan.cuh" } else { "lanes.cuh" };
    signature.call(header, &writer.text, Grid::new(blocks, block_threads))
}

/// Writes a kernel's values and stores as statements.
pub(super) struct Writer<'k> {
    kernel: &'k Kernel,
    pub facts: Analysis<'k>,
    mapping: Mapping,
    pub sizes: SizeNames,
    has_checks: bool,
    pub text: String,
    depth: usize,
}

impl<'k> Writer<'k> {
    pub fn new(kernel: &'k Kernel, mapping: Mapping) -> Writer<'k> {
        Writer {
            kernel,
            facts: Analysis::new(kernel),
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

    /// Sets the counters of the parallel loops, and gives the number of teams that there is work for.
    fn find_row(&mut self) -> Dim {
        let Mapping { spread, vector, chunks, team, across, .. } = self.mapping;
        let step = |axis: usize| match across {
            Some(across) if axis == across => ACROSS_THREADS,
            _ if axis == spread => vector,
            _ => 1,
        };
        let extents = &self.kernel.parallel;
        let counts: Vec<Dim> =
            extents.iter().enumerate().map(|(axis, &extent)| div_ceil(extent, step(axis))).collect();
        let neighbours = across.map_or(1, step);
        self.line(format!("using Lanes = Spread<{vector}, {chunks}, {team}, {neighbours}>;"));
        if self.scans_as_a_team() {
            self.line(format!("using Scan = Scanner<{vector}, {chunks}, {team}>;"));
        }
        let rows = Dim::product(&counts) * neighbours;
        let counter = if rows.as_const().is_some_and(|rows| rows < 1 << 31) { "u32" } else { "u64" };
        let sharers = team * neighbours;
        let within = if sharers == 1 { "threadIdx.x".into() } else { format!("threadIdx.x / {sharers}") };
        self.line(format!(
            "{counter} rest = {counter}(blockIdx.x) * {} + {within};",
            self.mapping.block_threads() / sharers
        ));
        for (axis, count) in counts.into_iter().enumerate().rev() {
            let (extent, step) = (self.sizes.of(extents[axis]), step(axis));
            let count = match count.as_const() {
                Some(count) => count.max(i64::from(axis > 0)).to_string(),
                None if step == 1 => extent.clone(),
                None => format!("({extent} + {}) / {step}", step - 1),
            };
            if axis == 0 {
                self.line(format!("if (rest >= {count}) return;"));
            }
            let digit = if axis == 0 { "i64(rest)".into() } else { format!("peel(rest, {count})") };
            let scale = if step == 1 { String::new() } else { format!(" * {step}") };
            if across == Some(axis) {
                self.line(format!("const i64 c{axis} = {digit}{scale} + threadIdx.x % {step};"));
                self.line(format!("if (c{axis} >= {extent}) return;"));
            } else {
                self.line(format!("const i64 c{axis} = {digit}{scale};"));
            }
        }
        if self.has_checks {
            self.line("bool ok = true;");
        }
        rows
    }

    /// Declares `left`: the points of the spread loop from this thread's first lane on.
    pub fn count_live_lanes(&mut self) {
        let Mapping { spread, vector, chunks, team, .. } = self.mapping;
        let extent = self.kernel.extents().nth(spread).expect("the spread loop is one of the kernel's");
        if extent.exact_div(vector * chunks * team).is_some() {
            self.line("constexpr i64 left = ALL;");
        } else {
            self.line(format!("const i64 left = {} - c{spread};", self.sizes.of(extent)));
        }
    }

    /// Computes each value once, for a row that the lanes hold whole.
    fn single_pass(&mut self) {
        if !self.kernel.serial.is_empty() {
            self.line(format!("const i64 c{} = Lanes::first();", self.mapping.spread));
        }
        self.count_live_lanes();
        for value in self.facts.needed(self.kernel.stores.iter().flat_map(Store::operands), &|_| false) {
            if let InstrKind::Reduce(op, term) = self.kernel.body[value.0].kind {
                self.start_total(value, op);
                self.accumulate(value, op, term);
                self.share_total(value, op);
            } else {
                self.compute(value);
            }
        }
        self.kernel.stores.iter().for_each(|store| self.store(store));
    }

    /// Loops over the row once for each round of reductions, and once more to store.
    fn passes(&mut self) {
        let kernel = self.kernel;
        for totals in self.facts.reductions() {
            let parts = |&value: &Reg| {
                if let InstrKind::Reduce(op, term) = kernel.body[value.0].kind {
                    Some((value, op, term))
                } else {
                    None
                }
            };
            let totals: Vec<_> = totals.iter().filter_map(parts).collect();
            totals.iter().for_each(|&(value, op, _)| self.start_total(value, op));
            self.pass(totals.iter().map(|&(.., term)| term).collect(), &|writer| {
                totals.iter().for_each(|&(value, op, term)| writer.accumulate(value, op, term));
            });
            totals.iter().for_each(|&(value, op, _)| self.share_total(value, op));
        }
        let (repeated, once): (Vec<&Store>, Vec<&Store>) =
            kernel.stores.iter().partition(|store| self.facts.repeats(store));
        let operands =
            |stores: &[&Store]| stores.iter().flat_map(|store| store.operands()).collect::<Vec<_>>();
        if !repeated.is_empty() {
            self.pass(operands(&repeated), &|writer| repeated.iter().for_each(|store| writer.store(store)));
        }
        self.needed_beside_totals(operands(&once)).into_iter().for_each(|value| self.compute(value));
        once.into_iter().for_each(|store| self.store(store));
    }

    fn needed_beside_totals(&self, roots: Vec<Reg>) -> Vec<Reg> {
        let is_total = |value: Reg| matches!(self.kernel.body[value.0].kind, InstrKind::Reduce(..));
        self.facts.needed(roots, &is_total).into_iter().filter(|&value| !is_total(value)).collect()
    }

    /// The serial loops around `roots` and `finish`. Nothing is hoisted, since the loops may be empty.
    fn pass(&mut self, roots: Vec<Reg>, finish: &dyn Fn(&mut Self)) {
        let (values, rank, spread) =
            (self.needed_beside_totals(roots), self.kernel.parallel.len(), self.mapping.spread);
        let scans = |&value: &Reg| {
            if let InstrKind::Scan(op, _) = self.kernel.body[value.0].kind { Some((value, op)) } else { None }
        };
        let scans: Vec<_> = values.iter().filter_map(scans).collect();
        let outer_depth = self.depth;
        if !scans.is_empty() {
            self.open("");
        }
        scans.into_iter().for_each(|(value, op)| self.start_scan(value, op));
        let extent = |writer: &Self, axis: usize| writer.sizes.of(writer.kernel.serial[axis - rank]);
        for axis in (rank..rank + self.kernel.serial.len()).filter(|&axis| axis != spread) {
            self.open(&format!("for (i64 c{axis} = 0; c{axis} < {}; c{axis}++)", extent(self, axis)));
        }
        let end = extent(self, spread);
        self.open(&if self.scans_as_a_team() {
            // Every member takes every step, even with no point of its own.
            let step = "Lanes::COUNT * Scan::MEMBERS";
            format!("for (i64 c{spread} = Lanes::first(); c{spread} - Lanes::first() < {end}; c{spread} += {step})")
        } else {
            format!("for (i64 c{spread} = Lanes::first(); c{spread} < {end}; c{spread} += Lanes::GAP)")
        });
        self.count_live_lanes();
        values.into_iter().for_each(|value| self.compute(value));
        finish(self);
        while self.depth > outer_depth {
            self.close();
        }
    }

    fn dtype(&self, value: Reg) -> DType {
        self.kernel.body[value.0].dtype
    }

    pub fn has_lanes(&self, value: Reg) -> bool {
        self.facts.varies(value).contains(self.mapping.spread)
            && (self.mapping.team > 1 || !matches!(self.kernel.body[value.0].kind, InstrKind::Scan(..)))
    }

    fn scans_as_a_team(&self) -> bool {
        self.mapping.team > 1 && mapping::scans(self.kernel)
    }

    /// The value in lane `l`.
    pub fn lane(&self, value: Reg) -> String {
        format!("v{}{}", value.0, if self.has_lanes(value) { "[l]" } else { "" })
    }

    /// Whether a thread adds so many terms that their sum, `wide{value}`, is kept in `f64`.
    fn sums_widely(&self, value: Reg, op: ReduceOp) -> bool {
        let terms = Dim::product(&self.kernel.serial).as_const();
        let is_long = terms.is_none_or(|terms| terms as usize / self.mapping.team > MAX_F32_TERMS);
        is_long && op == ReduceOp::Sum && self.dtype(value) == DType::F32
    }

    fn start_total(&mut self, value: Reg, op: ReduceOp) {
        let dtype = self.dtype(value);
        if self.sums_widely(value, op) {
            self.line(format!("f64 wide{} = {};", value.0, scalar::constant(op.identity(DType::F64))));
        }
        self.line(format!("{} v{} = {};", type_name(dtype), value.0, scalar::constant(op.identity(dtype))));
    }

    /// A team keeps the combination of its earlier steps in `carry{value}`.
    fn start_scan(&mut self, value: Reg, op: ReduceOp) {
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

    fn scan(&mut self, value: Reg, op: ReduceOp, term: Reg) {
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

    fn accumulate(&mut self, value: Reg, op: ReduceOp, term: Reg) {
        if self.sums_widely(value, op) {
            return self.line(format!("EACH_LIVE v{0} = f32(wide{0} += {1});", value.0, self.lane(term)));
        }
        let combined =
            scalar::binary(op.binary(), self.dtype(value), &format!("v{}", value.0), &self.lane(term));
        self.line(format!("EACH_LIVE v{} = {combined};", value.0));
    }

    fn share_total(&mut self, value: Reg, op: ReduceOp) {
        if self.mapping.team > 1 {
            let (name, combined) =
                (type_name(self.dtype(value)), scalar::binary(op.binary(), self.dtype(value), "a", "b"));
            self.line(format!(
                "v{0} = Lanes::reduce(v{0}, []({name} a, {name} b) {{ return {combined}; }});",
                value.0
            ));
        }
    }

    /// The value of `affine` in the first lane.
    fn first(&self, affine: &Affine) -> String {
        self.sizes.sum(
            affine.offset,
            affine.strides.iter().enumerate().map(|(axis, &stride)| (format!("c{axis}"), stride)),
        )
    }

    /// The value of `affine` in lane `l`.
    fn position(&self, affine: &Affine) -> String {
        match affine.strides[self.mapping.spread] {
            Dim::ZERO => self.first(affine),
            stride => format!(
                "{} + {}",
                self.first(affine),
                self.sizes.sum(Dim::ZERO, [("Lanes::at(l)".into(), stride)])
            ),
        }
    }

    fn element(&self, address: &Address) -> String {
        let indirect = address.indirect.map(|index| format!(" + {}", self.lane(index))).unwrap_or_default();
        format!("b{}[{}{indirect}]", address.buffer, self.position(&address.affine))
    }

    /// After a failed check, nothing is reached through an index.
    fn is_guarded(&self, address: &Address) -> bool {
        self.has_checks && address.indirect.is_some()
    }

    /// If the lanes are adjacent at `address`, the arguments that follow `load` or `store`.
    fn vectors(&self, address: &Address, value: Reg) -> Option<String> {
        let is_adjacent = address.affine.strides[self.mapping.spread] == Dim::ONE && self.mapping.vector > 1;
        (is_adjacent && !address.indirect.is_some_and(|index| self.has_lanes(index))).then(|| {
            let alignment = if address.indirect.is_none() && self.mapping.is_aligned(&address.affine) {
                "ALIGNED"
            } else {
                "ANYWHERE"
            };
            let indirect = address.indirect.map(|index| format!(" + v{}", index.0)).unwrap_or_default();
            let left = if self.is_guarded(address) { "ok ? left : 0" } else { "left" };
            format!(
                "<{alignment}>(v{}, b{} + ({}{indirect}), {left});",
                value.0,
                address.buffer,
                self.first(&address.affine)
            )
        })
    }

    pub fn compute(&mut self, value: Reg) {
        let (kernel, has_lanes) = (self.kernel, self.has_lanes(value));
        let (dtype, name) = (self.dtype(value), type_name(self.dtype(value)));
        let live = if has_lanes { "Lanes::at(l) < left" } else { "true" };
        if has_lanes {
            self.line(format!("{name} v{}[Lanes::COUNT];", value.0));
        }
        let expression = match kernel.body[value.0].kind {
            InstrKind::Const(number) => scalar::constant(number),
            InstrKind::Tile => "tile[l]".into(),
            InstrKind::Index(ref affine) => self.position(affine),
            InstrKind::Load(ref address) => {
                let loaded = match (self.vectors(address, value), self.is_guarded(address)) {
                    (Some(arguments), _) => {
                        self.line(format!("Lanes::load{arguments}"));
                        if dtype != DType::Bool {
                            return;
                        }
                        self.lane(value)
                    }
                    (None, true) => format!("ok && {live} ? {} : {name}()", self.element(address)),
                    (None, false) if has_lanes => format!("{live} ? {} : {name}()", self.element(address)),
                    (None, false) => self.element(address),
                };
                if dtype == DType::Bool { format!("({loaded}) != 0") } else { loaded }
            }
            InstrKind::Unary(op, x) => scalar::unary(op, dtype, &self.lane(x)),
            InstrKind::Binary(op, a, b) => scalar::binary(op, dtype, &self.lane(a), &self.lane(b)),
            InstrKind::Compare(op, a, b) => scalar::compare(op, &self.lane(a), &self.lane(b)),
            InstrKind::Select(condition, a, b) => {
                scalar::select(dtype, &self.lane(condition), &self.lane(a), &self.lane(b))
            }
            InstrKind::Cast(x)
                if has_lanes && self.has_lanes(x) && dtype.is_half() && self.dtype(x) == DType::F32 =>
            {
                return self.line(format!("Lanes::narrow_all(v{}, v{});", value.0, x.0));
            }
            InstrKind::Cast(x) => scalar::cast(self.dtype(x), dtype, &self.lane(x)),
            InstrKind::Bitcast(x) => format!("bitcast<{name}>({})", self.lane(x)),
            InstrKind::CheckedIndex { index, size } => {
                let size = self.sizes.of(size);
                let checked = format!("checked({}, {size}, ok, fault, step, {})", self.lane(index), value.0);
                if has_lanes { format!("{live} ? {checked} : 0") } else { checked }
            }
            InstrKind::CheckedDivisor(divisor) => {
                let checked =
                    format!("checked_divisor({}, ok, fault, step, {})", self.lane(divisor), value.0);
                if has_lanes { format!("{live} ? {checked} : {name}(1)") } else { checked }
            }
            InstrKind::Scan(op, term) => return self.scan(value, op, term),
            InstrKind::Reduce(..) => unreachable!("the passes compute the totals"),
        };
        self.line(if has_lanes {
            format!("EACH v{}[l] = {expression};", value.0)
        } else {
            format!("const {name} v{} = {expression};", value.0)
        });
    }

    pub fn store(&mut self, store: &Store) {
        let Store { ref address, value, combine } = *store;
        let is_in_lanes = self.kernel.serial.is_empty() || self.facts.repeats(store);
        if let Some(arguments) = self.vectors(address, value).filter(|_| combine.is_none()) {
            return self.line(format!("Lanes::store{arguments}"));
        }
        let element = self.element(address);
        let stored = combine.map_or_else(
            || self.lane(value),
            |op| {
                let (dtype, wide) = (self.dtype(value), self.dtype(value).widened());
                let old = if dtype == DType::Bool {
                    format!("u8({element} != 0)")
                } else {
                    scalar::cast(dtype, wide, &element)
                };
                scalar::cast(
                    wide,
                    dtype,
                    &scalar::binary(op.binary(), wide, &old, &scalar::cast(dtype, wide, &self.lane(value))),
                )
            },
        );
        let who = if is_in_lanes { "EACH_LIVE" } else { "if (Lanes::first() == 0)" };
        self.line(format!(
            "{who} {}{element} = {stored};",
            if self.is_guarded(address) { "if (ok) " } else { "" }
        ));
    }
}
