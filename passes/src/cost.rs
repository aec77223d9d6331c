//! Estimates run time in picoseconds, from a target's fixed figures and the real fusion plan.
//!
//! Invariant: costs are integers that depend on nothing but their arguments. They rank the forms of
//! one program; they do not predict a clock.

use rustc_hash::FxHashSet;
use tensmith_ir::{Arrange, Bindings, Constant, ConvSpec, Dim, Graph, Numerics, Op, Type, Value, View};
use tensmith_schedule::cost::{binary_lane_ops, picoseconds, typical_count, unary_lane_ops};
use tensmith_schedule::kernel::InstrKind;
use tensmith_schedule::{Action, Costs, DeviceId, Kernel, Need, Product, Query, Schedule, Step, Target};

use crate::contraction::{Place, product_of_types, row_major, unplaced};
use crate::decompose::{Freedoms, Placed, decompose};
use crate::fusion::{self, Class, Fusion, Group, Usage};

/// Work on weights alone delays the first run, and is shared among this many.
const RUNS_PER_PREPARE: u64 = 32;
/// Holding a weight in memory is charged as reading it once in this many runs.
const RUNS_PER_HOLDING: u64 = 4;
/// The simple instructions that a sort takes for each key.
const SORT_LANE_OPS: u64 = 400;

/// The cost of one run of `graph` on `target`, with its share of preparing and holding the weights.
pub(crate) fn estimate(graph: &Graph, target: &Target, sizes: &Bindings, freedoms: Freedoms) -> u64 {
    let Ok(placed) = decompose(graph, &|_| DeviceId::HOST, std::slice::from_ref(target), sizes, freedoms)
    else {
        return u64::MAX;
    };
    let plan = fusion::plan(&placed, Fusion::On);
    let model = Model::new(target, sizes, freedoms.numerics);
    let mut total = 0u64;
    let mut held = FxHashSet::default();
    for group in &plan.groups {
        let time = model.group(&placed, &plan.usage, group);
        if plan.usage[group.leader().0].constant {
            total = total.saturating_add(of_preparing(time, target));
            continue;
        }
        let loaded = group.loads.iter().map(|&(value, _)| value);
        let weights = loaded.filter(|&value| plan.usage[value.0].constant && held.insert(value));
        let holding: u64 = weights.map(|value| of_holding(&placed.graph[value].ty, target)).sum();
        total = total.saturating_add(time).saturating_add(holding);
    }
    total
}

/// Each run's share of a step that is done once. Its launch is nothing beside compiling it.
pub(crate) fn of_preparing(step_picoseconds: u64, target: &Target) -> u64 {
    step_picoseconds.saturating_sub(1000 * target.backend.costs().launch_ns) / RUNS_PER_PREPARE
}

/// What each run is charged for the memory of a constant that it reads.
pub(crate) fn of_holding(ty: &Type, target: &Target) -> u64 {
    if !is_weight(ty) {
        return 0;
    }
    let bytes = typical_count(ty.element_count(), &Bindings::new()) * ty.dtype.size_bytes() as u64;
    picoseconds(bytes, target.backend.costs().bytes_per_ns) / RUNS_PER_HOLDING
}

/// About how many bytes the weights of `graph`'s products take: those of the constants behind their right operands.
pub fn packed_bytes(graph: &Graph) -> u64 {
    let is_constant = graph.constant_values();
    let mut is_packed = vec![false; graph.len()];
    let mut bytes = 0u64;
    for position in (0..graph.len()).rev() {
        let node = &graph[Value(position)];
        let sources = match &node.op {
            Op::Constant(_) if is_packed[position] => {
                let count = typical_count(node.ty.element_count(), &Bindings::new());
                bytes = bytes.saturating_add(count.saturating_mul(node.ty.dtype.size_bytes() as u64));
                continue;
            }
            _ if is_packed[position] => &node.operands[..],
            Op::MatMul { .. } | Op::Conv(_) | Op::ConvTransposed(_) => &node.operands[1..],
            Op::AddMm { .. } | Op::BAddBmm { .. } => &node.operands[2..],
            _ => continue,
        };
        sources.iter().for_each(|source| is_packed[source.0] = is_constant[source.0]);
    }
    bytes
}

/// Whether a constant of this type is larger than a literal.
pub(crate) fn is_weight(ty: &Type) -> bool {
    ty.element_count().as_const().is_some_and(|count| count > Constant::LITERAL_LIMIT as i64)
}

/// The cost of `op` as a step of its own, with its operands and its result in memory.
pub fn of_op(op: &Op, operands: &[&Type], result: &Type, target: &Target, sizes: &Bindings) -> u64 {
    if matches!(Class::of(op), Class::Source | Class::Generated | Class::View) {
        return 0;
    }
    let model = Model::new(target, sizes, Numerics::default());
    let largest =
        operands.iter().chain([&result]).map(|ty| model.count(ty.element_count())).max().unwrap_or(0);
    let bytes = operands.iter().chain([&result]).map(|ty| model.bytes(ty)).sum();
    let product = match (op, operands) {
        (Op::ConvTransposed(spec), [x, weights]) => product_with_as_many_terms(spec, x, weights),
        _ => product_of_types(op, operands, result),
    };
    let main_loop = product.map_or(0, |product| model.main_loop(&product));
    model.step(bytes, largest * lane_ops(op)) + main_loop
}

/// The time of one step of `schedule`, unless it runs nested steps, as often as only a run can tell.
pub fn of_step(schedule: &Schedule, step: &Step, sizes: &Bindings, numerics: Numerics) -> Option<u64> {
    let model = Model::new(&schedule.targets[step.device.0], sizes, numerics);
    let kernels = step.action.launches().map(|launch| &schedule.kernels[launch.kernel.0]);
    let mut work = kernels.map(|kernel| model.kernel_lane_ops(kernel)).fold(0, u64::saturating_add);
    let mut main_loop = 0;
    match &step.action {
        Action::If(_) | Action::Loop(_) => return None,
        Action::Contraction(contraction) => main_loop = model.main_loop(&contraction.product),
        Action::ArgSort { keys, .. } => work = model.count(Dim::product(&keys.layout.shape)) * SORT_LANE_OPS,
        _ => {}
    }
    Some(model.step(model.count(schedule.work(step).bytes), work).saturating_add(main_loop))
}

/// A transposed convolution multiplies each pixel by every tap.
fn product_with_as_many_terms(spec: &ConvSpec, x: &Type, weights: &Type) -> Option<Product> {
    let (&depth, pixels) = x.shape.split_last()?;
    let rows = Dim::product(pixels);
    let columns = Dim::product(&weights.shape[1..]);
    let operands = [&Type::new(x.dtype, [rows, depth]), &Type::new(weights.dtype, [depth, columns])];
    product_of_types(&Op::MatMul { out: spec.out }, &operands, &Type::new(spec.out, [rows, columns]))
}

/// The part of [`of_op`] that stays however `op` is fused.
pub(crate) fn floor(op: &Op, operands: &[&Type], result: &Type, target: &Target, sizes: &Bindings) -> u64 {
    let read = match Class::of(op) {
        Class::Element => result,
        class if class == Class::Row || is_by_rows(op) => operands[0],
        _ => return of_op(op, operands, result, target, sizes),
    };
    let work = typical_count(read.element_count(), sizes) * lane_ops(op);
    picoseconds(work, target.backend.costs().lane_ops_per_ns)
}

/// Whether `op` is a composite that is taken apart into reductions along rows, and pointwise ops.
pub(crate) fn is_by_rows(op: &Op) -> bool {
    matches!(
        op,
        Op::Mean { .. }
            | Op::Softmax { .. }
            | Op::LogSoftmax { .. }
            | Op::LayerNorm { .. }
            | Op::RmsNorm { .. }
    )
}

/// About how many simple instructions `op` takes for each element.
pub(crate) fn lane_ops(op: &Op) -> u64 {
    match op {
        Op::Unary(op) => unary_lane_ops(*op),
        Op::Binary(op) => binary_lane_ops(*op),
        Op::Gather { .. } | Op::Scan { .. } | Op::Dequantize(_) => 4,
        Op::LayerNorm { .. } | Op::RmsNorm { .. } => 5,
        Op::Softmax { .. } | Op::LogSoftmax { .. } => 16,
        Op::ArgSort { .. } => SORT_LANE_OPS,
        Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Reduce { .. } | Op::Mean { .. } => 1,
        _ => 0,
    }
}

struct Model<'a> {
    target: &'a Target,
    costs: Costs,
    sizes: &'a Bindings,
    numerics: Numerics,
}

impl<'a> Model<'a> {
    fn new(target: &'a Target, sizes: &'a Bindings, numerics: Numerics) -> Model<'a> {
        Model { target, costs: target.backend.costs(), sizes, numerics }
    }

    fn count(&self, dim: Dim) -> u64 {
        typical_count(dim, self.sizes)
    }

    fn bytes(&self, ty: &Type) -> u64 {
        self.count(ty.element_count()) * ty.dtype.size_bytes() as u64
    }

    fn step(&self, bytes: u64, lane_ops: u64) -> u64 {
        let costs = self.costs;
        1000 * costs.launch_ns
            + picoseconds(bytes, costs.bytes_per_ns)
            + picoseconds(lane_ops, costs.lane_ops_per_ns)
    }

    fn kernel_lane_ops(&self, kernel: &Kernel) -> u64 {
        let each = kernel.body.iter().map(|instr| match instr.kind {
            InstrKind::Unary(op, _) => unary_lane_ops(op),
            InstrKind::Binary(op, ..) => binary_lane_ops(op),
            InstrKind::Const(_) | InstrKind::Load(_) | InstrKind::Tile => 0,
            _ => 1,
        });
        let points = kernel.extents().fold(Dim::ONE, |count, extent| count * extent);
        self.count(points).saturating_mul(each.sum())
    }

    fn group(&self, placed: &Placed<'_>, usage: &[Usage], group: &Group) -> u64 {
        let graph = &placed.graph;
        let mut loads = group.loads.clone();
        // A piece that was written in place is neither read nor written again.
        let in_place = |value: Value| usage[value.0].home.is_some_and(|(home, _)| home == group.leader());
        let placed_bytes: u64 =
            loads.iter().filter(|load| in_place(load.0)).map(|load| self.bytes(&graph[load.0].ty)).sum();
        loads.retain(|load| !in_place(load.0));
        loads.arrange_by_key(|load| load.0);
        let loaded = loads.chunk_by(|a, b| a.0 == b.0).map(|reads| {
            let ty = &graph[reads[0].0].ty;
            self.bytes(ty)
                .min(reads.iter().map(|read| self.count(read.1)).sum::<u64>() * ty.dtype.size_bytes() as u64)
        });
        let stored = group.members.iter().filter(|member| usage[member.value.0].stored);
        let stored: u64 = stored.map(|member| self.bytes(&graph[member.value].ty)).sum();
        let bytes = (loaded.sum::<u64>() + stored).saturating_sub(placed_bytes);
        let work =
            group.work.iter().map(|&(count, ops)| self.count(count) * ops).fold(0, u64::saturating_add);
        let call = self.contraction(placed, usage, group.leader());
        if bytes == 0 && placed_bytes > 0 { 0 } else { self.step(bytes, work) + call }
    }

    /// If `value` is a product: its main loop, and the copies that it needs first.
    fn contraction(&self, placed: &Placed<'_>, usage: &[Usage], value: Value) -> u64 {
        let Some(sources) = placed.sources.get(&value) else { return 0 };
        let graph = &placed.graph;
        let node = &graph[value];
        let copy = |ty: &Type| self.step(2 * self.bytes(ty), 0);
        let mut cost = 0;
        let mut locate = |operand: Value, need: Need| -> Place {
            let (base, view) = placed.under_view(operand);
            let is_constant = usage[base.0].constant;
            let fixed = view.filter(|view| !is_laid_out_freely(placed, base, view));
            let operand = match fixed.map(View::as_strided) {
                Some(Some(layer)) if is_constant || fixed.is_some_and(|view| need.is_met_by(view)) => {
                    unplaced(layer.clone())
                }
                Some(_) if !is_constant => {
                    cost += copy(&graph[operand].ty);
                    row_major(&graph[operand].ty.shape)
                }
                _ => row_major(&graph[operand].ty.shape),
            };
            (operand, is_constant)
        };
        let product = sources.product(&node.op, node.ty.dtype, &mut locate);
        cost += self.main_loop(&product);

        if let Some(score) = placed.attention(value).and_then(|attention| attention.score.as_ref()) {
            let each: u64 = score.inlined.iter().map(|&inlined| lane_ops(&graph[inlined].op)).sum();
            cost += picoseconds(self.count(product.score_count()) * each, self.costs.lane_ops_per_ns);
        }
        // A library that takes no epilogue adds its product to a copy of the bias.
        if matches!(node.op, Op::AddMm { beta, .. } | Op::BAddBmm { beta, .. } if beta.get() != 0.0) {
            cost += copy(&node.ty);
        }
        cost
    }

    fn main_loop(&self, product: &Product) -> u64 {
        /// A product that the back end refuses is a plain kernel, with a load or two for each multiply-add.
        const PLAIN_LANE_OPS: u64 = 4;
        let query = Query { product, epilogue: None, numerics: self.numerics, typical: self.sizes };
        query.picoseconds(&*self.target.backend).unwrap_or_else(|| {
            picoseconds(self.count(product.multiply_adds()) * PLAIN_LANE_OPS, self.costs.lane_ops_per_ns)
        })
    }
}

/// A computed value can be stored in whatever order the reader of all of it wants.
fn is_laid_out_freely(placed: &Placed<'_>, base: Value, view: &View) -> bool {
    let node = &placed.graph[base];
    Class::of(&node.op) != Class::Source && view.inverse(&node.ty.shape).is_some()
}

#[test]
fn only_the_constants_behind_right_operands_count_as_packed() {
    let program = "fn main(x: f32[4, 2], y: f32[2, 2]) {
      shared = f16([[1, 2], [3, 4]])
      bias = f32([5, 6])
      w = transpose(cast(shared, f32))
      return addmm(bias, x, w), x @ (y * bias), x @ w
    }";
    assert_eq!(packed_bytes(&tensmith_ir::text::parse(program).unwrap()), 8);
}
