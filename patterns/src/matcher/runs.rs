//! Reads a pointwise form, with the pointwise ops below it, as a function of one tensor.

use egg::Id;
use rustc_hash::FxHashMap;
use tensmith_ir::{Arrange, Op, PointwiseRun};

use crate::{Form, Forms};

/// The most ops in a run.
const LONGEST: usize = 16;

/// Each tensor through which alone `top` depends on anything but numbers, nearest first, with the function of it.
/// Those that are not `wanted` are left out.
pub(super) fn below(forms: &Forms<'_>, top: &Form, wanted: impl Fn(Id) -> bool) -> Vec<(Id, PointwiseRun)> {
    let mut runs = Vec::new();
    // The newest class is opened first, so readers come before what they read.
    let mut opened: Vec<(Option<Id>, &Form)> = vec![(None, top)];
    let mut open: Vec<Id> = Vec::new();
    loop {
        for &operand in opened[opened.len() - 1].1.operands() {
            let operand = forms.find(operand);
            if forms.splat(operand).is_none() && !open.contains(&operand) {
                open.push(operand);
            }
        }
        if let [argument] = open[..]
            && wanted(argument)
        {
            runs.extend(as_run(forms, argument, &opened).map(|run| (argument, run)));
        }
        open.arrange_by_key(|&class| forms.born(class));
        match open.pop().map(|class| (class, forms.oldest(class))) {
            Some((class, form)) if forms.op(form).is_pointwise() && opened.len() < LONGEST => {
                opened.push((Some(class), form));
            }
            _ => return runs,
        }
    }
}

fn as_run(forms: &Forms<'_>, argument: Id, opened: &[(Option<Id>, &Form)]) -> Option<PointwiseRun> {
    let mut steps = Vec::new();
    let mut values = FxHashMap::from_iter([(argument, 0)]);
    for (class, form) in opened.iter().rev() {
        let mut operands = Vec::new();
        for &operand in form.operands() {
            operands.push(match forms.splat(operand) {
                Some(number) => {
                    steps.push((Op::Scalar(number), Vec::new()));
                    steps.len()
                }
                None => *values.get(&forms.find(operand))?,
            });
        }
        steps.push((forms.op(form).clone(), operands));
        values.extend(class.map(|class| (class, steps.len())));
    }
    Some(PointwiseRun { dtype: forms.ty(argument).dtype, steps })
}
