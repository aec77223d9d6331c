//! Finds the outputs and inputs that [`Options::carry`](crate::Options::carry) names.

use tensmith_passes::carry::Carry;

use crate::{Error, ErrorKind, Model, Result, ValueInfo};

/// The pairs that these patterns stand for in `model`. No input is in two.
pub(crate) fn resolve(model: &Model, patterns: &[Carry]) -> Result<Vec<Carry>> {
    let mut carries: Vec<Carry> = Vec::new();
    for pattern in patterns {
        let outputs = || model.outputs().iter().map(ValueInfo::name);
        let before = carries.len();
        for output in outputs() {
            let Some(wild) = matched(&pattern.output, output) else { continue };
            let input = pattern.input.replacen('*', wild, 1);
            let inputs = model.inputs().iter().map(ValueInfo::name);
            if inputs.clone().all(|name| name != input) {
                return Err(Error::unknown("input", &input, inputs));
            }
            if let Some(other) = carries.iter().find(|other| other.input == input) {
                let cause = format!("both `{}` and `{output}` are carried to `{input}`", other.output);
                return Err(Error::new(ErrorKind::Options, cause));
            }
            carries.push(Carry { output: output.into(), input });
        }
        if carries.len() == before {
            return Err(Error::unknown("output", &pattern.output, outputs()));
        }
    }
    Ok(carries)
}

/// What the `*` of `pattern` stands for in `name`, if that matches.
fn matched<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start)?.strip_suffix(end),
        None => (pattern == name).then_some(""),
    }
}
