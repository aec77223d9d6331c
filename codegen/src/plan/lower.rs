//! Lowers the part of a kernel's body that one pass needs to lane operations.
//!
//! Invariant: an access is a vector `Load` or `Store` only if its elements are adjacent along the lanes.

use std::mem::offset_of;

use tensmith_ir::{BinaryOp, DType, Dim, ReduceOp};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, InstrKind, Reg, Store};

use super::Direction;
use super::frame::{Frame, Span, TILE};
use super::{Transpose, cost};
use crate::call::KernelArgs;
use crate::lane::{self, Bin, Op, Storage, Ty, Val};

/// A transposing kernel tiles at most this many accesses, which bounds its scratch memory.
const MOST_TILES: usize = 8;

/// The lane operation of each value of the kernel that has one so far.
pub(super) type Values<'p> = Vec<Option<Val<'p>>>;

/// The copies that let a block of rows and columns be swept as if its accesses were not transposed.
pub(super) struct Tiles<'p> {
    pub rows: Span<'p>,
    pub columns: Span<'p>,
    pub before: Vec<Transpose>,
    pub after: Vec<Transpose>,
}

/// Makes the running total of a value of some dtype.
pub(super) type Scanner<'a, 'p> = &'a mut dyn FnMut(&mut Frame<'p>, ReduceOp, Val<'p>, DType) -> Val<'p>;

/// The lowering of one pass.
pub(super) struct Pass<'p> {
    values: Values<'p>,
    pub tiles: Option<Tiles<'p>>,
}

/// Where the elements of an access are.
enum Place<'p> {
    /// One after another along the lanes, from this base.
    Adjacent(Val<'p>),
    At(Val<'p>),
}

impl<'p> Pass<'p> {
    /// A pass that has the values `at_hand` from earlier ones.
    pub fn new(at_hand: &Values<'p>) -> Pass<'p> {
        Pass { values: at_hand.clone(), tiles: None }
    }

    pub fn value(&self, value: Reg) -> Val<'p> {
        self.values[value.0].expect("operands and reductions are lowered before their users")
    }

    /// Lowers what `roots` need.
    pub fn compute(&mut self, frame: &mut Frame<'p>, roots: &[Reg], scan: Scanner<'_, 'p>) {
        for value in frame.facts.needed(roots.iter().copied(), &|value| self.values[value.0].is_some()) {
            if self.values[value.0].is_none() {
                self.values[value.0] = Some(self.instr(frame, value, scan));
            }
        }
    }

    fn instr(&mut self, frame: &mut Frame<'p>, value: Reg, scan: Scanner<'_, 'p>) -> Val<'p> {
        let (program, body) = (frame.program, &frame.kernel.body);
        let dtype = body[value.0].dtype;
        match body[value.0].kind {
            InstrKind::Const(constant) => lane::literal(program, constant),
            InstrKind::Index(ref affine) => frame.linear(program.index(0), 1, affine, &frame.counters),
            InstrKind::Load(ref address) => {
                if let Some(step) = cost::short_step(address, dtype, frame.facts, frame.lane_loop) {
                    let side = (step == 2).then(|| side_of_pair(frame.kernel, address)).flatten();
                    let first = self.first_lane(frame, &shifted(address, -i64::from(side.unwrap_or(0))));
                    return program.node(
                        side.map_or(Op::LoadEvery(step), Op::LoadOfPair),
                        Ty::of(dtype),
                        &[first],
                    );
                }
                let place =
                    self.tiled(frame, address, Direction::In).unwrap_or_else(|| self.place(frame, address));
                load(place, dtype, Op::LoadAt)
            }
            InstrKind::Tile => {
                let row = frame.rows.map_or(program.index(0), |rows| rows.position);
                let size = dtype.size_bytes() as i64;
                let first = frame.argument(offset_of!(KernelArgs, tile)) - frame.columns().start * size;
                load(
                    Place::Adjacent(
                        first + row * (frame.argument(offset_of!(KernelArgs, tile_row_stride)) * size),
                    ),
                    dtype,
                    Op::LoadAt,
                )
            }
            InstrKind::Unary(op, x) => lane::unary(op, self.value(x), dtype),
            // Folding a stride of 0 away would take the check with it.
            InstrKind::Binary(BinaryOp::Mul, index, stride)
                if matches!(body[index.0].kind, InstrKind::CheckedIndex { .. }) =>
            {
                program.node(Op::Bin(Bin::Mul), Ty::I64, &[self.value(index), self.value(stride)])
            }
            InstrKind::Binary(op, a, b) => lane::binary(op, self.value(a), self.value(b), dtype),
            InstrKind::Compare(op, a, b) => lane::compare(op, self.value(a), self.value(b), body[a.0].dtype),
            InstrKind::Select(mask, a, b) => self.value(mask).select(self.value(a), self.value(b)),
            InstrKind::Cast(x) => match &body[x.0].kind {
                InstrKind::Index(affine) if dtype == DType::I32 => narrow_index(frame, affine),
                _ => lane::cast(self.value(x), body[x.0].dtype, dtype),
            },
            InstrKind::Bitcast(x) => lane::bitcast(self.value(x), body[x.0].dtype, dtype),
            InstrKind::CheckedIndex { index, size } => {
                program.node(Op::CheckIndex(value.0), Ty::I64, &[self.value(index), frame.dim(size)])
            }
            InstrKind::CheckedDivisor(divisor) => {
                program.node(Op::CheckDivisor(value.0), Ty::of(dtype), &[self.value(divisor)])
            }
            // With serial loops a reduction is at hand. Without, it has one element, as a scan does.
            InstrKind::Reduce(op, x) | InstrKind::Scan(op, x) => scan(frame, op, self.value(x), dtype),
        }
    }

    /// Lowers `stores` and what they need, and gives the stores' nodes.
    pub fn stores(
        &mut self,
        frame: &mut Frame<'p>,
        stores: &[&Store],
        scan: Scanner<'_, 'p>,
    ) -> Vec<Val<'p>> {
        let roots: Vec<Reg> = stores.iter().flat_map(|store| store.operands()).collect();
        self.compute(frame, &roots, scan);
        let mut effects = Vec::new();
        let mut rest = stores;
        while let [first, ..] = rest {
            let (together, later) = rest.split_at(interleaved(frame, rest).unwrap_or(1));
            effects.push(if together.len() == 1 {
                self.store(frame, first)
            } else {
                let mut operands = vec![self.first_lane(frame, &first.address)];
                operands.extend(together.iter().map(|store| self.value(store.value)));
                frame.program.node(Op::Interleave, operands[1].ty(), &operands)
            });
            rest = later;
        }
        effects
    }

    fn store(&mut self, frame: &mut Frame<'p>, store: &Store) -> Val<'p> {
        let address = &store.address;
        let dtype = frame.kernel.buffers[address.buffer];
        // Stores that may hit the same element keep their order only if each is done lane by lane.
        let siblings: Vec<&Store> =
            frame.kernel.stores.iter().filter(|other| other.address.buffer == address.buffer).collect();
        let may_collide = siblings.len() > 1
            && siblings.iter().any(|store| store.combine.is_some() || store.address.indirect.is_some());
        let place = |pass: &Self, frame: &Frame<'p>| {
            if may_collide { pass.exactly(frame, address) } else { pass.place(frame, address) }
        };

        let mut value = self.value(store.value);
        if let Some(op) = store.combine {
            value = lane::binary(op.binary(), load(place(self, frame), dtype, Op::Reload), value, dtype);
        }
        let tiled = if may_collide || store.combine.is_some() {
            None
        } else {
            self.tiled(frame, address, Direction::Out)
        };
        let (storage, value) = (Storage::of(dtype), lane::to_memory(value, dtype));
        match tiled.unwrap_or_else(|| place(self, frame)) {
            Place::Adjacent(base) => store_lanes(storage, base, value),
            Place::At(address) => frame.program.node(Op::StoreAt(storage), value.ty(), &[address, value]),
        }
    }

    fn place(&self, frame: &Frame<'p>, address: &Address) -> Place<'p> {
        let gathered = address.indirect.is_some_and(|index| self.value(index).per_lane());
        if gathered || address.affine.strides[frame.lane_loop] != Dim::ONE {
            return self.exactly(frame, address);
        }
        Place::Adjacent(self.first_lane(frame, address))
    }

    fn first_lane(&self, frame: &Frame<'p>, address: &Address) -> Val<'p> {
        let mut counters = frame.counters.clone();
        counters[frame.lane_loop] = frame.program.index(0);
        self.address(frame, address, &counters)
    }

    fn exactly(&self, frame: &Frame<'p>, address: &Address) -> Place<'p> {
        Place::At(self.address(frame, address, &frame.counters))
    }

    fn address(&self, frame: &Frame<'p>, address: &Address, counters: &[Val<'p>]) -> Val<'p> {
        let size = frame.kernel.buffers[address.buffer].size_bytes();
        let linear = frame.linear(frame.buffer(address.buffer), size, &address.affine, counters);
        address.indirect.map_or(linear, |index| linear + self.value(index) * size as i64)
    }

    /// The place in a tile of an access whose adjacent elements lie along the rows.
    fn tiled(&mut self, frame: &mut Frame<'p>, address: &Address, direction: Direction) -> Option<Place<'p>> {
        let (rows, columns) = self
            .tiles
            .as_ref()
            .filter(|tiles| tiles.before.len() + tiles.after.len() < MOST_TILES)
            .map(|tiles| (tiles.rows, tiles.columns))?;
        let &[.., down, across] = &address.affine.strides[..] else { return None };
        if address.indirect.is_some() || down != Dim::ONE || [Dim::ZERO, Dim::ONE].contains(&across) {
            return None;
        }
        let storage = Storage::of(frame.kernel.buffers[address.buffer]);
        let size = storage.bytes() as i64;
        let mut corner = frame.counters.clone();
        corner.splice(frame.lane_loop - 1.., [rows.start, columns.start]);
        let base = frame.strip(storage, columns, rows.longest);
        let pitch = base.of(columns.longest as i64 * size);
        let memory =
            (self.address(frame, address, &corner), frame.dim(across) * size, columns.end - columns.start);
        let tile = (base + columns.start * size, pitch, rows.end - rows.start);
        let copy = |(from, from_stride, rows): (Val, Val, Val), (to, to_stride, columns): (Val, Val, Val)| {
            Transpose {
                storage,
                direction,
                from: from.id,
                from_stride: from_stride.id,
                to: to.id,
                to_stride: to_stride.id,
                rows: rows.id,
                columns: columns.id,
            }
        };
        let tiles = self.tiles.as_mut()?;
        match direction {
            Direction::In => tiles.before.push(copy(memory, tile)),
            Direction::Out => tiles.after.push(copy(tile, memory)),
        }
        frame.grain = TILE;
        Some(Place::Adjacent(base + (frame.counters[frame.lane_loop - 1] - rows.start) * pitch))
    }
}

/// Which of two neighbours a load is, if the kernel has both. They can share their vectors.
fn side_of_pair(kernel: &Kernel, address: &Address) -> Option<u8> {
    let is_loaded = |distance: i64| {
        let neighbour = shifted(address, distance);
        kernel.loads().any(|other| *other == neighbour)
    };
    let before = (1..).take_while(|&distance: &i64| is_loaded(-distance)).count();
    (before % 2 == 1 || is_loaded(1)).then_some((before % 2) as u8)
}

fn shifted(address: &Address, elements: i64) -> Address {
    let mut shifted = address.clone();
    shifted.affine.offset = address.affine.offset + elements;
    shifted
}

/// How many of `stores`, from the first on, fill the gap from each lane to the next.
fn interleaved(frame: &Frame, stores: &[&Store]) -> Option<usize> {
    let Address { buffer, affine, .. } = &stores[0].address;
    let step =
        cost::short_step(&stores[0].address, frame.kernel.buffers[*buffer], frame.facts, frame.lane_loop)?;
    let together = stores.get(..usize::try_from(step).ok()?)?;
    let is_in_place = |(place, store): (usize, &&Store)| {
        let affine = Affine { offset: affine.offset + place, ..affine.clone() };
        store.address == Address { buffer: *buffer, affine, indirect: None }
    };
    let is_plain = |store: &Store| store.combine.is_none() && store.address.indirect.is_none();
    (frame.kernel.stores.iter().all(is_plain) && together.iter().enumerate().all(is_in_place))
        .then_some(together.len())
}

/// The low 32 bits of an index, with no wider value in the lanes, so that vectors can compute it.
fn narrow_index<'p>(frame: &Frame<'p>, affine: &Affine) -> Val<'p> {
    let program = frame.program;
    let narrow = |wide: Val<'p>| lane::cast(wide, DType::I64, DType::I32);
    let mut counters = frame.counters.clone();
    counters[frame.lane_loop] = program.index(0);
    let first = narrow(frame.linear(program.index(0), 1, affine, &counters));
    match affine.strides[frame.lane_loop] {
        Dim::ZERO => first,
        Dim::ONE => first + program.node(Op::Lane, Ty::I32, &[]),
        stride => first + program.node(Op::Lane, Ty::I32, &[]) * narrow(frame.dim(stride)),
    }
}

fn load(place: Place, dtype: DType, scattered: fn(Storage) -> Op) -> Val {
    let storage = Storage::of(dtype);
    let loaded = match place {
        Place::Adjacent(base) => load_lanes(storage, base),
        Place::At(address) => address.program.node(scattered(storage), storage.ty(), &[address]),
    };
    lane::from_memory(loaded, dtype)
}

pub(super) fn load_lanes(storage: Storage, base: Val) -> Val {
    base.program.node(Op::Load(storage), storage.ty(), &[base])
}

pub(super) fn store_lanes<'p>(storage: Storage, base: Val<'p>, value: Val<'p>) -> Val<'p> {
    base.program.node(Op::Store(storage), value.ty(), &[base, value])
}
