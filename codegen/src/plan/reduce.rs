//! Plans kernels that have serial loops: one pass over them for each phase of reductions, and a last
//! one for the stores.
//!
//! Invariant: an `f32` sum adds a bounded number of elements before it continues in `f64`, or keeps what
//! each addition rounds off.

use tensmith_ir::{DType, ReduceOp};
use tensmith_schedule::kernel::{Address, InstrKind, Reg, Store};

use super::frame::{Frame, Span};
use super::lower::{Pass, Values, load_lanes, store_lanes};
use super::nest::{inside, sweep};
use super::{Direction, Range, Stmt, Total, Transpose, cost};
use crate::lane::{self, Op, Storage, Ty, Val};

/// A value that a later pass needs is kept, and not computed again, if it costs more than this.
const WORTH_KEEPING: u64 = 5;
/// The most values that are kept, and the longest row of a known length for which they are.
const MOST_KEPT: usize = 4;
const LONGEST_KEPT: i64 = 1 << 20;
/// How many columns have their totals in scratch memory at once.
const BLOCK_COLUMNS: usize = 1024;
/// How many elements of a column are summed in `f32` before their sum joins an `f64` total.
const SUM_STEPS: usize = 256;

/// How a reduction or scan of some dtype is held.
#[derive(Clone, Copy)]
struct Form {
    op: ReduceOp,
    dtype: DType,
    /// The dtype of the running total.
    total: DType,
}

impl Form {
    fn new(op: ReduceOp, dtype: DType) -> Form {
        let total = match dtype.widened() {
            DType::F32 if op == ReduceOp::Sum => DType::F64,
            DType::I8 | DType::I16 => DType::I32,
            DType::U8 | DType::U16 => DType::U32,
            other => other,
        };
        Form { op, dtype, total }
    }

    /// The form in which the total is no wider than a register of the dtype.
    fn short(self) -> Form {
        if self.dtype.is_float() { Form { total: self.dtype.widened(), ..self } } else { self }
    }

    fn initial<'p>(self, frame: &Frame<'p>) -> Val<'p> {
        lane::literal(frame.program, self.op.identity(self.dtype).cast(self.total))
    }

    fn widen(self, element: Val) -> Val {
        lane::cast(element, self.dtype, self.total)
    }

    fn finish(self, total: Val) -> Val {
        lane::cast(total, self.total, self.dtype)
    }

    fn combiner(self) -> lane::Bin {
        lane::combiner(self.op, self.dtype)
    }
}

/// The operation and the operand of a reduction.
fn reduction(frame: &Frame, value: Reg) -> (Form, Reg) {
    let instr = &frame.kernel.body[value.0];
    let InstrKind::Reduce(op, operand) = instr.kind else {
        unreachable!("the analysis lists only reductions")
    };
    (Form::new(op, instr.dtype), operand)
}

/// The stores that happen at each point of the serial loops, and those that happen once.
fn stores<'p>(frame: &Frame<'p>) -> (Vec<&'p Store>, Vec<&'p Store>) {
    frame.kernel.stores.iter().partition(|store| frame.facts.repeats(store))
}

/// `body`, if the serial loops have any points.
fn unless_empty(frame: &Frame, body: Vec<Stmt>) -> Vec<Stmt> {
    let steps = frame.serial_steps();
    match steps.as_const() {
        Some(0) => Vec::new(),
        Some(_) => body,
        None => vec![Stmt::If(steps.gt(0).id, body)],
    }
}

/// The serial loops but the last, and the last with its counter.
fn serial_nest<'p>(frame: &Frame<'p>) -> (Vec<Range>, Span<'p>, Val<'p>) {
    let mut loops = frame.serial_loops();
    let (last, counter) = loops.pop().expect("only kernels with serial loops are planned here");
    (loops.into_iter().map(|(span, counter)| span.counted_by(counter)).collect(), last, counter)
}

/// The columns of one row of the box, each with lanes along its last serial loop.
///
/// A few columns go through each pass together. The processor can then start on the next one while the
/// long chain of operations that ends a reduction is still running.
pub(super) fn along_rows<'p>(frame: &mut Frame<'p>) -> Vec<Stmt> {
    let (repeated, once) = stores(frame);
    let phases = frame.facts.reductions();
    let mut roots: Vec<Vec<Reg>> =
        phases.iter().map(|phase| phase.iter().map(|&value| reduction(frame, value).1).collect()).collect();
    roots.push(repeated.iter().flat_map(|store| store.operands()).collect());

    let mut at_hand: Values = vec![None; frame.kernel.body.len()];
    let mut kept = 0;
    let (groups, group) = frame.column_groups();
    let column = frame.counters[frame.kernel.parallel.len() - 1];
    let mut passes = Vec::new();
    let mut transposes = Vec::new();
    for (number, own_roots) in roots.iter().enumerate() {
        let mut totals = Vec::new();
        let mut new_total = |frame: &Frame<'p>, form: Form| {
            let result = frame.program.given(Ty::of(form.total));
            totals.push(Total { initial: form.initial(frame).id, result: result.id });
            result
        };
        let mut scan = |frame: &mut Frame<'p>, op, element, dtype| {
            let form = Form::new(op, dtype);
            let total = new_total(frame, form);
            form.finish(frame.program.node(
                Op::Scan(total.id, form.combiner()),
                total.ty(),
                &[form.widen(element)],
            ))
        };
        let mut pass = Pass::new(&at_hand);
        let (mut effects, mut results) = (Vec::new(), Vec::new());
        if let Some(phase) = phases.get(number) {
            pass.compute(frame, own_roots, &mut scan);
            for value in worth_keeping(frame, &at_hand, own_roots, &roots[number + 1..].concat())
                .into_iter()
                .take(MOST_KEPT - kept)
            {
                let storage = Storage::Whole(pass.value(value).ty());
                let row = frame.kept_row(storage, column - group.start);
                effects.push(store_lanes(storage, row, pass.value(value)));
                at_hand[value.0] = Some(load_lanes(storage, row));
                kept += 1;
            }
            for &value in phase {
                let (form, operand) = reduction(frame, value);
                let (total, element) = (new_total(frame, form), form.short().widen(pass.value(operand)));
                effects.push(frame.program.node(
                    Op::Fold(total.id, form.combiner()),
                    element.ty(),
                    &[element],
                ));
                let (result, storage) = (form.finish(total), Storage::Whole(Ty::of(form.dtype)));
                let place = frame.strip(storage, group, 1) + column * storage.bytes() as i64;
                results.push(frame.program.node(Op::StoreAt(storage), result.ty(), &[place, result]).id);
                at_hand[value.0] = Some(frame.program.node(Op::LoadAt(storage), result.ty(), &[place]));
            }
        } else {
            let (turned, plain): (Vec<&Store>, Vec<&Store>) =
                repeated.iter().partition(|store| cost::is_turned(frame.kernel, store, frame.lane_loop));
            let roots: Vec<Reg> = turned.iter().map(|store| store.value).collect();
            pass.compute(frame, &roots, &mut scan);
            effects = pass.stores(frame, &plain, &mut scan);
            for store in turned {
                let (effect, transpose) = through_tile(frame, store, pass.value(store.value), group);
                effects.push(effect);
                transposes.push(Stmt::Transpose(transpose));
            }
        }
        passes.push((totals, effects, results));
    }

    let (outer, lanes, _) = serial_nest(frame);
    let last_stores = Pass::new(&at_hand).stores(frame, &once, &mut |_, _, element, _| element);
    passes[phases.len()].2.extend(last_stores.iter().map(|store| store.id));
    let mut body = Vec::new();
    for (totals, effects, results) in passes {
        let swept = sweep(frame, &outer, lanes, &effects);
        let swept = if swept.is_empty() { swept } else { unless_empty(frame, swept) };
        body.push(Stmt::Loop(
            group.counted_by(column),
            vec![Stmt::Accumulate(totals, swept), Stmt::Effects(results)],
        ));
    }
    if !transposes.is_empty() {
        body.extend(unless_empty(frame, transposes));
    }
    inside([groups], body)
}

/// A store of `value` to scratch memory, and the copy from there that does `store` for a whole group of columns.
fn through_tile<'p>(
    frame: &mut Frame<'p>,
    store: &Store,
    value: Val<'p>,
    group: Span<'p>,
) -> (Val<'p>, Transpose) {
    let Address { buffer, affine, .. } = &store.address;
    let storage = Storage::Whole(value.ty());
    let size = storage.bytes() as i64;
    let last_parallel = frame.kernel.parallel.len() - 1;
    let tile = frame.kept_row(storage, frame.program.index(0));
    let pitch = frame.padded_steps() * size;
    let mut corner = frame.counters.clone();
    corner.splice(last_parallel.., [group.start, frame.program.index(0)]);
    let transpose = Transpose {
        direction: Direction::Out,
        storage,
        from: tile.id,
        from_stride: pitch.id,
        to: frame.linear(frame.buffer(*buffer), storage.bytes(), affine, &corner).id,
        to_stride: (frame.dim(affine.strides[frame.lane_loop]) * size).id,
        rows: (group.end - group.start).id,
        columns: frame.serial_steps().id,
    };
    (store_lanes(storage, tile + (frame.counters[last_parallel] - group.start) * pitch, value), transpose)
}

/// The values that a pass with `roots` should leave in scratch memory for the passes with `later` roots.
fn worth_keeping(frame: &Frame, at_hand: &Values, roots: &[Reg], later: &[Reg]) -> Vec<Reg> {
    if frame.serial_steps().as_const().is_some_and(|steps| steps > LONGEST_KEPT) {
        return Vec::new();
    }
    let (facts, body) = (frame.facts, &frame.kernel.body);
    // What each value that this pass has for every lane would cost to compute again.
    let mut costs: Vec<Option<u64>> = vec![None; body.len()];
    for value in facts.needed(roots.iter().copied(), &|value| at_hand[value.0].is_some()) {
        if facts.varies(value).contains(frame.lane_loop) {
            let operands = body[value.0].kind.operands().into_iter().filter_map(|operand| costs[operand.0]);
            let again =
                operands.fold(cost::of_instr(&body[value.0], facts, frame.lane_loop), u64::saturating_add);
            costs[value.0] = Some(if at_hand[value.0].is_some() { 1 } else { again });
        }
    }
    let is_reduction = |value: Reg| matches!(body[value.0].kind, InstrKind::Reduce(..));
    let wanted =
        facts.needed(later.iter().copied(), &|value| costs[value.0].is_some() || is_reduction(value));
    wanted.into_iter().filter(|value| costs[value.0].is_some_and(|cost| cost > WORTH_KEEPING)).collect()
}

/// One row of the box, with lanes along its columns and their totals in strips.
pub(super) fn across_rows<'p>(frame: &mut Frame<'p>) -> Vec<Stmt> {
    let (repeated, once) = stores(frame);
    let (blocks, lanes) = frame.columns().blocks(BLOCK_COLUMNS);
    let is_long = frame.serial_steps().as_const().is_none_or(|steps| steps > SUM_STEPS as i64);
    let mut at_hand: Values = vec![None; frame.kernel.body.len()];
    let mut block = Vec::new();
    for phase in frame.facts.reductions() {
        let mut strips = Strips::new(lanes);
        let mut pass = Pass::new(&at_hand);
        for value in phase {
            let (form, operand) = reduction(frame, value);
            pass.compute(frame, &[operand], &mut |frame, op, element, dtype| {
                strips.scan(frame, op, element, dtype)
            });
            at_hand[value.0] =
                Some(strips.reduce(frame, if is_long { form } else { form.short() }, pass.value(operand)));
        }
        block.extend(strips.into_pass(frame));
    }
    if !repeated.is_empty() {
        let mut strips = Strips::new(lanes);
        let effects = Pass::new(&at_hand).stores(frame, &repeated, &mut |frame, op, element, dtype| {
            strips.scan(frame, op, element, dtype)
        });
        strips.each_step.extend(effects);
        block.extend(strips.into_pass(frame));
    }
    let effects = Pass::new(&at_hand).stores(frame, &once, &mut |_, _, element, _| element);
    block.extend(sweep(frame, &[], lanes, &effects));
    inside(blocks, block)
}

/// The totals of one pass across rows, as the stores that maintain them.
struct Strips<'p> {
    lanes: Span<'p>,
    at_start: Vec<Val<'p>>,
    each_step: Vec<Val<'p>>,
    /// After each [`SUM_STEPS`] steps, and at the end.
    each_block: Vec<Val<'p>>,
}

impl<'p> Strips<'p> {
    fn new(lanes: Span<'p>) -> Strips<'p> {
        Strips { lanes, at_start: Vec::new(), each_step: Vec::new(), each_block: Vec::new() }
    }

    /// A new strip of totals: its form in memory, and its base.
    fn start(&mut self, frame: &mut Frame<'p>, form: Form) -> (Storage, Val<'p>) {
        let storage = Storage::Whole(Ty::of(form.total));
        let base = frame.strip(storage, self.lanes, 1);
        self.at_start.push(store_lanes(storage, base, form.initial(frame)));
        (storage, base)
    }

    /// Folds `element` into a new strip at each step, and gives the strip and the total so far.
    fn fold(&mut self, frame: &mut Frame<'p>, form: Form, element: Val<'p>) -> (Storage, Val<'p>, Val<'p>) {
        let (storage, base) = self.start(frame, form);
        let total = load_lanes(storage, base).bin(form.combiner(), form.widen(element));
        self.each_step.push(store_lanes(storage, base, total));
        (storage, base, total)
    }

    fn scan(&mut self, frame: &mut Frame<'p>, op: ReduceOp, element: Val<'p>, dtype: DType) -> Val<'p> {
        let form = Form::new(op, dtype);
        if (op, dtype) != (ReduceOp::Sum, DType::F32) {
            return form.finish(self.fold(frame, form, element).2);
        }
        // Two `f32` are nearly as precise as one `f64`, and fit vectors. This is Knuth's exact sum.
        let (storage, base, total) = self.fold(frame, form.short(), element);
        let before = load_lanes(storage, base);
        let taken = total - before;
        let lost = (before - (total - taken)) + (element - taken);
        let is_finite = lost.abs().lt(f64::INFINITY);
        total + self.fold(frame, form.short(), is_finite.select(lost, element.of(0.0))).2
    }

    /// The result of a reduction, for later passes.
    fn reduce(&mut self, frame: &mut Frame<'p>, form: Form, element: Val<'p>) -> Val<'p> {
        let short = form.short();
        let (storage, base, _) = self.fold(frame, short, element);
        let partial = load_lanes(storage, base);
        if short.total == form.total {
            return form.finish(partial);
        }
        let (long_storage, long_base) = self.start(frame, form);
        let total = load_lanes(long_storage, long_base);
        self.each_block.push(store_lanes(
            long_storage,
            long_base,
            total + lane::cast(partial, short.total, form.total),
        ));
        self.each_block.push(store_lanes(storage, base, short.initial(frame)));
        form.finish(total)
    }

    fn into_pass(self, frame: &mut Frame<'p>) -> Vec<Stmt> {
        let (mut outer, last, counter) = serial_nest(frame);
        let steps = if self.each_block.is_empty() {
            outer.push(last.counted_by(counter));
            sweep(frame, &outer, self.lanes, &self.each_step)
        } else {
            let (blocks, steps) = last.blocks(SUM_STEPS);
            let mut block = sweep(frame, &[steps.counted_by(counter)], self.lanes, &self.each_step);
            block.extend(sweep(frame, &[], self.lanes, &self.each_block));
            inside(outer.into_iter().chain(blocks), block)
        };
        let mut pass = sweep(frame, &[], self.lanes, &self.at_start);
        pass.extend(unless_empty(frame, steps));
        pass
    }
}
