//! Chooses the spread loop of a kernel, and how many lanes, threads and teams suit it.

use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::Analysis;

use super::traffic::{LONG_LOOP, Traffic, VECTOR_BYTES, usual};
use super::{Mapping, extent_of, scans};

pub(super) const BLOCK_THREADS: usize = 256;
const MOST_BLOCK_THREADS: usize = 1024;
const WARP_THREADS: usize = 32;
/// With this many rows, a thread for each keeps the GPU busy.
const MANY_ROWS: usize = 1 << 14;
/// This many threads, each with a few loads in flight, keep the memory busy.
const MANY_THREADS: usize = 1 << 17;
/// With fewer threads than this, a kernel takes as long as one thread does, so each should do little.
const FEW_THREADS: usize = 1 << 12;
/// With fewer blocks than this, some multiprocessors have only one, so it had better be large.
const MANY_BLOCKS: usize = 256;
/// A row this long keeps the largest block busy, however many rows there turn out to be.
const LONG_ROW_VECTORS: usize = 4 * MOST_BLOCK_THREADS;
/// The points that a thread of a scan takes at a time: enough to pay for its exchanges with the others.
const SCANNED_POINTS: usize = 8;
/// Rows of up to this size are read once, and kept in registers.
const RESIDENT_BYTES: usize = 64 << 10;
const MOST_RESIDENT_LANES: usize = 64;
/// What a team should read of memory in one piece: a cache line, and at the least half of one.
const LINE_BYTES: usize = 128;
/// The side of a tile that is transposed.
const TILE_POINTS: usize = 64;
/// The most shared memory that such a tile takes.
const TILE_BYTES: usize = 40 << 10;
/// A sharer takes at least this many points, or its total would cost more than they do.
const FEWEST_SHARED_POINTS: usize = 4;
/// More terms than this are summed in `f64`, which is slow.
const MOST_SHARED_POINTS: usize = 256;

impl Mapping {
    pub fn of(kernel: &Kernel, facts: &Analysis<'_>) -> Mapping {
        let chooser =
            Chooser { kernel, facts, traffic: Traffic::of(kernel, facts), rank: kernel.parallel.len() };
        if runs_in_order(kernel, facts) {
            return Mapping::of_vectors(chooser.loops() - 1, 1);
        }
        if scans(kernel) {
            return chooser.for_scan();
        }
        match chooser.spread() {
            spread if spread < chooser.rank => chooser.along_rows(spread),
            spread => chooser.within_a_row(spread),
        }
    }
}

struct Chooser<'k> {
    kernel: &'k Kernel,
    facts: &'k Analysis<'k>,
    traffic: Traffic<'k>,
    rank: usize,
}

impl Chooser<'_> {
    fn loops(&self) -> usize {
        self.rank + self.kernel.serial.len()
    }

    fn count(&self, axis: usize) -> usize {
        usual(extent_of(self.kernel, axis)).max(1)
    }

    /// The points of the serial loops other than `spread`.
    fn serial_points(&self, spread: usize) -> usize {
        let others = (self.rank..self.loops()).filter(|&axis| axis != spread);
        others.map(|axis| self.count(axis)).fold(1, usize::saturating_mul)
    }

    /// The rows that there are for certain. A symbolic size may be 1.
    fn rows(&self, spread: usize) -> usize {
        let others = (0..self.rank).filter(|&axis| axis != spread);
        let counts = others.map(|axis| self.kernel.parallel[axis].as_const().unwrap_or(1).max(1) as usize);
        counts.fold(1, usize::saturating_mul)
    }

    fn has_known_rows(&self) -> bool {
        self.kernel.parallel.iter().all(|extent| extent.as_const().is_some())
    }

    /// The loop along which the most bytes are contiguous. One that has whole vectors counts for more, since a
    /// transposed access needs none.
    fn spread(&self) -> usize {
        let worth = |axis: usize| {
            let for_vectors = if self.traffic.vector_lanes(axis) >= 4 { 2.5 } else { 1.0 };
            let for_length = if self.count(axis) >= 8 { 1.0 } else { 0.25 };
            self.traffic.bytes_along(axis) * for_vectors * for_length
        };
        let ranked = (0..self.loops()).map(|axis| (axis, worth(axis), self.count(axis)));
        let best = ranked.max_by(|a, b| a.1.total_cmp(&b.1).then(a.2.cmp(&b.2)));
        best.map_or(0, |(axis, ..)| axis)
    }

    /// Lanes lie along a parallel loop: pointwise work, windows and sums of columns.
    fn along_rows(&self, spread: usize) -> Mapping {
        let alone = Mapping::of_vectors(spread, self.traffic.vector_lanes(spread));
        let length = self.serial_points(spread);
        let threads = self.rows(spread).saturating_mul(self.count(spread) / alone.vector);
        let stores_each_point = self.kernel.stores.iter().any(|store| self.facts.repeats(store));
        // A second pass finds its operands in the cache only if a block has few.
        let rereads = self.facts.reductions().len() + usize::from(stores_each_point) > 1;
        let is_shared =
            length >= 2 * LONG_LOOP && (threads < 2 * MANY_THREADS || rereads || length > MOST_SHARED_POINTS);
        match self.traffic.across(spread, 0..self.rank) {
            Some((across, share)) if !is_shared || (share >= 0.5 && threads >= MANY_THREADS) => {
                self.in_tiles(Mapping { across: Some(across), ..alone })
            }
            _ if is_shared => self.in_columns(alone),
            _ => self.in_strips(alone, threads),
        }
    }

    /// Threads work by themselves. With short vectors they take several, to have as many bytes in flight.
    fn in_strips(&self, alone: Mapping, threads: usize) -> Mapping {
        let Mapping { spread, vector, .. } = alone;
        if self.has_known_rows() && threads < FEW_THREADS && vector > 1 {
            return self.in_strips(Mapping { vector: vector / 2, ..alone }, 2 * threads.max(1));
        }
        let vectors = self.count(spread).div_ceil(vector);
        let for_bytes = VECTOR_BYTES / (vector * self.traffic.element_bytes(spread));
        let most_chunks = if self.serial_points(spread) > 1 { 4 } else { 8 };
        let spare_threads = if self.has_known_rows() { threads / MANY_THREADS } else { 4 };
        let wanted = for_bytes.min(most_chunks).min(spare_threads);
        if vectors < wanted {
            return Mapping { chunks: vectors, ..alone };
        }
        match wanted.min(vectors / WARP_THREADS) {
            0 | 1 => alone,
            chunks => self.covering(alone, self.longest_team(spread), chunks),
        }
    }

    fn longest_team(&self, spread: usize) -> usize {
        if self.kernel.parallel[spread].as_const().is_some() { BLOCK_THREADS } else { WARP_THREADS }
    }

    /// A block has a tile of adjacent rows, which it transposes.
    fn in_tiles(&self, mapping: Mapping) -> Mapping {
        let Mapping { spread, vector, across, .. } = mapping;
        let lanes =
            (TILE_POINTS / 4).min(TILE_BYTES / (self.traffic.widest_bytes() * 2 * BLOCK_THREADS)).max(vector);
        // A short loop, such as one over colours, makes a tile of its own if the spread one goes on from it.
        let is_short =
            |&across: &usize| self.count(across) < TILE_POINTS && self.traffic.is_interleaved(spread, across);
        if let Some(rows) = across.filter(is_short).map(|across| self.count(across)) {
            let mapping = self.covering(mapping, 1 << (BLOCK_THREADS / rows).ilog2(), lanes / vector);
            let tiles = (BLOCK_THREADS / (rows * mapping.team)).max(1);
            return Mapping { block_threads: tiles * rows * mapping.team, ..mapping };
        }
        let team = narrowest_transposing_team(vector);
        let mapping = self.covering(mapping, team, (TILE_POINTS / (team * vector)).clamp(1, lanes / vector));
        let rows = (BLOCK_THREADS / mapping.team).next_power_of_two().max(WARP_THREADS);
        Mapping { block_threads: rows * mapping.team, ..mapping }
    }

    /// A team has a cache line of each point of the serial loops, which many teams share out.
    fn in_columns(&self, alone: Mapping) -> Mapping {
        let Mapping { spread, vector, .. } = alone;
        let line_vectors = LINE_BYTES / (vector * self.traffic.element_bytes(spread));
        let team = line_vectors.clamp(1, WARP_THREADS);
        let mut mapping = self.covering(alone, team, (4 / vector).max(1));
        let blocks = |mapping: &Mapping| {
            self.rows(spread).saturating_mul(self.count(spread).div_ceil(mapping.width()))
        };
        if blocks(&mapping) < MANY_BLOCKS && self.has_known_rows() {
            mapping = self.covering(alone, team.div_ceil(2), 1);
        }

        let length = self.serial_points(spread);
        let wants_more =
            blocks(&mapping) < MANY_BLOCKS || length * mapping.team > MOST_SHARED_POINTS * BLOCK_THREADS;
        let thread_bytes =
            mapping.vector * mapping.chunks * self.traffic.widest_bytes().max(size_of::<f32>());
        let most_threads = if wants_more { MOST_BLOCK_THREADS / 2 } else { BLOCK_THREADS };
        let most_sharers = most_threads.min(TILE_BYTES / thread_bytes) / mapping.team;
        let sharers = 1 << most_sharers.min(length / FEWEST_SHARED_POINTS).max(2).ilog2();
        let rows = (BLOCK_THREADS / 2 / (sharers * mapping.team)).max(1);
        let across = self.traffic.across(spread, self.rank..self.loops()).map(|(across, _)| across);
        Mapping { sharers, across, block_threads: rows * sharers * mapping.team, ..mapping }
    }

    /// Teams of up to `team` threads with up to `chunks` each, cut down so that a short loop leaves few lanes idle.
    fn covering(&self, mapping: Mapping, team: usize, chunks: usize) -> Mapping {
        const FEW_TEAMS: usize = 8;
        let vectors = self.count(mapping.spread).div_ceil(mapping.vector);
        let teams = vectors.div_ceil(team * chunks);
        if teams > FEW_TEAMS || extent_of(self.kernel, mapping.spread).as_const().is_none() {
            return Mapping { team, chunks, ..mapping };
        }
        let each = vectors.div_ceil(teams);
        let chunks = each.div_ceil(team);
        Mapping { team: each.div_ceil(chunks), chunks, ..mapping }
    }

    /// Lanes lie along a serial loop: norms, softmax and sums of rows.
    fn within_a_row(&self, spread: usize) -> Mapping {
        let alone = Mapping::of_vectors(spread, self.traffic.vector_lanes(spread));
        let (rows, others) = (self.rows(spread), self.serial_points(spread));
        let vectors = self.count(spread).div_ceil(alone.vector);
        let is_known = extent_of(self.kernel, spread).as_const().is_some();
        let row_bytes = self.count(spread).saturating_mul(self.traffic.element_bytes(spread));
        if let Some((across, _)) =
            self.traffic.across(spread, 0..self.rank).filter(|_| rows >= MANY_ROWS / 4 && vectors > 1)
        {
            return self.rows_in_tiles(Mapping { across: Some(across), ..alone });
        }
        if is_known && self.kernel.serial.len() == 1 && row_bytes <= RESIDENT_BYTES {
            return self.resident(alone, rows);
        }

        // A row that is read again should be one of few, which the cache can hold.
        let rereads = self.facts.reductions().len() > 1
            || self.kernel.stores.iter().any(|store| self.facts.repeats(store));
        let most_threads = match self.has_known_rows() {
            true if rows < MANY_BLOCKS || (rereads && is_known) => MOST_BLOCK_THREADS,
            false if is_known && vectors >= LONG_ROW_VECTORS => MOST_BLOCK_THREADS,
            _ if is_known => BLOCK_THREADS,
            _ => BLOCK_THREADS / 2,
        };
        let chunks = if is_known {
            (2 * VECTOR_BYTES / (alone.vector * self.traffic.element_bytes(spread))).clamp(1, 8)
        } else {
            1
        };
        let team = if is_known {
            vectors.div_ceil(chunks).next_power_of_two().min(most_threads)
        } else {
            most_threads
        };
        let is_shared = others >= 2 * LONG_LOOP
            && (rows * team < 2 * MANY_THREADS || others > MOST_SHARED_POINTS || team < 8);
        let sharers =
            if is_shared { 1 << (most_threads / team).min(others / FEWEST_SHARED_POINTS).ilog2() } else { 1 };
        in_groups(Mapping { team, sharers, chunks: chunks.min(vectors.div_ceil(team)), ..alone })
    }

    /// A few vectors for each thread keep loads in flight while other blocks reduce, and spare exchanges.
    fn resident(&self, alone: Mapping, rows: usize) -> Mapping {
        let vectors = self.count(alone.spread).div_ceil(alone.vector);
        let for_lines = LINE_BYTES / 2 / (alone.vector * self.traffic.element_bytes(alone.spread));
        let for_lanes = vectors.div_ceil((16 / alone.vector).max(4));
        let for_threads = (MANY_THREADS / rows).min(WARP_THREADS);
        let team = for_lanes
            .max(for_lines)
            .max(for_threads)
            .min(vectors)
            .next_power_of_two()
            .min(MOST_BLOCK_THREADS);
        in_groups(Mapping { team, chunks: vectors.div_ceil(team), is_resident: true, ..alone })
    }

    /// Teams are small, so that a block has enough rows to transpose.
    fn rows_in_tiles(&self, mapping: Mapping) -> Mapping {
        const LARGEST_TEAM: usize = 16;
        let Mapping { spread, vector, .. } = mapping;
        let vectors = self.count(spread).div_ceil(vector);
        let least = narrowest_transposing_team(vector).min(vectors.next_power_of_two());
        let team = self.count(spread).div_ceil(MOST_RESIDENT_LANES / 2).next_power_of_two().max(least);
        let block_threads = |team: usize| BLOCK_THREADS.max(WARP_THREADS * team);
        let tile_bytes = block_threads(team) / team * self.count(spread) * self.traffic.widest_bytes();
        let is_whole = self.kernel.serial.len() == 1 && extent_of(self.kernel, spread).as_const().is_some();
        if is_whole && team <= LARGEST_TEAM && tile_bytes <= TILE_BYTES {
            let chunks = vectors.div_ceil(team);
            return Mapping {
                team,
                chunks,
                block_threads: block_threads(team),
                is_resident: true,
                ..mapping
            };
        }
        let team = least.max(LARGEST_TEAM / 2);
        Mapping { team, chunks: (8 / vector).max(1), block_threads: block_threads(team), ..mapping }
    }

    /// The team goes along its row in steps. It is a warp, unless there are too few rows for that.
    fn for_scan(&self) -> Mapping {
        let spread = self.rank;
        let rows = self.rows(spread);
        let columns = self.spread();
        if columns < self.rank && (rows >= MANY_ROWS || self.count(spread) < 4 * LONG_LOOP) {
            // Each lane has a row. Its steps wait for each other, so only many threads keep the memory busy.
            let vector = self.traffic.vector_lanes(columns).min(1 << (rows / MANY_ROWS).max(1).ilog2());
            return Mapping::of_vectors(columns, vector);
        }
        if self.count(spread) < LONG_LOOP {
            return Mapping::of_vectors(spread, 1);
        }
        let vector = self.traffic.possible_lanes(spread);
        let chunks = (SCANNED_POINTS / vector).max(1);
        let to_cover = self.kernel.serial[0]
            .as_const()
            .map_or(usize::MAX, |_| self.count(spread).div_ceil(vector * chunks));
        let largest = if self.has_known_rows() { MOST_BLOCK_THREADS } else { BLOCK_THREADS };
        let team =
            (MANY_THREADS / rows).clamp(WARP_THREADS, largest).min(to_cover).next_power_of_two().max(2);
        in_groups(Mapping { chunks, team, ..Mapping::of_vectors(spread, vector) })
    }
}

/// A team reads half a cache line at once if it can, and otherwise one sector.
fn narrowest_transposing_team(vector: usize) -> usize {
    (16 / vector).max(4)
}

/// The threads of a row meet at barriers if they are more than a warp, and so have their block to themselves.
fn in_groups(mapping: Mapping) -> Mapping {
    let block_threads = match mapping.team * mapping.sharers {
        1 => BLOCK_THREADS,
        ..=WARP_THREADS => BLOCK_THREADS / 2,
        threads => threads,
    };
    Mapping { block_threads, ..mapping }
}

/// Whether the kernel stores more than once to one place, or scans along several loops.
pub(super) fn runs_in_order(kernel: &Kernel, facts: &Analysis<'_>) -> bool {
    let serial = kernel.parallel.len()..kernel.parallel.len() + kernel.serial.len();
    let overwrites = kernel.stores.iter().filter(|store| facts.repeats(store)).any(|store| {
        let is_lost = |axis: usize| {
            facts.varies(store.value).contains(axis) && !store.address.affine.loops().contains(axis)
        };
        store.combine.is_some() || store.address.indirect.is_some() || serial.clone().any(is_lost)
    });
    overwrites || (scans(kernel) && kernel.serial.len() > 1)
}
