//! Finds along which loops a kernel's accesses move through memory, and how many bytes each of them moves.

use tensmith_ir::Dim;
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Address, Affine, Analysis, InstrKind};

pub(super) const VECTOR_BYTES: usize = 16;
/// The extent that a symbolic one is taken to have.
const USUAL_EXTENT: usize = 512;
/// A serial loop under this length is a window's, which one thread does alone.
pub(super) const LONG_LOOP: usize = 16;
/// An access with less than this share of the largest one's bytes may be as scattered as it likes.
const NEGLIGIBLE: f64 = 1.0 / 64.0;
/// Only accesses with this share of the largest one's bytes decide how long a vector is.
const SUBSTANTIAL: f64 = 1.0 / 4.0;

struct Access<'k> {
    address: &'k Address,
    element_bytes: usize,
    /// All that it moves, with repeats.
    bytes: f64,
    /// The loop along which threads should lie for it, if it moves at all.
    finest: Option<usize>,
}

pub(super) struct Traffic<'k> {
    kernel: &'k Kernel,
    facts: &'k Analysis<'k>,
    accesses: Vec<Access<'k>>,
    most_bytes: f64,
}

impl<'k> Traffic<'k> {
    pub fn of(kernel: &'k Kernel, facts: &'k Analysis<'k>) -> Traffic<'k> {
        let loads = kernel.body.iter().filter_map(|instr| match &instr.kind {
            InstrKind::Load(address) => Some(address),
            _ => None,
        });
        let access = |address: &'k Address| {
            let element_bytes = kernel.buffers[address.buffer].size_bytes();
            let varies = facts.address_varies(address);
            let moving = kernel.extents().enumerate().filter(|&(axis, _)| varies.contains(axis));
            let points: f64 = moving.map(|(_, extent)| usual(extent) as f64).product();
            let finest = finest_loop(kernel, &address.affine);
            Access { address, element_bytes, bytes: points * element_bytes as f64, finest }
        };
        let stores = kernel.stores.iter().map(|store| &store.address);
        let accesses: Vec<Access<'k>> = loads.chain(stores).map(access).collect();
        let most_bytes = accesses.iter().map(|access| access.bytes).fold(0.0, f64::max);
        Traffic { kernel, facts, accesses, most_bytes }
    }

    /// The bytes of the accesses for which threads should lie along `axis`.
    pub fn bytes_along(&self, axis: usize) -> f64 {
        self.accesses.iter().filter(|access| access.finest == Some(axis)).map(|access| access.bytes).sum()
    }

    /// The accesses that move enough to matter.
    pub fn large(&self) -> impl Iterator<Item = &Address> {
        self.accesses
            .iter()
            .filter(|access| access.bytes >= NEGLIGIBLE * self.most_bytes)
            .map(|access| access.address)
    }

    /// The loop among `axes` along which the most is to be transposed if lanes lie along `spread`, and its
    /// share of the largest access.
    pub fn across(&self, spread: usize, axes: impl Iterator<Item = usize>) -> Option<(usize, f64)> {
        let share = |axis: usize| {
            let transposed = self
                .accesses
                .iter()
                .filter(|access| is_transposed(self.kernel, access.address, spread, axis));
            (axis, transposed.map(|access| access.bytes).sum::<f64>() / self.most_bytes)
        };
        axes.map(share).filter(|&(_, share)| share >= NEGLIGIBLE).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether the accesses that are transposed along `across` go on along `spread` where that loop ends.
    pub fn is_interleaved(&self, spread: usize, across: usize) -> bool {
        let extent = extent_of(self.kernel, across);
        let mut transposed =
            self.accesses.iter().filter(|access| is_transposed(self.kernel, access.address, spread, across));
        transposed.all(|access| {
            let strides = &access.address.affine.strides;
            strides[spread] == strides[across] * extent
        })
    }

    /// The size of the narrowest element that much is moved of along `axis`.
    pub fn element_bytes(&self, axis: usize) -> usize {
        self.substantial(axis).map(|access| access.element_bytes).min().unwrap_or(size_of::<f32>())
    }

    /// The size of the widest element that is moved at all.
    pub fn widest_bytes(&self) -> usize {
        self.accesses.iter().map(|access| access.element_bytes).max().unwrap_or(1)
    }

    /// Enough lanes for full accesses to the narrowest dtype that is contiguous along `axis`.
    pub fn possible_lanes(&self, axis: usize) -> usize {
        let adjacent =
            self.accesses.iter().filter(|access| magnitude(access.address.affine.strides[axis]) == 1);
        let sizes = adjacent.map(|access| access.element_bytes);
        let Some((narrowest, widest)) = sizes.clone().min().zip(sizes.max()) else { return 1 };
        let extent = usual(extent_of(self.kernel, axis)).max(1);
        (VECTOR_BYTES / narrowest).min(2 * VECTOR_BYTES / widest).min(1 << extent.ilog2())
    }

    /// As many of those as the large accesses can move at once. Where one cannot, short vectors keep the
    /// accesses of neighbouring threads adjacent.
    pub fn vector_lanes(&self, axis: usize) -> usize {
        let lanes = |access: &Access<'_>| {
            let Address { affine, indirect, .. } = access.address;
            let is_indexed = indirect.is_some_and(|index| self.facts.varies(index).contains(axis));
            if is_indexed || affine.strides[axis] != Dim::ONE { 1 } else { possible_alignment(affine, axis) }
        };
        self.substantial(axis).map(lanes).fold(self.possible_lanes(axis), usize::min)
    }

    fn substantial(&self, axis: usize) -> impl Iterator<Item = &Access<'k>> {
        let along = move || self.accesses.iter().filter(move |access| access.finest == Some(axis));
        let most_bytes = along().map(|access| access.bytes).fold(0.0, f64::max);
        along().filter(move |access| access.bytes >= SUBSTANTIAL * most_bytes)
    }
}

/// Whether `address` is best reached by threads that lie along `across`, although lanes lie along `spread`.
pub(super) fn is_transposed(kernel: &Kernel, address: &Address, spread: usize, across: usize) -> bool {
    let Address { affine, indirect, .. } = address;
    let moves_with_lanes = across != spread && affine.strides[spread] != Dim::ZERO;
    indirect.is_none() && moves_with_lanes && finest_loop(kernel, affine) == Some(across)
}

/// The loop with the shortest stride. A window's loop counts only if each window is a vector, next to the last one.
fn finest_loop(kernel: &Kernel, affine: &Affine) -> Option<usize> {
    let rank = kernel.parallel.len();
    let count = |axis: usize| usual(extent_of(kernel, axis));
    let moving =
        || (0..affine.strides.len()).filter(|&axis| affine.strides[axis] != Dim::ZERO && count(axis) > 1);
    let stride = |axis: &usize| magnitude(affine.strides[*axis]);
    let finest = moving().min_by_key(stride)?;
    let Some(long) = moving().filter(|&axis| axis < rank || count(axis) >= LONG_LOOP).min_by_key(stride)
    else {
        return Some(finest);
    };
    let is_vector = stride(&finest) == 1 && count(finest).min(possible_alignment(affine, finest)) >= 4;
    Some(if is_vector && long + 1 >= rank { finest } else { long })
}

/// The largest power of two that no vector along `axis` is known not to start at a multiple of.
fn possible_alignment(affine: &Affine, axis: usize) -> usize {
    let known = other_steps(affine, axis).filter_map(Dim::as_const);
    1 << known.fold(VECTOR_BYTES as i64, |steps, step| steps | step).trailing_zeros()
}

/// The offset, and the strides of all loops but `axis`.
pub(super) fn other_steps(affine: &Affine, axis: usize) -> impl Iterator<Item = Dim> + '_ {
    let others = affine.strides.iter().enumerate().filter(move |&(other, _)| other != axis);
    others.map(|(_, &stride)| stride).chain([affine.offset])
}

fn magnitude(stride: Dim) -> u64 {
    let at_usual_sizes = stride.substitute(&|_| Some(USUAL_EXTENT.into()));
    at_usual_sizes.as_const().map_or(u64::MAX, i64::unsigned_abs)
}

pub(in crate::cuda) fn extent_of(kernel: &Kernel, axis: usize) -> Dim {
    kernel.extents().nth(axis).expect("the loop is one of the kernel's")
}

pub(super) fn usual(extent: Dim) -> usize {
    extent.as_const().map_or(USUAL_EXTENT, |extent| extent.max(0) as usize)
}
