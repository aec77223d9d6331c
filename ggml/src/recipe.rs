//! A piece of a ggml graph with no address, name or free size in it.
//!
//! Invariant: a model depends on its recipe and its weights alone, so equal recipes share a program.

use tensmith::{Builder, Dim, Expr, Model, Tensor};

use crate::ops::{self, Call, Operand, Params};
use crate::sizes::{Shape, Size, Solution};
use crate::tensor::Format;
use crate::views::Part;

#[derive(PartialEq, Eq, Hash)]
pub struct Recipe {
    pub values: Vec<Value>,
    /// Positions in `values`.
    pub outputs: Vec<usize>,
    pub sizes: Solution,
}

#[derive(PartialEq, Eq, Hash)]
pub struct Value {
    pub format: Format,
    /// For blocks, the last axis counts values and not bytes.
    pub shape: Shape,
    pub source: Source,
}

#[derive(PartialEq, Eq, Hash)]
pub enum Source {
    /// Read from memory on every run.
    Input {
        strides: Option<Shape>,
    },
    /// The next of the weights.
    Weight,
    View {
        of: usize,
        parts: Vec<Part<Size>>,
    },
    Op {
        name: &'static str,
        params: Params,
        operands: Vec<Option<usize>>,
    },
}

pub fn input_name(value: usize) -> String {
    format!("in{value}")
}

pub fn output_name(position: usize) -> String {
    format!("out{position}")
}

impl Recipe {
    /// `names` has ggml's name for each value, for messages.
    pub fn model(&self, weights: &[Tensor], names: &[String]) -> tensmith::Result<Model> {
        Model::build(|g| {
            let (mut built, mut weights) = (Vec::<Operand<'_>>::new(), weights.iter().cloned());
            for (position, (Value { format, shape, source }, name)) in
                self.values.iter().zip(names).enumerate()
            {
                g.set_origin(name);
                let shape = shape.map(|size| self.sizes.dim(size));
                let stored = match source {
                    Source::Input { strides } => {
                        self.input(g, &input_name(position), *format, shape, strides)
                    }
                    Source::Weight => g.weight(name, weights.next().expect("a tensor for each weight")),
                    Source::View { of, parts } => self.view(built[*of].stored, parts, shape),
                    Source::Op { name, params, operands } => {
                        let operands =
                            operands.iter().map(|operand| operand.map(|value| built[value])).collect();
                        let call = Call { g, operands, params: *params, shape };
                        ops::emit(name, &call).cast(format.dtype()).reshape(shape)
                    }
                };
                built.push(Operand { stored, format: *format });
            }
            for (position, &value) in self.outputs.iter().enumerate() {
                g.output(&output_name(position), built[value].stored);
            }
        })
    }

    fn input<'g>(
        &self,
        g: &'g Builder,
        name: &str,
        format: Format,
        mut shape: [Dim; 4],
        strides: &Option<Shape>,
    ) -> Expr<'g> {
        if let Format::Blocks(blocks) = format {
            shape[3] = shape[3].floor_div(blocks.block_values()) * blocks.block_bytes();
        }
        match strides {
            Some(strides) => {
                g.strided_input(name, format.dtype(), &shape, &strides.map(|size| self.sizes.dim(size)))
            }
            None => g.input(name, format.dtype(), shape),
        }
    }

    fn view<'g>(&self, whole: Expr<'g>, parts: &[Part<Size>], shape: [Dim; 4]) -> Expr<'g> {
        let reshaped = whole.reshape(parts.iter().map(|part| self.sizes.dim(part.extent)));
        let sliced = (0..).zip(parts).fold(reshaped, |x, (position, part)| {
            x.slice(position, part.start, part.axis.map_or(Dim::ONE, |axis| shape[axis]))
        });
        let mut order: Vec<usize> = (0..parts.len()).collect();
        order.sort_by_key(|&position| parts[position].axis);
        sliced.permute(&order).reshape(shape)
    }
}
