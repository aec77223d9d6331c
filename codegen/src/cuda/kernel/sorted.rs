//! Writes a scatter whose equal indices follow each other. Each point gets a thread, and the first of each run does
//! the whole run, in order.

use tensmith_ir::Dim;
use tensmith_schedule::kernel::Reg;

use super::Writer;
use super::loops::counter_type;
use crate::cuda::div_ceil;

impl Writer<'_> {
    /// Writes the whole body and gives the number of blocks, if the kernel is such a scatter.
    pub(super) fn sorted_scatter(&mut self) -> Option<Dim> {
        let ([store], &[length]) = (&self.kernel.stores[..], &self.kernel.serial[..]) else { return None };
        let destination = store.address.indirect.filter(|_| store.is_sorted)?;
        let along = self.kernel.parallel.len();

        // Neighbouring threads write neighbouring elements.
        let mut axes: Vec<usize> = (0..=along).rev().collect();
        if store.address.affine.strides[along - 1] == Dim::ONE {
            axes.swap(0, 1);
        }
        let (points, threads) = (self.points(&axes), self.mapping.block_threads);
        self.line("using Lanes = Spread<1, 1, 1>;");
        self.line("constexpr int l = 0, left = 1;");
        self.line(format!("{0} rest = {0}(blockIdx.x) * {threads} + threadIdx.x;", counter_type(points)));
        self.line(format!("if (rest >= {}) return;", self.points_in_c(&axes)));
        self.peel_counters(&axes, "rest");
        self.line(format!("const i64 own = c{along};"));
        self.line("bool ok = true;");
        self.line("i64 last = 0;");

        let end = self.sizes.of(length);
        self.open(&format!("for (i64 c{along} = own > 0 ? own - 1 : 0; c{along} < {end}; c{along}++)"));
        let for_destination = self.facts.needed([destination], &|_| false);
        for_destination.iter().for_each(|&value| self.compute(value));
        self.line(format!("const bool goes_on = c{along} > 0 && {} == last;", self.lane(destination)));
        self.line(format!("last = {};", self.lane(destination)));
        self.line(format!("if (c{along} < own) continue;"));
        self.line(format!("if (goes_on != (c{along} > own)) break;"));
        let is_at_hand = |value: Reg| for_destination.contains(&value);
        let for_update = self.facts.needed([store.value], &is_at_hand);
        for_update.into_iter().filter(|&value| !is_at_hand(value)).for_each(|value| self.compute(value));
        self.store(store);
        self.close();
        Some(div_ceil(points, threads))
    }
}
