//! Emits the copy between a tile and memory that holds it transposed.
//!
//! Invariant: only the tile's own elements are touched, whatever its size.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32X4, I64};
use cranelift_codegen::ir::{InstBuilder, Value};

use super::ops::LANES;
use super::{Emitter, PLAIN};
use crate::plan::{Transpose, Width};
use crate::wide::WideFunction;
use crate::wide::transpose::SIDE;

/// A matrix in memory: its first element, the bytes between rows, and the bytes of an element.
#[derive(Clone, Copy)]
struct Matrix(Value, Value, i64);

impl Emitter<'_> {
    pub(super) fn transpose(&mut self, copy: &Transpose) {
        let size = copy.storage.bytes() as i64;
        let from = Matrix(self.value(copy.from), self.value(copy.from_stride), size);
        let to = Matrix(self.value(copy.to), self.value(copy.to_stride), size);
        let [rows, columns] = [copy.rows, copy.columns].map(|id| self.value(id));
        if self.extension.is_none() || size != 4 {
            return self.narrow_transpose(copy, [from, to], [rows, columns]);
        }
        let shorter = self.builder.ins().smin(rows, columns);
        let [has_squares, has_none] = [IntCC::SignedGreaterThanOrEqual, IntCC::SignedLessThan]
            .map(|relation| self.builder.ins().icmp_imm_s(relation, shorter, i64::from(SIDE)));
        let arguments = [from.0, from.1, to.0, to.1, rows, columns];
        let callee = self.wide_callee(WideFunction::Transpose(copy.direction), arguments.len());
        self.when(has_squares, &mut |this| _ = this.builder.ins().call(callee, &arguments));
        self.when(has_none, &mut |this| this.narrow_transpose(copy, [from, to], [rows, columns]));
    }

    fn narrow_transpose(&mut self, copy: &Transpose, [from, to]: [Matrix; 2], [rows, columns]: [Value; 2]) {
        let zero = self.builder.ins().iconst(I64, 0);
        let one_element = |this: &mut Self, row: Value, column: Value| {
            let (source, target) = (this.element(from, row, column), this.element(to, column, row));
            let value = this.load(copy.storage, source, Width::Scalar);
            this.store(copy.storage, target, value);
        };
        let by_columns = |this: &mut Self, [first_row, end_row]: [Value; 2], first_column: Value| {
            this.count(first_column, columns, 1, &mut |this, column| {
                this.count(first_row, end_row, 1, &mut |this, row| one_element(this, row, column));
            });
        };
        let by_rows = |this: &mut Self, first_row: Value| {
            this.count(first_row, rows, 1, &mut |this, row| {
                this.count(zero, columns, 1, &mut |this, column| one_element(this, row, column));
            });
        };
        if copy.storage.bytes() != 4 {
            // An inner loop over a few rows, such as an image's channels, would be mostly overhead.
            let [has_many, has_few] = [IntCC::SignedGreaterThanOrEqual, IntCC::SignedLessThan]
                .map(|relation| self.builder.ins().icmp_imm_s(relation, rows, i64::from(SIDE)));
            self.when(has_many, &mut |this| by_columns(this, [zero, rows], zero));
            return self.when(has_few, &mut |this| by_rows(this, zero));
        }
        let [whole_rows, whole_columns] = [rows, columns].map(|end| self.end_of_groups(zero, end, LANES));
        self.count(zero, whole_rows, LANES, &mut |this, row| {
            this.count(zero, whole_columns, LANES, &mut |this, column| {
                this.transpose_square(from, to, row, column)
            });
        });
        by_columns(self, [zero, whole_rows], whole_columns);
        by_rows(self, whole_rows);
    }

    fn element(&mut self, Matrix(first, stride, size): Matrix, row: Value, column: Value) -> Value {
        let down = self.builder.ins().imul(row, stride);
        let across = self.builder.ins().imul_imm_s(column, size);
        let row = self.builder.ins().iadd(first, down);
        self.builder.ins().iadd(row, across)
    }

    /// The addresses of four elements, from the one given downwards.
    fn four_rows(&mut self, matrix: Matrix, row: Value, column: Value) -> [Value; 4] {
        let first = self.element(matrix, row, column);
        [0, 1, 2, 3].map(|row| {
            let down = self.builder.ins().imul_imm_s(matrix.1, row);
            self.builder.ins().iadd(first, down)
        })
    }

    fn transpose_square(&mut self, from: Matrix, to: Matrix, row: Value, column: Value) {
        let [a, b, c, d] = self
            .four_rows(from, row, column)
            .map(|address| self.builder.ins().load(I32X4, PLAIN, address, 0));
        // Takes pieces of `piece` bytes from each vector in turn, from their low halves and then their high ones.
        let mut interleave = |a, b, piece: usize| {
            [0, 8].map(|half| {
                self.shuffle(a, b, &|byte| {
                    byte / piece % 2 * 16 + half + byte / (2 * piece) * piece + byte % piece
                })
            })
        };
        let ([ab_low, ab_high], [cd_low, cd_high]) = (interleave(a, b, 4), interleave(c, d, 4));
        let columns = [interleave(ab_low, cd_low, 8), interleave(ab_high, cd_high, 8)].concat();
        for (address, vector) in self.four_rows(to, column, row).into_iter().zip(columns) {
            self.builder.ins().store(PLAIN, vector, address, 0);
        }
    }
}
