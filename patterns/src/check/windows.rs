//! Builds the operands of what slides over an axis, a convolution or a view of windows, to give the size that is wanted.

use tensmith_ir::registry::Datum;
use tensmith_ir::{Dim, Expr, Slide, Type, View, contiguous_strides};

use super::calls::Site;
use super::choices::{Quantity, Topic};
use super::instance::Instance;

/// The most axes that one view slides over.
const SLIDING_AXES: usize = 3;

/// A window, and how it moves over one axis.
struct Window {
    taps: Dim,
    slide: Slide,
    /// The elements past the last window.
    rest: usize,
}

impl Window {
    /// The size of an axis that has `count` such windows. A size that is symbolic or 0 is only passed on.
    fn source(&self, count: Dim) -> Dim {
        let Window { taps, slide, rest } = *self;
        if count.as_const().is_none_or(|count| count == 0) {
            return count;
        }
        let reach = (count - 1) * slide.stride + (taps - 1) * slide.dilation + 1 + rest;
        (reach - slide.pad.0 - slide.pad.1).maximum(1)
    }
}

impl<'g> Instance<'_, '_, 'g> {
    pub fn convolved(&mut self, site: &mut Site<'_>, wanted: &Type) -> Option<Vec<Expr<'g>>> {
        let groups = self.choose.whole(site.topic("groups"), Quantity::Count, &[1, 1, 2]);
        let groups = self.attribute(site, "groups", groups.into()).as_size()?;
        let depth = self.choose.whole(site.topic("depth"), Quantity::Size, &[1, 2, 3]);
        let mut asked = self.multiplied(site, wanted, groups * depth).filter(|asked| asked.rank() >= 3)?;
        let windows = self.slides(site, asked.rank() - 2)?;
        let is_transposed = site.function.name == "conv_transposed";
        for (size, window) in asked.shape[1..].iter_mut().zip(&windows).filter(|_| !is_transposed) {
            *size = window.source(*size);
        }
        let x = self.part(&site.operands[0], &asked)?;
        let outputs = *wanted.shape.last()?;
        let outputs = if outputs.exact_div(groups).is_some() { outputs } else { outputs * groups };
        let taps = windows.iter().map(|window| window.taps);
        let channels = *x.shape().last()?;
        let shape: Vec<Dim> = match is_transposed {
            true => [channels, outputs.exact_div(groups)?].into_iter().chain(taps).collect(),
            false => [outputs].into_iter().chain(taps).chain([channels.exact_div(groups)?]).collect(),
        };
        Some(vec![x, self.part(&site.operands[1], &Type::new(x.dtype(), shape))?])
    }

    /// Settles the attributes of a convolution over so many axes.
    fn slides(&mut self, site: &mut Site<'_>, axes: usize) -> Option<Vec<Window>> {
        let taps = self.wholes(site.topic("taps"), axes, Quantity::Count, &[1, 1, 2, 2, 3, 3]);
        // Windows that tile the input are a case of their own.
        let strides = match self.choose.rarely(site.topic("tiles"), 4) {
            true => taps.clone(),
            false => self.wholes(site.topic("strides"), axes, Quantity::Count, &[1, 1, 1, 2]),
        };
        let strides = self.settled(site, "strides", strides)?;
        let dilations = self.wholes(site.topic("dilations"), axes, Quantity::Count, &[1, 1, 1, 2]);
        let dilations = self.settled(site, "dilations", dilations)?;
        // So is the padding that keeps the size, which parallel convolutions all have.
        let keeps_size = self.choose.rarely(Topic::general("keeps size"), 3);
        let mut sides = Vec::new();
        for (side, odd) in [("before", 0), ("after", 1)] {
            let widths = match keeps_size {
                true => taps
                    .iter()
                    .zip(&dilations)
                    .map(|(&taps, &by)| ((taps - 1) * by + odd).floor_div(2))
                    .collect(),
                false => self.wholes(site.topic(side), axes, Quantity::Margin, &[0, 0, 0, 1]),
            };
            sides.push(self.settled(site, side, widths)?);
        }
        let mut window = |axis: usize| {
            let step = |steps: &[Dim]| usize::try_from(steps[axis].as_const()?).ok().filter(|&step| step > 0);
            let pad = (sides[0][axis], sides[1][axis]);
            let slide = Slide { stride: step(&strides)?, dilation: step(&dilations)?, pad };
            let rest = self.choose.below(site.topic("rest").nth(axis), 2) % slide.stride;
            Some(Window { taps: taps[axis], slide, rest })
        };
        (0..axes).map(&mut window).collect()
    }

    pub fn wholes(&mut self, topic: Topic, len: usize, quantity: Quantity, options: &[usize]) -> Vec<Dim> {
        (0..len).map(|at| self.choose.whole(topic.nth(at), quantity, options).into()).collect()
    }

    /// The list that the pattern makes of `proposal`, if that is as long.
    fn settled(&mut self, site: &mut Site<'_>, name: &str, proposal: Vec<Dim>) -> Option<Vec<Dim>> {
        let len = proposal.len();
        match self.attribute(site, name, Datum::list(proposal)) {
            Datum::Absent => Some(vec![Dim::from(usize::from(matches!(name, "strides" | "dilations"))); len]),
            list => list.as_list().filter(|list| list.len() == len)?.iter().map(Datum::as_size).collect(),
        }
    }

    /// An operand, and a view of it with about this shape whose last axes are the taps of windows, as pooling has them.
    pub fn windowed(&mut self, site: &mut Site<'_>, wanted: &Type) -> Option<(Expr<'g>, View)> {
        let sliding = 1 + self.choose.below(site.topic("sliding"), SLIDING_AXES.min(wanted.rank() / 2));
        let (counts, taps) = wanted.shape.split_at(wanted.rank().checked_sub(sliding)?);
        let places = (counts.len() + 1).checked_sub(sliding).filter(|&places| places > 0)?;
        // Channels last comes first.
        let first = (1 + self.choose.below(site.topic("first"), places)) % places;
        let mut source = counts.to_vec();
        let mut windows = Vec::new();
        for (at, &taps) in taps.iter().enumerate() {
            let tiling = usize::try_from(taps.as_const()?).ok().filter(|&taps| taps > 0)?;
            let stride =
                self.choose.whole(site.topic("stride").nth(at), Quantity::Count, &[tiling, tiling, 1, 2]);
            let dilation = self.choose.whole(site.topic("dilation").nth(at), Quantity::Count, &[1, 1, 1, 2]);
            let rest = self.choose.pick(site.topic("rest").nth(at), &[0, 0, 1]) % stride;
            let window = Window { taps, slide: Slide { stride, dilation, ..Slide::DENSE }, rest };
            source[first + at] = window.source(counts[first + at]);
            windows.push(window);
        }
        let x = self.part(&site.operands[0], &Type::new(wanted.dtype, source))?;
        let mut shape = x.shape();
        let mut strides = contiguous_strides(&shape);
        for (axis, Window { taps, slide, .. }) in (first..).zip(windows) {
            shape[axis] = slide.count(*shape.get(axis)?, taps);
            shape.push(taps);
            strides.push(strides[axis] * slide.dilation);
            strides[axis] = strides[axis] * slide.stride;
        }
        let is_valid = shape.iter().all(|size| size.is_valid() && size.at_least(0).is_yes());
        is_valid.then(|| (x, View::strided(shape, strides, Dim::ZERO)))
    }

    /// An operand whose last two axes are a square, and the view of its diagonal.
    pub fn diagonal(&mut self, site: &Site<'_>, wanted: &Type) -> Option<(Expr<'g>, View)> {
        let square = wanted.shape.iter().chain(wanted.shape.last());
        let x = self.part(&site.operands[0], &Type::new(wanted.dtype, square))?;
        let mut shape = x.shape();
        let mut strides = contiguous_strides(&shape);
        let (columns, step) = shape.pop().zip(strides.pop())?;
        *strides.last_mut()? = *strides.last()? + step;
        (*shape.last()? == columns).then(|| (x, View::strided(shape, strides, Dim::ZERO)))
    }
}
