//! Gives stored values their buffers and layouts.
//!
//! A producer proposes the layout that suits its loops, so channels-last data stays channels-last
//! through a whole network. That is overruled only where a reader would otherwise need a copy, or divisions.

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{Dim, Op, Value, View};
use tensmith_schedule::{Buffer, BufferId, DeviceId, Need, Operand, Role};

use crate::axis_order::layout_like;
use crate::decompose::Placed;
use crate::fusion::{Class, Piece, Usage, pieces};

/// A GPU's tensor cores are fed in aligned pieces of this size.
const WIDEST_ACCESS_BYTES: usize = 16;
/// A gap adds little to a row of this size.
const LONG_ROW_BYTES: usize = 128;

/// Where a value's elements are.
#[derive(Clone, Debug)]
pub(super) struct Storage {
    pub buffer: BufferId,
    /// From the value's indices to positions in the buffer.
    pub layout: View,
}

impl Storage {
    /// For a layout that meets at least [`Need::Strided`].
    pub fn operand(&self) -> Operand {
        Operand { buffer: self.buffer, layout: self.layout.top().clone() }
    }
}

pub(super) struct Memory<'a> {
    pub buffers: Vec<Buffer>,
    placed: &'a Placed<'a>,
    usage: &'a [Usage],
    stored: Vec<Option<Storage>>,
    /// For each value, what its readers need, each through its view.
    needs: FxHashMap<Value, Vec<(Option<&'a View>, Need)>>,
    /// For each concat, the views that it is read through.
    views: FxHashMap<Value, Vec<&'a View>>,
    /// Those of each concat or pad that has had an operand placed in it.
    pieces: FxHashMap<Value, Vec<Piece>>,
    outputs: FxHashMap<Value, usize>,
    /// These are row-major, as the states are, so that they can be computed in place.
    new_states: FxHashSet<Value>,
}

impl<'a> Memory<'a> {
    pub fn new(placed: &'a Placed<'a>, usage: &'a [Usage]) -> Memory<'a> {
        let graph = &placed.graph;
        let outputs = graph
            .outputs
            .iter()
            .enumerate()
            .map(|(at, output)| (placed.under_view(output.value).0, at))
            .collect();
        let mut memory = Memory {
            buffers: Vec::new(),
            placed,
            usage,
            stored: vec![None; graph.len()],
            needs: FxHashMap::default(),
            views: FxHashMap::default(),
            pieces: FxHashMap::default(),
            outputs,
            new_states: graph.updates.iter().map(|&(_, next)| placed.under_view(next).0).collect(),
        };
        for (position, (input, &value)) in graph.signature().zip(&graph.inputs).enumerate() {
            let (layout, is_state) = (input.layout(), graph.updates.iter().any(|&(state, _)| state == value));
            let len = match input.strides {
                None => input.ty.element_count(),
                Some(_) => (layout.top().reach().1 + 1) * input.ty.element_count().minimum(1),
            };
            let next = graph.updates.iter().find(|&&(state, _)| state == value).map(|&(_, next)| next);
            let device = next.map_or(DeviceId::HOST, |next| placed.devices[placed.under_view(next).0.0]);
            let role = if is_state { Role::State(position) } else { Role::Input(position) };
            let buffer = memory.add(Buffer { dtype: input.ty.dtype, len, device, role });
            memory.stored[value.0] = Some(Storage { buffer, layout });
        }
        for (value, node) in graph.nodes().filter(|(value, _)| usage[value.0].uses > 0) {
            if let Op::Constant(constant) = &node.op {
                memory.stored[value.0] = Some(memory.allocate(value, Role::Weight(constant.clone())));
            }
            for (base, view) in placed.reads(value).iter().map(|&operand| placed.under_view(operand)) {
                if matches!(graph[base].op, Op::Concat { .. }) {
                    memory.views.entry(base).or_default().extend(view);
                }
            }
            for (operand, need) in placed.needs(value).filter(|&(_, need)| need != Need::Nothing) {
                let (base, view) = placed.under_view(operand);
                memory.needs.entry(base).or_default().push((view, need));
            }
        }
        memory
    }

    /// Where a stored value, or a view of one, is.
    pub fn of(&self, value: Value) -> Storage {
        let (base, view) = self.placed.under_view(value);
        let Storage { buffer, layout } =
            self.stored[base.0].as_ref().expect("a producer is lowered before its readers");
        Storage { buffer: *buffer, layout: view.map_or_else(|| layout.clone(), |view| layout.then(view)) }
    }

    pub fn meets(&self, storage: &Storage, need: Need) -> bool {
        let fills = || self.buffers[storage.buffer.0].len == Dim::product(storage.layout.shape());
        need.is_met_by(&storage.layout) && (need != Need::Whole || fills())
    }

    /// Gives `value` its storage, unless it has some. Its producer would like the dense layout
    /// `natural`, and has a `need` of its own.
    pub fn place(&mut self, value: Value, natural: View, need: Need) -> Storage {
        if let Some(storage) = &self.stored[value.0] {
            return storage.clone();
        }
        let storage = match (self.outputs.get(&value), self.usage[value.0].home) {
            (Some(&position), _) => self.allocate(value, Role::Output(position)),
            (None, Some((home, position))) => self.place_in(value, &natural, home, position),
            (None, None) => {
                let storage = Storage { layout: self.choose(value, natural, need), ..self.temporary(value) };
                self.with_aligned_rows(value, storage, need)
            }
        };
        self.alias(value, storage.clone());
        storage
    }

    pub fn alias(&mut self, value: Value, storage: Storage) {
        self.stored[value.0] = Some(storage);
    }

    /// A new row-major buffer for the elements of `value`.
    pub fn temporary(&mut self, value: Value) -> Storage {
        self.allocate(value, if self.usage[value.0].constant { Role::Prepared } else { Role::Workspace })
    }

    fn place_in(&mut self, value: Value, natural: &View, home: Value, position: usize) -> Storage {
        let graph = &self.placed.graph;
        let piece = self.pieces.entry(home).or_insert_with(|| pieces(graph, home))[position].clone();
        let view = self.placed.under_view(piece.operand).1;
        let as_piece = view.map_or_else(|| natural.clone(), |view| natural.then(view));
        let whole = self.place(home, layout_like(&graph[home].ty.shape, &as_piece), Need::Strided);
        let layout = whole.layout.then(&piece.destination);
        let back = view.and_then(|view| view.inverse(&graph[value].ty.shape));
        Storage { layout: back.map_or_else(|| layout.clone(), |back| layout.then(&back)), ..whole }
    }

    /// The first layout that the most readers can use as it is.
    fn choose(&self, value: Value, natural: View, need: Need) -> View {
        let shape = &self.placed.graph[value].ty.shape;
        if self.new_states.contains(&value) {
            return View::contiguous(shape);
        }
        let needs = self.needs.get(&value).map_or(&[][..], Vec::as_slice);
        let views = self.views.get(&value).map_or(&[][..], Vec::as_slice);
        let unmet = |layout: &View| {
            let is_met = |(view, need): &&(Option<&View>, Need)| {
                need.is_met_by(&view.map_or_else(|| layout.clone(), |view| layout.then(view)))
            };
            // A kernel that has to divide each index is far slower than one that writes with strides.
            let divides = |view: &&&View| layout.then(view).split_until_affine().is_none();
            needs.len() - needs.iter().filter(is_met).count() + views.iter().filter(divides).count()
        };
        if need.is_met_by(&natural) && unmet(&natural) == 0 {
            return natural;
        }
        let in_readers_order = needs.iter().take(4).filter_map(|(view, _)| (*view)?.inverse(shape));
        let by_columns = needs.iter().any(|(_, need)| *need == Need::Columns).then(|| column_major(shape));
        let candidates = [natural, View::contiguous(shape)]
            .into_iter()
            .chain(in_readers_order)
            .chain(by_columns.flatten());
        candidates
            .filter(|layout| need.is_met_by(layout))
            .min_by_key(unmet)
            .expect("row-major meets every need")
    }

    /// Leaves gaps between long rows that only products on a GPU read, which would else first copy them so.
    fn with_aligned_rows(&mut self, value: Value, storage: Storage, need: Need) -> Storage {
        let ty = &self.placed.graph[value].ty;
        let readers = self.needs.get(&value).map_or(&[][..], Vec::as_slice);
        let is_for_products = self.placed.target(value).is_gpu()
            && readers.len() == self.usage[value.0].uses as usize
            && readers.iter().all(|&(_, need)| need == Need::Matrices)
            && !self.new_states.contains(&value);
        let Some((row, outer)) = ty.shape.split_last().filter(|(_, outer)| !outer.is_empty()) else {
            return storage;
        };
        let bytes = row.as_const().map_or(0, |row| row as usize * ty.dtype.size_bytes());
        let is_ragged = bytes >= LONG_ROW_BYTES && !bytes.is_multiple_of(WIDEST_ACCESS_BYTES);
        if !is_for_products || !is_ragged || !storage.layout.is_contiguous() {
            return storage;
        }
        let pitch = Dim::from(bytes.next_multiple_of(WIDEST_ACCESS_BYTES) / ty.dtype.size_bytes());
        let whole = [outer, &[pitch]].concat();
        let layout =
            View::strided(ty.shape.clone(), View::contiguous(&whole).top().strides.clone(), Dim::ZERO);
        let is_met = |(view, need): &(Option<&View>, Need)| {
            need.is_met_by(&view.map_or_else(|| layout.clone(), |view| layout.then(view)))
        };
        if !need.is_met_by(&layout) || !readers.iter().all(is_met) {
            return storage;
        }
        self.buffers[storage.buffer.0].len = Dim::product(&whole);
        Storage { layout, ..storage }
    }

    fn allocate(&mut self, value: Value, role: Role) -> Storage {
        let node = &self.placed.graph[value];
        let on_host =
            matches!(role, Role::Output(_) | Role::Weight(_)) || Class::of(&node.op) == Class::Control;
        let device = if on_host { DeviceId::HOST } else { self.placed.devices[value.0] };
        let buffer = self.add(Buffer { dtype: node.ty.dtype, len: node.ty.element_count(), device, role });
        Storage { buffer, layout: View::contiguous(&node.ty.shape) }
    }

    pub fn add(&mut self, buffer: Buffer) -> BufferId {
        self.buffers.push(buffer);
        BufferId(self.buffers.len() - 1)
    }
}

/// The dense layout of `shape` in which the last two axes have changed places.
fn column_major(shape: &[Dim]) -> Option<View> {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    order.swap(shape.len().checked_sub(2)?, shape.len() - 1);
    View::permutation(shape, &order).inverse(shape)
}
