//! The inputs of a command: read from files and fitted to the model's dtypes, or made up.

use std::path::{Path, PathBuf};

use tensmith::{DType, Model, Program, Tensor, Tensors};

use crate::{Failure, note};

/// The tensors in the files of `--inputs`, if there are any: each with its name, if it has one for certain,
/// and the name that its file gives it.
pub(crate) struct InputFiles(Option<Vec<(Option<String>, String, Tensor)>>);

impl InputFiles {
    pub(crate) fn read(arguments: &[PathBuf]) -> Result<InputFiles, Failure> {
        let mut tensors = Vec::new();
        for argument in arguments {
            let (name, path) = named_file(argument);
            let file = Tensors::open(path)?;
            if let Some(name) = name.filter(|_| file.len() != 1) {
                return Err(format!(
                    "`{name}=` names one tensor, but {} holds {}",
                    path.display(),
                    file.len()
                )
                .into());
            }
            // A lone .npy file has no name inside it.
            let is_anonymous = arguments.len() == 1 && path.extension().is_some_and(|ending| ending == "npy");
            tensors.extend(file.into_iter().map(|(stored, tensor)| match name {
                Some(name) => (Some(name.to_owned()), stored, tensor),
                None => ((!is_anonymous).then(|| stored.clone()), stored, tensor),
            }));
        }
        Ok(InputFiles((!arguments.is_empty()).then_some(tensors)))
    }

    /// The tensors, in the dtypes that the model wants where they convert safely.
    pub(crate) fn fitted_to(self, model: &Model) -> Result<Option<Tensors>, Failure> {
        let Some(tensors) = self.0 else { return Ok(None) };
        let required: Vec<_> = model.inputs().iter().filter(|input| input.default().is_none()).collect();
        let mut fitted = Tensors::new();
        for (name, file_stem, mut tensor) in tensors {
            let name = match (name, &required[..]) {
                (Some(name), _) => name,
                (None, [only]) => only.name().to_owned(),
                (None, _) => file_stem,
            };
            let wanted =
                model.inputs().iter().find(|input| input.name() == name).and_then(|input| input.dtype());
            if let Some(wanted) = wanted.filter(|&wanted| converts(&tensor, wanted)) {
                note(format_args!("input `{name}` was converted from {} to {wanted}", tensor.dtype()));
                tensor = tensor.cast(wanted)?;
            }
            if fitted.insert(&name, tensor).is_some() {
                return Err(format!("input `{name}` is given twice").into());
            }
        }
        Ok(Some(fitted))
    }
}

/// The parts of `NAME=FILE`, or of `FILE`.
pub(crate) fn named_file(argument: &Path) -> (Option<&str>, &Path) {
    match argument.to_str().filter(|_| !argument.exists()).and_then(|text| text.split_once('=')) {
        Some((name, path)) => (Some(name), Path::new(path)),
        None => (None, argument),
    }
}

/// Floats may round, but not overflow. Integers must keep their values.
fn converts(tensor: &Tensor, wanted: DType) -> bool {
    let mut pairs = tensor.iter().map(|value| (value, value.cast(wanted)));
    match tensor.dtype() {
        held if held == wanted => false,
        held if held.is_float() => {
            wanted.is_float() && pairs.all(|(a, b)| a.to_f64().is_finite() == b.to_f64().is_finite())
        }
        held => held.is_integer() && wanted.is_integer() && pairs.all(|(a, b)| a.as_int() == b.as_int()),
    }
}

/// The given inputs, or else seeded random ones.
pub(crate) fn or_random(given: Option<Tensors>, program: &Program) -> Result<Tensors, Failure> {
    if let Some(inputs) = given {
        return Ok(inputs);
    }
    let inputs = program.sample_inputs(0)?;
    if !inputs.is_empty() {
        note(format_args!("no --inputs, so they are seeded random values: {}", types(&inputs)));
    }
    Ok(inputs)
}

/// The first few tensors, as `x f32[2, 3], y i64[4]`.
fn types(tensors: &Tensors) -> String {
    const SHOWN: usize = 6;
    let shown = tensors.iter().take(SHOWN).map(|(name, x)| format!("{name} {}{:?}", x.dtype(), x.shape()));
    let rest = (tensors.len() > SHOWN).then(|| format!("and {} more", tensors.len() - SHOWN));
    shown.chain(rest).collect::<Vec<_>>().join(", ")
}
