//! Matches tensors against a program's declared inputs: binds symbols, and copies those that lie
//! otherwise in memory than was declared.

use tensmith_ir::dim::Dims;
use tensmith_ir::{Bindings, DType, Dim, Input, Tensor, TensorRef, Type};

use super::RunError;

/// What a run needs to know of a tensor, wherever its elements are.
#[derive(Clone, Copy)]
pub(super) struct Described<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub strides: Option<&'a [usize]>,
}

impl<'a> Described<'a> {
    pub fn row_major(dtype: DType, shape: &'a [usize]) -> Described<'a> {
        Described { dtype, shape, strides: None }
    }

    fn stride(&self, axis: usize) -> usize {
        self.strides.map_or_else(|| self.shape[axis + 1..].iter().product(), |strides| strides[axis])
    }
}

impl<'a> From<&TensorRef<'a>> for Described<'a> {
    fn from(tensor: &TensorRef<'a>) -> Described<'a> {
        Described { dtype: tensor.dtype(), shape: tensor.shape(), strides: tensor.strides() }
    }
}

/// Checks the dtype, the rank and the plain sizes of `given`, and binds the symbols that are new.
#[inline]
pub(super) fn bind(
    kind: &'static str,
    input: &Input,
    given: Described<'_>,
    bindings: &mut Bindings,
) -> Result<(), RunError> {
    if given.dtype != input.ty.dtype || given.shape.len() != input.ty.rank() {
        return Err(mismatch(kind, &input.name, &input.ty, given, bindings));
    }
    for (&dim, &size) in input.ty.shape.iter().zip(given.shape) {
        let expected = match dim.as_const() {
            Some(value) => Some(value),
            None => bind_if_new(input, dim, size, bindings)?,
        };
        if expected.is_some_and(|expected| expected != size as i64) {
            return Err(mismatch(kind, &input.name, &input.ty, given, bindings));
        }
    }
    Ok(())
}

/// If `dim` is a symbol, binds it to `value` or gives the value that it already has.
fn bind_if_new(
    input: &Input,
    dim: Dim,
    value: usize,
    bindings: &mut Bindings,
) -> Result<Option<i64>, RunError> {
    let Some(symbol) = dim.as_symbol() else { return Ok(None) };
    let known = bindings.get(symbol);
    let admitted = match known {
        // The name may have been bound with a wider range.
        Some(known) => symbol.admit(known),
        None => bindings.bind(symbol, value as i64),
    };
    admitted.map_err(|source| RunError::InputSize { name: input.name.clone(), source })?;
    Ok(known)
}

/// Whether a run can do without `input`: it is always empty, and is there to give sizes that are bound already.
pub(super) fn is_needless(input: &Input, bindings: &Bindings) -> bool {
    let shape = &input.ty.shape;
    let gives_size = shape.iter().any(|dim| dim.as_symbol().is_some());
    shape.contains(&Dim::ZERO) && gives_size && shape.iter().all(|&dim| bindings.eval(dim).is_ok())
}

/// Whether [`complete`] has anything to do for `input`.
pub(super) fn is_compound(input: &Input) -> bool {
    input.strides.is_some()
        || input.ty.shape.iter().any(|dim| dim.as_const().is_none() && dim.as_symbol().is_none())
}

/// Once every input has been through [`bind`], binds the strides and checks the sizes that are expressions.
pub(super) fn complete(
    kind: &'static str,
    input: &Input,
    given: Described<'_>,
    bindings: &mut Bindings,
) -> Result<(), RunError> {
    for (axis, &stride) in input.strides.iter().flatten().enumerate() {
        bind_if_new(input, stride, given.stride(axis), bindings)?;
    }
    for (&dim, &size) in input.ty.shape.iter().zip(given.shape) {
        if bindings.eval(dim)? != size as i64 {
            return Err(mismatch(kind, &input.name, &input.ty, given, bindings));
        }
    }
    Ok(())
}

#[cold]
pub(super) fn mismatch(
    kind: &'static str,
    name: &str,
    ty: &Type,
    given: Described<'_>,
    bindings: &Bindings,
) -> RunError {
    let mut involved = Bindings::new();
    for &symbol in ty.shape.iter().flat_map(|dim| dim.symbols()) {
        // The value was in range when it was first bound.
        let _ = bindings.get(symbol).map(|value| involved.bind(symbol, value));
    }
    let sizes_differ = given.dtype == ty.dtype && given.shape.len() == ty.rank();
    let expected = if sizes_differ && involved.iter().next().is_some() {
        format!("{ty} with {involved}")
    } else {
        ty.to_string()
    };
    let help = match kind {
        _ if given.dtype != ty.dtype => format!("convert it to {}", ty.dtype),
        "state" => "a state keeps its size until it is reset".into(),
        _ => format!("give it the shape {}; a named size is the same wherever it appears", Dims(&ty.shape)),
    };
    RunError::Mismatch {
        kind,
        name: name.into(),
        expected,
        given: format!("{}{:?}", given.dtype, given.shape),
        help,
    }
}

/// Whether the elements of `given` lie where `input` declares them.
#[inline]
pub(super) fn has_declared_layout(
    input: &Input,
    given: Described<'_>,
    bindings: &Bindings,
) -> Result<bool, RunError> {
    if (input.strides.is_none() && given.strides.is_none()) || given.shape.contains(&0) {
        return Ok(true);
    }
    for axis in (0..given.shape.len()).filter(|&axis| given.shape[axis] > 1) {
        if declared_stride(input, given.shape, axis, bindings)? != given.stride(axis) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn declared_stride(
    input: &Input,
    shape: &[usize],
    axis: usize,
    bindings: &Bindings,
) -> Result<usize, RunError> {
    match &input.strides {
        Some(strides) => Ok(bindings.eval_size(strides[axis])?),
        None => Ok(Described::row_major(input.ty.dtype, shape).stride(axis)),
    }
}

/// An aligned copy of `given` in the layout that `input` declares, which takes `bytes`.
#[cold]
pub(super) fn relaid(
    input: &Input,
    given: &TensorRef<'_>,
    bindings: &Bindings,
    bytes: u64,
) -> Result<Tensor, RunError> {
    let dense = given.to_tensor()?;
    if input.strides.is_none() {
        return Ok(dense);
    }
    let (size, layout) = (given.dtype().size_bytes(), input.layout());
    let mut copy = Tensor::zeros(given.dtype(), &[bytes as usize / size])?;
    let (to, elements) = (copy.bytes_mut(), dense.bytes().chunks_exact(size));
    for (position, element) in layout.positions(bindings)?.zip(elements.clone()) {
        to[position as usize * size..][..size].copy_from_slice(element);
    }
    if layout
        .positions(bindings)?
        .zip(elements)
        .any(|(position, element)| to[position as usize * size..][..size] != *element)
    {
        return Err(RunError::Mismatch {
            kind: "input",
            name: input.name.clone(),
            expected: format!("laid out as {layout}"),
            given: "different where that layout repeats an element".into(),
            help: "pass a tensor that repeats, or declare the input without strides".into(),
        });
    }
    Ok(copy)
}
