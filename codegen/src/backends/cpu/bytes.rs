//! The methods for a convolution of bytes.

use tensmith_ir::Dim;
use tensmith_schedule::cost::picoseconds;
use tensmith_schedule::{Candidate, Query, Windows};

use super::{CpuMethod, INTEGER_SPEEDUP, MULTIPLY_ADDS_PER_NS, is_packed_once};

/// With fewer filters in a group, most of a panel is idle.
const FEWEST_FILTERS: i64 = 8;
const TAPS: i64 = 3;
/// With fewer channels on either side, the transforms cost more than they save, and do not fill the widest vector.
const FEWEST_WINOGRAD_CHANNELS: i64 = 32;
/// Transformed weights take 3.6 or 8 times the bytes, and fewer tiles spend their time in reading those.
const FEWEST_TILES: u64 = 32;
/// What a product of transformed tiles costs, with its share of the transforms, beside a direct one.
const WINOGRAD_PERCENT: u64 = 150;

pub(super) fn convolution(query: &Query<'_>, windows: &Windows) -> Vec<Candidate> {
    let product = query.product;
    if !product.right.layout.shape[0].floor_div(windows.groups).at_least(FEWEST_FILTERS).is_yes() {
        return Vec::new();
    }
    let time = |multiply_adds: u64| picoseconds(multiply_adds, MULTIPLY_ADDS_PER_NS * INTEGER_SPEEDUP);
    let mut candidates = vec![Candidate::new(CpuMethod::Panels, time(query.count(product.multiply_adds())))];
    for tile in [2, 4] {
        let multiply_adds = winograd_multiply_adds(query, windows, tile);
        candidates
            .extend(multiply_adds.map(|count| Candidate::new(CpuMethod::Winograd { tile }, time(count))));
    }
    candidates
}

/// The direct multiply-adds that take as long as Winograd's method, if that applies.
fn winograd_multiply_adds(query: &Query<'_>, windows: &Windows, tile: usize) -> Option<u64> {
    let filter = &query.product.right;
    let [images, height, width, out_channels] = query.product.result_shape()[..] else { return None };
    let [_, lines, columns, channels] = filter.layout.shape[..] else { return None };
    let is_plain = windows.groups == 1
        && windows.slides.iter().all(|slide| slide.stride == 1 && slide.dilation == 1)
        && [lines, columns] == [Dim::from(TAPS); 2];
    let has_channels = channels.minimum(out_channels).at_least(FEWEST_WINOGRAD_CHANNELS).is_yes();
    if !is_plain || !has_channels || !is_packed_once(filter) {
        return None;
    }
    let tiles = images * height.ceil_div(tile) * width.ceil_div(tile);
    let points = (tile + TAPS as usize - 1).pow(2);
    let products = query.count(tiles * points * channels * out_channels);
    (query.count(tiles) >= FEWEST_TILES).then_some(products / 100 * WINOGRAD_PERCENT)
}
