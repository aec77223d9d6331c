//! The typing rule of each op. The builder, the verifier and the e-graph all use this one.

use crate::pointwise::Domain;
use crate::{Answer, BlockFormat, ConvSpec, DType, Dim, Op, Type};

/// The most axes that a tensor can have.
pub const MAX_RANK: usize = 32;
/// The greatest stride or dilation of a transposed convolution, so that products of them do not overflow.
pub(crate) const LONGEST_STEP: usize = 1 << 20;

/// Why operands do not fit an op.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TypeError(pub String);

macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(format!($($message)*));
        }
    };
}

impl Op {
    /// The type of the op's result on operands of these types.
    pub fn infer(&self, operands: &[&Type]) -> Result<Type, TypeError> {
        self.result_type(operands).and_then(well_formed).map_err(|cause| {
            let operands: Vec<String> = operands.iter().map(ToString::to_string).collect();
            TypeError(format!("{}({}): {cause}", self.name(), operands.join(", ")))
        })
    }

    fn result_type(&self, operands: &[&Type]) -> Result<Type, String> {
        let retyped = |dtype: DType, x: &Type| Type { dtype, shape: x.shape.clone() };
        Ok(match (self, operands) {
            (Op::Input(input), []) => {
                let fits = |strides: &Vec<Dim>| {
                    strides.len() == input.ty.rank()
                        && strides.iter().all(|stride| stride.at_least(0).is_yes())
                };
                ensure!(input.strides.iter().all(fits), "it needs one stride for each axis, none negative");
                input.ty.clone()
            }
            (Op::Scalar(value), []) => Type::scalar(value.dtype()),
            (Op::Constant(constant), []) => {
                Type::new(constant.tensor().dtype(), constant.tensor().shape().iter().copied())
            }
            (Op::Iota(len), []) => Type::new(DType::I64, [len]),
            (Op::Size(size), []) => {
                ensure!(size.is_valid(), "the size overflows");
                Type::scalar(DType::I64)
            }
            (Op::Unary(op), [x]) => within(op.domain(), x)?,
            (Op::Binary(op), [a, b]) => within(op.domain(), same(a, b)?)?,
            (Op::Compare(_), [a, b]) => retyped(DType::Bool, same(a, b)?),
            (Op::Select, [condition, a, b]) => {
                ensure!(
                    **condition == retyped(DType::Bool, a),
                    "the condition must be bool, of the same shape"
                );
                same(a, b)?.clone()
            }
            (Op::Cast(dtype), [x]) => retyped(*dtype, x),
            (Op::Bitcast(dtype), [x]) => {
                ensure!(dtype.size_bytes() == x.dtype.size_bytes(), "{dtype} has another size");
                ensure!(![*dtype, x.dtype].contains(&DType::Bool), "bool has no bits to read; use a cast");
                retyped(*dtype, x)
            }
            (Op::View(view), [x]) => {
                ensure!(view.dims().all(Dim::is_valid), "a size overflows");
                Type::new(x.dtype, view.shape())
            }
            (Op::Dequantize(format), [x]) => {
                let blocks = x.shape.last().and_then(|bytes| bytes.exact_div(format.block_bytes()));
                let Some(blocks) = blocks.filter(|_| x.dtype == DType::U8) else {
                    return Err(format!(
                        "it takes u8 whose last size is a multiple of {}",
                        format.block_bytes()
                    ));
                };
                Type::new(DType::F32, x.shape[..x.rank() - 1].iter().chain([&(blocks * BlockFormat::VALUES)]))
            }
            (Op::Reduce { op, axes }, [x]) => reduced(within(op.domain(), x)?, axes)?,
            (Op::Mean { axes }, [x]) => reduced(within(Domain::Float, x)?, axes)?,
            (Op::Scan { op, axis }, [x]) => within(op.domain(), with_axis(x, *axis)?)?,
            (Op::ArgSort { axis, .. }, [x]) => retyped(DType::I64, with_axis(x, *axis)?),
            (
                Op::Softmax { axis }
                | Op::LogSoftmax { axis }
                | Op::LayerNorm { axis, .. }
                | Op::RmsNorm { axis, .. },
                [x],
            ) => within(Domain::Float, with_axis(x, *axis)?)?,
            (Op::Suppress { most }, [boxes, scores, candidates, limit]) => {
                let (DType::F32, &[batch, classes, count]) = (scores.dtype, &scores.shape[..]) else {
                    return Err("the scores must be f32[batch, classes, boxes]".into());
                };
                let corners = Type::new(DType::F32, [batch, count, 4.into()]);
                ensure!(**boxes == corners, "the boxes must be {corners}");
                ensure!(**candidates == retyped(DType::Bool, scores), "each score needs a bool");
                ensure!(**limit == Type::scalar(DType::F32), "the limit must be f32[]");
                Type::new(DType::I64, [batch, classes, *most])
            }
            (Op::MatMul { out }, [a, b]) => product(a, b, *out)?,
            (Op::AddMm { .. } | Op::BAddBmm { .. }, [bias, a, b]) => {
                let is_batched = matches!(self, Op::BAddBmm { .. });
                ensure!(
                    is_batched == (b.rank() > 2),
                    "addmm takes one matrix `b`, and baddbmm a batch of them"
                );
                let result = within(Domain::Float, &product(a, b, a.dtype)?)?;
                ensure!(**bias == result, "the bias must have the type of the product, {result}");
                result
            }
            (Op::ConvTransposed(spec), [x, weights]) => spread(x, weights, spec)?,
            (Op::Conv(spec), [x, weights]) => convolved(x, weights, spec)?,
            (Op::Gather { axis }, [data, indices]) => retyped(data.dtype, indexing(data, indices, *axis)?),
            (Op::Scatter { axis, combine }, [data, indices, updates]) => {
                let expected = retyped(data.dtype, indexing(data, indices, *axis)?);
                ensure!(**updates == expected, "the updates must be {expected}");
                within(combine.map_or(Domain::Any, |op| op.domain()), data)?
            }
            (Op::Concat { axis }, [first, rest @ ..]) => {
                let mut result = with_axis(first, *axis)?.clone();
                for piece in rest {
                    ensure!(piece.dtype == first.dtype, "the dtypes differ; add a cast");
                    agree_beside(first, piece, *axis)?;
                    result.shape[*axis] = result.shape[*axis] + piece.shape[*axis];
                }
                result
            }
            (Op::Pad { widths }, [x, fill]) => {
                ensure!(**fill == Type::scalar(x.dtype), "the fill must be {}[]", x.dtype);
                ensure!(widths.len() == x.rank(), "it has widths for {} axes", widths.len());
                ensure!(widths.iter().all(|&(a, b)| may_be_size(a) && may_be_size(b)), "a width is negative");
                Type::new(
                    x.dtype,
                    x.shape.iter().zip(widths).map(|(&size, &(before, after))| before + size + after),
                )
            }
            (Op::Update { axis, start }, [base, patch]) => {
                ensure!(base.dtype == patch.dtype, "the dtypes differ; add a cast");
                agree_beside(base, patch, *axis)?;
                let room = base.shape[*axis] - *start - patch.shape[*axis];
                ensure!(may_be_size(*start) && may_be_size(room), "the patch does not fit from {start}");
                (*base).clone()
            }
            (Op::BindDim(_), [value]) => same(value, &Type::scalar(DType::I64))?.clone(),
            (Op::If(_), [condition, ..]) => {
                ensure!(**condition == Type::scalar(DType::Bool), "the condition must be bool[]");
                Type::new(DType::Bool, [0])
            }
            (Op::Loop(spec), [trips, condition, rest @ ..]) => {
                ensure!(**trips == Type::scalar(DType::I64), "the trip count must be i64[]");
                ensure!(**condition == Type::scalar(DType::Bool), "the condition must be bool[]");
                ensure!(rest.len() >= spec.carried, "it carries {} values", spec.carried);
                Type::new(DType::Bool, [0])
            }
            (Op::Result { ty, .. }, [_]) => ty.clone(),
            (Op::Attention(_), [q, k, v, mask @ ..]) if mask.len() <= 1 => {
                attended(q, k, v, mask.first().copied())?
            }
            _ => return Err("wrong number of operands".into()),
        })
    }
}

fn may_be_size(dim: Dim) -> bool {
    dim.is_valid() && (dim.range().0 >= 0 || dim.at_least(0) != Answer::No)
}

fn well_formed(ty: Type) -> Result<Type, String> {
    ensure!(ty.rank() <= MAX_RANK, "the result has {} axes, and the limit is {MAX_RANK}", ty.rank());
    // Zeros are left out, so that the strides of an empty tensor cannot overflow either.
    let sizes = ty.shape.iter().filter(|&&size| size != Dim::ZERO);
    let bytes = sizes.fold(Dim::from(ty.dtype.size_bytes()), |bytes, &size| bytes * size);
    ensure!(bytes.is_valid(), "the size of the result, {ty}, overflows");
    ensure!(ty.shape.iter().all(|&size| may_be_size(size)), "the result, {ty}, has a negative size");
    Ok(ty)
}

fn within(domain: Domain, x: &Type) -> Result<Type, String> {
    ensure!(domain.contains(x.dtype), "it takes {}; add a cast", domain.description());
    Ok(x.clone())
}

fn same<'a>(a: &'a Type, b: &Type) -> Result<&'a Type, String> {
    ensure!(a.dtype == b.dtype, "{} and {} differ; add a cast", a.dtype, b.dtype);
    ensure!(a.shape == b.shape, "the shapes of {a} and {b} differ");
    Ok(a)
}

fn with_axis(x: &Type, axis: usize) -> Result<&Type, String> {
    ensure!(axis < x.rank(), "there is no axis {axis}");
    Ok(x)
}

fn reduced(mut x: Type, axes: &[usize]) -> Result<Type, String> {
    ensure!(axes.is_sorted_by(|a, b| a < b), "the axes {axes:?} must rise, without repeats");
    for &axis in axes {
        with_axis(&x, axis)?;
        x.shape[axis] = Dim::ONE;
    }
    Ok(x)
}

fn agree_beside(a: &Type, b: &Type, axis: usize) -> Result<(), String> {
    ensure!(with_axis(a, axis)?.rank() == b.rank(), "the ranks differ");
    let differs = (0..a.rank()).find(|&other| other != axis && a.shape[other] != b.shape[other]);
    differs
        .map_or(Ok(()), |other| Err(format!("the sizes differ on axis {other}, and may only on axis {axis}")))
}

fn indexing<'a>(data: &Type, indices: &'a Type, axis: usize) -> Result<&'a Type, String> {
    ensure!(indices.dtype.is_integer(), "the indices must be integers");
    agree_beside(data, indices, axis)?;
    Ok(indices)
}

fn multiplies(a: &Type, b: &Type, out: DType) -> Result<(), String> {
    let integers = [a.dtype, b.dtype, out].iter().all(|dtype| dtype.is_integer());
    ensure!(integers || a.dtype == b.dtype, "{} and {} differ; add a cast", a.dtype, b.dtype);
    ensure!(integers || (a.dtype.is_float() && out.is_float()), "it takes and gives floats, or integers");
    Ok(())
}

fn product(a: &Type, b: &Type, out: DType) -> Result<Type, String> {
    multiplies(a, b, out)?;
    let ([batch @ .., m, k], [b_batch @ .., b_k, n]) = (&a.shape[..], &b.shape[..]) else {
        return Err("both operands need at least two axes".into());
    };
    ensure!(k == b_k, "the inner sizes {k} and {b_k} differ");
    ensure!(b_batch.is_empty() || batch == b_batch, "the leading axes differ");
    Ok(Type::new(out, batch.iter().chain([m, n])))
}

fn convolved(x: &Type, weights: &Type, spec: &ConvSpec) -> Result<Type, String> {
    multiplies(x, weights, spec.out)?;
    let ([batch, spatial @ .., channels], [filters, taps @ .., depth]) = (&x.shape[..], &weights.shape[..])
    else {
        return Err("both operands need at least two axes".into());
    };
    let (rank, groups) = (spec.slides.len(), spec.groups);
    ensure!(rank > 0 && spatial.len() == rank && taps.len() == rank, "it slides over {rank} axes");
    ensure!(*channels == *depth * groups, "{channels} channels are not {groups} groups of {depth}");
    ensure!(filters.exact_div(groups).is_some(), "{filters} filters do not divide into {groups} groups");
    let mut shape = vec![*batch];
    for ((slide, &size), &taps) in spec.slides.iter().zip(spatial).zip(taps) {
        ensure!(
            slide.stride > 0 && slide.dilation > 0 && may_be_size(taps - 1),
            "a stride, dilation or window is 0"
        );
        ensure!(may_be_size(slide.pad.0) && may_be_size(slide.pad.1), "a padding is negative");
        shape.push(slide.count(size, taps));
    }
    shape.push(*filters);
    Ok(Type { dtype: spec.out, shape })
}

fn spread(x: &Type, weights: &Type, spec: &ConvSpec) -> Result<Type, String> {
    multiplies(x, weights, spec.out)?;
    let ([batch, spatial @ .., channels], [depth, filters, taps @ ..]) = (&x.shape[..], &weights.shape[..])
    else {
        return Err("both operands need at least two axes".into());
    };
    let (rank, groups) = (spec.slides.len(), spec.groups);
    ensure!(rank > 0 && spatial.len() == rank && taps.len() == rank, "it slides over {rank} axes");
    ensure!(channels == depth, "the weights are for {depth} channels, not {channels}");
    ensure!(depth.exact_div(groups).is_some(), "{depth} channels do not divide into {groups} groups");
    let mut shape = vec![*batch];
    for ((slide, &size), &taps) in spec.slides.iter().zip(spatial).zip(taps) {
        let steps = [slide.stride, slide.dilation];
        ensure!(
            steps.iter().all(|step| (1..=LONGEST_STEP).contains(step)),
            "a stride or dilation is 0 or too long"
        );
        ensure!(taps.as_const().is_some_and(i64::is_positive), "a window is empty, or its size is not known");
        shape.push(slide.spread(size, taps) - slide.pad.0 - slide.pad.1);
    }
    shape.push(*filters * groups);
    Ok(Type { dtype: spec.out, shape })
}

fn attended(q: &Type, k: &Type, v: &Type, mask: Option<&Type>) -> Result<Type, String> {
    let ([batch @ .., heads, queries, depth], [.., groups, keys, _], [.., width]) =
        (&q.shape[..], &k.shape[..], &v.shape[..])
    else {
        return Err("the operands need axes for heads, positions and features".into());
    };
    let of = |tail: [&Dim; 3]| Type::new(q.dtype, batch.iter().chain(tail));
    ensure!(
        heads == groups || heads.exact_div(groups).is_some(),
        "{heads} heads do not divide into {groups} groups"
    );
    same(k, &of([groups, keys, depth]))?;
    same(v, &of([groups, keys, width]))?;
    if let Some(mask) = mask {
        same(mask, &of([heads, queries, keys]))?;
    }
    within(Domain::Float, &of([heads, queries, width]))
}
