//! The constants of the text form: elements written out, bytes in hexadecimal, or seeded values.

use super::Datum;
use super::function::Call;
use crate::interpret::{Values, sample_tensor};
use crate::{Bindings, DType, Expr, Scalar, Tensor};

/// The most elements of one seeded weight, which a few bytes of text can ask for.
const MAX_SEEDED: usize = 1 << 28;

pub(super) fn constant<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    add(c, c.label, &|dtype, shape| {
        c.attributes[1].to_tensor(dtype)?.reshaped(shape).map_err(|error| error.to_string())
    })
}

pub(super) fn weight<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    add(c, c.name(3).unwrap_or(c.label), &|dtype, shape| match (c.name(4), c.is_given(1)) {
        (Some(digits), false) if !c.is_given(2) => {
            let bytes = from_hex(digits).ok_or("`data` must be pairs of hexadecimal digits")?;
            Tensor::from_bytes(dtype, shape, &bytes).map_err(|error| error.to_string())
        }
        (None, true) => seeded(dtype, shape, c.integer(1) as u64, c.attributes[2].as_real().unwrap_or(1.0)),
        _ => Err("a weight needs its elements, from one source\n\
                  help: give `seed = 1` for random ones, or `data` with their bytes in hexadecimal"
            .into()),
    })
}

type Make<'a> = dyn Fn(DType, &[usize]) -> Result<Tensor, String> + 'a;

fn add<'g>(c: &Call<'_, 'g>, name: &str, make: &Make<'_>) -> Expr<'g> {
    let Datum::Type(ty) = c.attributes[0] else { unreachable!("the table declares a type") };
    let shape =
        Bindings::new().eval_shape(&ty.shape).map_err(|_| format!("a constant has fixed sizes, unlike {ty}"));
    shape
        .and_then(|shape| make(ty.dtype, &shape))
        .map_or_else(|cause| c.g.fail(cause), |tensor| c.g.weight(name, tensor))
}

fn seeded(dtype: DType, shape: &[usize], seed: u64, scale: f64) -> Result<Tensor, String> {
    if shape.iter().fold(1usize, |count, &size| count.saturating_mul(size)) > MAX_SEEDED {
        return Err(format!("a seeded weight has at most {MAX_SEEDED} elements\nhelp: make it an input"));
    }
    let plain = sample_tensor(dtype, shape, seed, Values::Plain).map_err(|fault| fault.to_string())?;
    Tensor::from_fn(dtype, shape, |i| Scalar::from_f64(dtype, plain.at(i).to_f64() * scale))
        .map_err(|error| error.to_string())
}

fn from_hex(digits: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    digits
        .as_bytes()
        .chunks(2)
        .map(|pair| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8))
        .collect()
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
