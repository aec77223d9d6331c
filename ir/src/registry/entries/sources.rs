//! Functions that make a tensor from no other: constants, seeded weights, indices and sizes.

use super::*;
use crate::interpret::{Values, sample_tensor};
use crate::{Bindings, Scalar, Tensor};

/// The most elements of one seeded weight, which a few bytes of text can ask for.
const MAX_SEEDED: usize = 1 << 28;

pub(super) fn entries() -> Vec<Function> {
    let of_constant = [needs("type", Kind::Type), needs("elements", Kind::Elements)];
    let of_weight = [
        needs("type", Kind::Type),
        may("seed", Kind::Integer),
        may("scale", Kind::Real),
        may("name", Kind::Name),
        may("data", Kind::Name),
    ];
    let constants = &["select(flags, x, 1)", "unsqueeze(x, -1) == weight(T[17], seed = 1)"];
    vec![
        Function::new("constant", &[], &of_constant, constant).sample(OnEach(Domain::Any, constants)),
        Function::new("weight", &[], &of_weight, weight),
        Function::new("iota", &[], &[needs("len", Kind::Size)], |c| c.g.iota(c.size("len")))
            .op(Fit::Elementwise, read!(Op::Iota(len) => [*len]))
            .sample(OnEach(Domain::Any, &["select(flags, x, cast(iota(n), T))"])),
        Function::new("size", &[], &[needs("of", Kind::Size)], |c| c.g.size(c.size("of")))
            .op(Fit::Elementwise, read!(Op::Size(size) => [*size]))
            .sample(OnEach(Domain::Any, &["select(flags, x, cast(size(n), T))"])),
        Function::new("bind_dim", &["count"], &[needs("symbol", Kind::Size)], bind_dim)
            .printed(read!(Op::BindDim(symbol) => [Datum::Size((*symbol).into())]))
            .sample(Sample::Written(|_| Some(BINDS_A_DIM.into()))),
    ]
}

const BINDS_A_DIM: &str = "count = bind_dim(sum(i64(flags), keep = false), kept)
 r = slice(reshape(x, [m * n]), 0, 0, kept)
 return r";

fn bind_dim<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    match c.size("symbol").as_symbol() {
        Some(symbol) => c.x[0].cast(DType::I64).apply(Op::BindDim(symbol)),
        None => c.g.fail("`symbol` must be the name of a size that `where` declares"),
    }
}

fn constant<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    add(c, c.label, &|dtype, shape| {
        c.value("elements").to_tensor(dtype)?.reshaped(shape).map_err(|error| error.to_string())
    })
}

fn weight<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    add(c, c.name("name").unwrap_or(c.label), &|dtype, shape| match (c.name("data"), c.is_given("seed")) {
        (Some(digits), false) if !c.is_given("scale") => {
            let bytes = from_hex(digits).ok_or("`data` must be pairs of hexadecimal digits")?;
            Tensor::from_bytes(dtype, shape, &bytes).map_err(|error| error.to_string())
        }
        (None, true) => {
            let scale = c.value("scale").as_real().unwrap_or(1.0);
            seeded(dtype, shape, c.integer("seed") as u64, scale)
        }
        _ => Err("a weight needs its elements, from one source\n\
                  help: give `seed = 1` for random ones, or `data` with their bytes in hexadecimal"
            .into()),
    })
}

type Make<'a> = dyn Fn(DType, &[usize]) -> Result<Tensor, String> + 'a;

fn add<'g>(c: &Call<'_, 'g>, name: &str, make: &Make<'_>) -> Expr<'g> {
    let Datum::Type(ty) = c.value("type") else { unreachable!("the entry declares a type") };
    let Ok(shape) = Bindings::new().eval_shape(&ty.shape) else {
        return c.g.fail(format!("a constant has fixed sizes, unlike {ty}"));
    };
    match make(ty.dtype, &shape) {
        Ok(tensor) => c.g.weight(name, tensor),
        Err(cause) => c.g.fail(cause),
    }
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

pub(crate) fn to_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
