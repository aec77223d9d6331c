//! Emits blocks, loops and conditions, and passes the variables along them.
//!
//! Invariant: a variable is assigned only in code that [`Emitter::repeat`] or [`Emitter::when`] joins. Each passes
//! on every variable, and Cranelift removes the parameters of those that do not change.

use cranelift_codegen::cursor::Cursor;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{Block, BlockArg, InstBuilder, Type, Value};

use super::Emitter;

/// A position in [`Emitter::variables`].
#[derive(Clone, Copy)]
pub(super) struct Variable(usize);

impl Emitter<'_> {
    /// A block that has no place yet.
    pub(super) fn new_block(&mut self) -> Block {
        self.builder.func.dfg.make_block()
    }

    pub(super) fn new_parameter(&mut self, block: Block, ty: Type) -> Value {
        self.builder.func.dfg.append_block_param(block, ty)
    }

    /// Goes on in `block`, after the one that has just ended.
    pub(super) fn enter(&mut self, block: Block) {
        self.builder.func.layout.append_block(block);
        self.builder.goto_bottom(block);
    }

    /// A new variable, which lasts to the end of its statement.
    pub(super) fn variable(&mut self, initial: Value) -> Variable {
        self.variables.push(initial);
        Variable(self.variables.len() - 1)
    }

    pub(super) fn read(&self, variable: Variable) -> Value {
        self.variables[variable.0]
    }

    pub(super) fn assign(&mut self, variable: Variable, value: Value) {
        self.variables[variable.0] = value;
    }

    /// Runs `body` at `start`, and then at each counter that it gives that is below `end`.
    pub(super) fn repeat(
        &mut self,
        start: Value,
        end: Value,
        body: &mut dyn FnMut(&mut Self, Value) -> Value,
    ) {
        let (top, after, live) = (self.new_block(), self.new_block(), self.variables.len());
        let counter = self.new_parameter(top, I64);
        let first = self.arguments(Some(start));
        self.builder.ins().jump(top, &first);
        self.enter_with_variables(top);

        let next = body(self, counter);
        self.variables.truncate(live);
        let again = self.builder.ins().icmp(IntCC::SignedLessThan, next, end);
        let later = self.arguments(Some(next));
        self.builder.ins().brif(again, top, &later, after, &[]);
        self.enter(after);
    }

    /// Runs `body` at `start`, `start + step`, and so on, below `end`. That may be never.
    pub(super) fn count(
        &mut self,
        start: Value,
        end: Value,
        step: i64,
        body: &mut dyn FnMut(&mut Self, Value),
    ) {
        let any = self.builder.ins().icmp(IntCC::SignedLessThan, start, end);
        self.when(any, &mut |this| {
            this.repeat(start, end, &mut |this, counter| {
                body(this, counter);
                this.builder.ins().iadd_imm_s(counter, step)
            });
        });
    }

    pub(super) fn when(&mut self, condition: Value, body: &mut dyn FnMut(&mut Self)) {
        let (then, after, live) = (self.new_block(), self.new_block(), self.variables.len());
        let unchanged = self.arguments(None);
        self.builder.ins().brif(condition, then, &[], after, &unchanged);
        self.enter(then);

        body(self);
        self.variables.truncate(live);
        let changed = self.arguments(None);
        self.builder.ins().jump(after, &changed);
        self.enter_with_variables(after);
    }

    /// What a jump passes to a block that takes the variables.
    fn arguments(&self, counter: Option<Value>) -> Vec<BlockArg> {
        counter.iter().chain(&self.variables).map(|&value| value.into()).collect()
    }

    fn enter_with_variables(&mut self, block: Block) {
        for position in 0..self.variables.len() {
            let ty = self.type_of(self.variables[position]);
            self.variables[position] = self.new_parameter(block, ty);
        }
        self.enter(block);
    }
}
