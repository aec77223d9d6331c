//! Facts that follow from a buffer's or a library call's fields.

use super::{Buffer, BufferId, ConvCall, MatMulCall, Operand, Schedule};
use crate::kernel::{Address, Affine, Instr, InstrKind, Reg, Store};
use crate::{BinaryOp, DType, Dim, Kernel, Real, Scalar};

impl Buffer {
    /// The size of its elements together.
    pub fn size_bytes(&self) -> Dim {
        self.len * self.dtype.size_bytes()
    }
}

impl ConvCall {
    /// The shape of the result without its channels: `[n, spatial..]`.
    pub fn row_shape(&self) -> Vec<Dim> {
        let (x, weights) = (&self.x.layout.shape, &self.weights.layout.shape);
        let windows = self
            .spec
            .slides
            .iter()
            .enumerate()
            .map(|(axis, slide)| slide.count(x[axis + 1], weights[axis + 1]));
        [x[0]].into_iter().chain(windows).collect()
    }
}

impl MatMulCall {
    /// The epilogue that takes the bare `f32` product to `out`, rounding once, and its buffers.
    /// It serves a library that can neither scale, add a bias, activate nor narrow.
    pub fn finishing_kernel(&self, out: &Operand, schedule: &Schedule) -> (Kernel, Vec<BufferId>) {
        let (mut body, mut buffers) = (Vec::new(), Vec::new());
        let dtype_of = |buffer: BufferId| schedule.buffers[buffer.0].dtype;
        let mut address = |Operand { buffer, layout }: &Operand| {
            buffers.push(*buffer);
            let affine = Affine { strides: layout.strides.clone(), offset: layout.offset };
            Address { buffer: buffers.len() - 1, affine, indirect: None }
        };
        let push = |body: &mut Vec<Instr>, dtype: DType, kind: InstrKind| {
            body.push(Instr { dtype, kind });
            Reg(body.len() - 1)
        };
        let cast = |body: &mut Vec<Instr>, x: Reg, dtype: DType| {
            if body[x.0].dtype == dtype { x } else { push(body, dtype, InstrKind::Cast(x)) }
        };
        let scale = |body: &mut Vec<Instr>, x: Reg, factor: Real| {
            if factor == Real::ONE {
                return x;
            }
            let factor = push(body, DType::F32, InstrKind::Const(Scalar::from_f64(DType::F32, factor.get())));
            push(body, DType::F32, InstrKind::Binary(BinaryOp::Mul, x, factor))
        };

        let product = push(&mut body, DType::F32, InstrKind::Tile);
        let mut value = scale(&mut body, product, self.alpha);
        if let Some((bias, beta)) = &self.bias {
            let loaded = push(&mut body, dtype_of(bias.buffer), InstrKind::Load(address(bias)));
            let widened = cast(&mut body, loaded, DType::F32);
            let scaled = scale(&mut body, widened, *beta);
            value = push(&mut body, DType::F32, InstrKind::Binary(BinaryOp::Add, value, scaled));
        }
        if let Some(activation) = self.activation {
            value = push(&mut body, DType::F32, InstrKind::Unary(activation, value));
        }
        let value = cast(&mut body, value, dtype_of(out.buffer));
        let stores = vec![Store { address: address(out), value, combine: None }];
        let dtypes = buffers.iter().map(|&buffer| dtype_of(buffer)).collect();
        (
            Kernel { parallel: out.layout.shape.clone(), serial: Vec::new(), buffers: dtypes, body, stores },
            buffers,
        )
    }
}
