//! A reduction of a view, read as windows that slide over the view's source.
//!
//! A plain sum, a sum of a transposed or regrouped tensor, and a pooling are all windows, so one rule serves them all.

use std::fmt;

use super::{View, contiguous_strides};
use crate::Dim;

/// How windows lie along one axis: window `i` holds `start + i · stride + t · dilation` for each of its taps `t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct WindowAxis {
    pub start: Dim,
    pub count: Dim,
    pub stride: Dim,
    pub taps: Dim,
    pub dilation: Dim,
}

impl WindowAxis {
    /// Each element of an axis of this size by itself.
    pub fn elements(size: Dim) -> WindowAxis {
        WindowAxis { start: Dim::ZERO, count: size, stride: Dim::ONE, taps: Dim::ONE, dilation: Dim::ONE }
    }
}

/// The elements that each result of a reduction combines.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The shape of the tensor that it slides over.
    pub source: Vec<Dim>,
    /// One for each axis of that tensor.
    pub axes: Vec<WindowAxis>,
    /// From the windows, counted along the source's axes, to the result of the reduction.
    pub arrangement: View,
}

/// An axis of a view, as it moves along one axis of the source.
#[derive(Clone, Copy)]
struct Run {
    len: Dim,
    step: Dim,
}

impl Window {
    /// Windows with these axes, whose results stay in the source's order.
    pub fn new(source: &[Dim], axes: Vec<WindowAxis>) -> Window {
        let counts: Vec<Dim> = axes.iter().map(|axis| axis.count).collect();
        Window { source: source.to_vec(), axes, arrangement: View::contiguous(&counts) }
    }

    /// The windows of a reduction along the axes `reduced` of `view`. There are none if the view repeats, runs
    /// backwards or goes along a diagonal.
    pub fn of(view: &View, source: &[Dim], reduced: &[usize]) -> Option<Window> {
        let maps = view.axis_maps(source)?;
        let is_reduced = |part: usize| reduced.contains(&maps.part_of[part]);
        let mut windows = vec![Vec::new(); source.len()];
        let mut taps = vec![Vec::new(); source.len()];
        let mut moves = vec![None; maps.shape.len()];
        for (part, &len) in maps.shape.iter().enumerate().filter(|(_, len)| **len != Dim::ONE) {
            let mut moved = (0..source.len()).filter(|&axis| maps.indices[axis].strides[part] != Dim::ZERO);
            let axis = moved.next()?;
            let step = maps.indices[axis].strides[part];
            if moved.next().is_some() || !step.at_least(0).is_yes() {
                return None;
            }
            if is_reduced(part) {
                taps[axis].push(Run { len, step });
            } else {
                windows[axis].push(Run { len, step });
                moves[part] = Some((axis, step));
            }
        }

        let mut axes = Vec::with_capacity(source.len());
        for ((windows, taps), index) in windows.into_iter().zip(taps).zip(&maps.indices) {
            let windows = joined(windows)?;
            let taps = joined(taps)?;
            axes.push(WindowAxis {
                start: index.offset,
                count: windows.len,
                stride: windows.step,
                taps: taps.len,
                dilation: taps.step,
            });
        }

        let window = Window::new(source, axes);
        let units = contiguous_strides(&window.counts());
        let stride = |moved: &Option<(usize, Dim)>| match *moved {
            Some((axis, step)) => Some(step.exact_div(window.axes[axis].stride)? * units[axis]),
            None => Some(Dim::ZERO),
        };
        let strides = moves.iter().map(stride).collect::<Option<_>>()?;
        let parts =
            (0..maps.shape.len()).map(|part| if is_reduced(part) { Dim::ONE } else { maps.shape[part] });
        let mut result = view.shape().to_vec();
        reduced.iter().for_each(|&axis| result[axis] = Dim::ONE);
        let arrangement = View::strided(parts.collect(), strides, Dim::ZERO).then(&View::contiguous(&result));
        Some(Window { arrangement, ..window })
    }

    /// The number of windows along each axis.
    pub fn counts(&self) -> Vec<Dim> {
        self.axes.iter().map(|axis| axis.count).collect()
    }

    /// The number of elements in each window.
    pub fn terms(&self) -> Dim {
        self.axes.iter().fold(Dim::ONE, |terms, axis| terms * axis.taps)
    }
}

/// Runs along one axis as a single run, if each goes on where a shorter one ends.
fn joined(mut runs: Vec<Run>) -> Option<Run> {
    while runs.len() > 1 {
        let pairs = (0..runs.len()).flat_map(|outer| (0..runs.len()).map(move |inner| (outer, inner)));
        let (outer, inner) = pairs
            .filter(|(outer, inner)| outer != inner)
            .find(|&(outer, inner)| runs[outer].step == runs[inner].step * runs[inner].len)?;
        runs[inner].len = runs[inner].len * runs[outer].len;
        runs.swap_remove(outer);
    }
    Some(runs.pop().unwrap_or(Run { len: Dim::ONE, step: Dim::ONE }))
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let taps: Vec<String> = self.axes.iter().map(|axis| axis.taps.to_string()).collect();
        write!(f, "windows of [{}]", taps.join(", "))
    }
}
