//! Writes a contraction's epilogue or score kernel as a local struct, which a main loop takes as a parameter.
//!
//! A fragment works on one vector: `Lanes::COUNT` adjacent points. It comes in two halves, so that a main
//! loop can start the loads of several vectors before it waits for the first:
//!
//! ```text
//! const auto loaded = epilogue.load(row, column);
//! epilogue.finish(row, column, sums, loaded);              // f32 sums[Lanes::COUNT]
//!
//! const auto loaded = score.load(batch.., query, key);
//! score.finish(batch.., query, key, scores, loaded);       // replaces the scores
//! ```
//!
//! Invariant: the caller gives only vectors that start inside the loops, at a multiple of their length.
//! The fragment itself leaves out the lanes past the end. `load` has no effect, so it may be repeated.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::kernel::{InstrKind, Reg, Store};
use tensmith_schedule::{Kernel, Launch};

use super::kernel::Writer;
use super::mapping::Mapping;
use super::scalar::type_name;
use super::signature::Signature;

/// The direction in which the lanes of an epilogue's vector lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Along {
    /// Adjacent columns of one row.
    Columns,
    /// Adjacent rows of one column. The length must divide the extent of the last loop over rows.
    Rows,
}

/// Declares `epilogue`, of the type `Epilogue`. Its `row` counts the result's rows through the whole batch.
pub(super) fn epilogue(
    signature: &mut Signature,
    kernel: &Kernel,
    launch: &Launch,
    along: Along,
    lanes: usize,
) -> String {
    epilogue_on(DType::F32, signature, kernel, launch, along, lanes)
}

/// The same for a kernel whose tile is of `dtype`.
pub(super) fn epilogue_on(
    dtype: DType,
    signature: &mut Signature,
    kernel: &Kernel,
    launch: &Launch,
    along: Along,
    lanes: usize,
) -> String {
    let mut fragment = Fragment::of_result("Epilogue", kernel, along, lanes);
    let roots: Vec<Reg> = kernel.stores.iter().flat_map(Store::operands).collect();
    fragment.halves(roots, &format!("const {}", type_name(dtype)));
    kernel.stores.iter().for_each(|store| fragment.writer.store(store));
    fragment.close("epilogue", signature, launch)
}

/// Declares `head`, of the type `Head`. It replaces the sums in two adjacent columns by an epilogue's `value`.
pub(super) fn head(signature: &mut Signature, kernel: &Kernel, launch: &Launch, value: Reg) -> String {
    let mut fragment = Fragment::of_result("Head", kernel, Along::Columns, 2);
    fragment.replace_tile(value);
    fragment.close("head", signature, launch)
}

/// Declares `score`, of the type `Score`. It takes a counter for each loop, and its lanes are adjacent keys.
pub(super) fn score(signature: &mut Signature, kernel: &Kernel, launch: &Launch, lanes: usize) -> String {
    let rank = kernel.parallel.len();
    let mut fragment = Fragment::open("Score", kernel, rank - 1, lanes);
    let counters: Vec<String> = (0..rank).map(|axis| format!("i64 c{axis}")).collect();
    fragment.coordinates = counters.join(", ");
    fragment.replace_tile(Reg(kernel.body.len() - 1));
    fragment.close("score", signature, launch)
}

struct Fragment<'k> {
    kernel: &'k Kernel,
    writer: Writer<'k>,
    /// The parameters that say where a vector is.
    coordinates: String,
    /// The lines that work out the other counters from them.
    counters: Vec<String>,
}

impl<'k> Fragment<'k> {
    /// Starts the struct. Its members are the kernel's arguments, under the kernel's own names for them.
    fn open(name: &str, kernel: &'k Kernel, spread: usize, lanes: usize) -> Fragment<'k> {
        let mapping = Mapping::of_vectors(spread, lanes);
        let mut writer = Writer::new(kernel, mapping);
        writer.open(&format!("struct {name}"));
        writer.line(format!("using Lanes = Spread<{lanes}, 1, 1>;"));
        writer.line(format!("{};", writer.parameters().join("; ")));
        Fragment { kernel, writer, coordinates: String::new(), counters: Vec::new() }
    }

    /// Starts one whose vectors are given by a row of the result and a column.
    fn of_result(name: &str, kernel: &'k Kernel, along: Along, lanes: usize) -> Fragment<'k> {
        let columns = kernel.parallel.len() - 1;
        let spread = if along == Along::Rows { columns - 1 } else { columns };
        let rows = Dim::product(&kernel.parallel[..columns]);
        let counter = if rows.as_const().is_some_and(|rows| rows < 1 << 31) { "u32" } else { "u64" };

        let mut fragment = Fragment::open(name, kernel, spread, lanes);
        fragment.writer.line(format!("enum {{ ALONG_ROWS = {} }};", along == Along::Rows));
        fragment.coordinates = format!("{counter} row, i64 c{columns}");
        for axis in (1..columns).rev() {
            let extent = match kernel.parallel[axis] {
                Dim::ZERO => Dim::ONE,
                extent => extent,
            };
            fragment
                .counters
                .push(format!("const i64 c{axis} = peel(row, {});", fragment.writer.sizes.of(extent)));
        }
        if columns > 0 {
            fragment.counters.push("const i64 c0 = row;".into());
        }
        fragment
    }

    fn replace_tile(&mut self, result: Reg) {
        self.halves(vec![result], "f32");
        self.writer.line(format!("EACH tile[l] = {};", self.writer.lane(result)));
    }

    /// Writes `load`, and `finish` as far as the values of `roots`.
    fn halves(&mut self, roots: Vec<Reg>, tile_type: &str) {
        let body = &self.kernel.body;
        let values = self.writer.facts.needed(roots, &|_| false);
        let is_early = |value: &Reg| matches!(&body[value.0].kind, InstrKind::Load(address) if address.indirect.is_none());
        let (early, late): (Vec<Reg>, Vec<Reg>) = values.into_iter().partition(is_early);

        let mut members = String::new();
        for &value in &early {
            let lanes = if self.writer.has_lanes(value) { "[Lanes::COUNT]" } else { "" };
            members += &format!(" {} v{}{lanes};", type_name(body[value.0].dtype), value.0);
        }
        self.writer.line(format!("struct Loaded {{{members} }};"));

        self.open_half(&format!("INLINE Loaded load({}) const", self.coordinates));
        self.writer.line("Loaded loaded;");
        for &value in &early {
            self.writer.compute(value);
            let each = if self.writer.has_lanes(value) { "EACH " } else { "" };
            self.writer.line(format!("{each}loaded.{0} = {0};", self.writer.lane(value)));
        }
        self.writer.line("return loaded;");
        self.writer.close();

        self.open_half(&format!(
            "INLINE void finish({}, {tile_type} (&tile)[Lanes::COUNT], const Loaded& loaded) const",
            self.coordinates
        ));
        if self.kernel.can_fault() {
            self.writer.line("bool ok = true;");
        }
        for value in early {
            self.writer.line(format!("const auto& v{0} = loaded.v{0};", value.0));
        }
        late.into_iter().for_each(|value| self.writer.compute(value));
    }

    fn open_half(&mut self, header: &str) {
        self.writer.open(header);
        self.counters.iter().for_each(|line| self.writer.line(line));
        self.writer.count_live_lanes(None);
    }

    /// Ends the struct, and declares the one object of it.
    fn close(mut self, name: &str, signature: &mut Signature, launch: &Launch) -> String {
        self.writer.close();
        let mut arguments = Vec::new();
        for (&buffer, (dtype, is_written)) in launch.buffers.iter().zip(self.writer.pointers()) {
            arguments.push(signature.buffer(buffer, dtype, is_written));
        }
        arguments.extend(self.kernel.size_arguments().into_iter().map(|size| signature.size(size)));
        if self.kernel.can_fault() {
            arguments.push(signature.fault().into());
        }
        format!("{}  }} const {name}{{{}}};\n", self.writer.text, arguments.join(", "))
    }
}
