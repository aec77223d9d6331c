//! Emits a plan as one Cranelift function, with the signature of [`crate::call::Entry`].
//!
//! Invariant: a node's value is remembered only while the block that defined it dominates the code
//! being emitted.

mod flow;
mod ops;
mod spaced;
mod sweep;
mod transpose;

use std::mem::offset_of;

use cranelift_codegen::cursor::FuncCursor;
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, ExtFuncData, ExternalName, FuncRef, Function, InstBuilder, MemFlagsData, Signature,
    UserFuncName, Value,
};
use cranelift_codegen::isa::TargetIsa;
use flow::Variable;
use rustc_hash::FxHashMap;

use crate::FailedCheck;
use crate::lane::{Id, Op, cone};
use crate::plan::{LoopPlan, Range, Stmt, Width};
use crate::wide::{Extension, WideFunction};

/// Kernels neither assume alignment nor catch faults.
const PLAIN: MemFlagsData = MemFlagsData::new().with_notrap();

/// The name by which a kernel's function calls its wide loop of this number.
pub(crate) fn wide_name(number: usize) -> String {
    format!("wide{number}")
}

/// The function of `plan`, and the wide loops that it calls, if the processor has `extension`.
pub(crate) fn emit(
    plan: &LoopPlan,
    isa: &dyn TargetIsa,
    extension: Option<Extension>,
) -> (Function, Vec<WideFunction>) {
    let mut signature = Signature::new(isa.default_call_conv());
    signature.params.extend([AbiParam::new(I64); 2]);
    signature.returns.push(AbiParam::new(I32));
    let mut function = Function::with_name_signature(UserFuncName::testcase("kernel"), signature);
    let mut emitter = Emitter {
        builder: FuncCursor::new(&mut function),
        plan,
        extension,
        values: vec![None; plan.nodes.len()],
        bound: Vec::new(),
        variables: Vec::new(),
        totals: FxHashMap::default(),
        callees: FxHashMap::default(),
        fault: None,
        wide: Vec::new(),
    };
    let entry = emitter.new_block();
    let [arguments, report] = [emitter.new_parameter(entry, I64), emitter.new_parameter(entry, I64)];
    emitter.enter(entry);
    emitter.bind(plan.arguments, arguments);
    emitter.statements(&plan.body);
    emitter.finish_with(0);
    if let Some(fault) = emitter.fault {
        emitter.enter(fault);
        let fields =
            [offset_of!(FailedCheck, instr), offset_of!(FailedCheck, index), offset_of!(FailedCheck, size)];
        for (position, offset) in fields.into_iter().enumerate() {
            let value = emitter.builder.func.dfg.block_params(fault)[position];
            emitter.builder.ins().store(PLAIN, value, report, offset as i32);
        }
        emitter.finish_with(1);
    }
    let wide = emitter.wide;
    (function, wide)
}

struct Emitter<'a> {
    builder: FuncCursor<'a>,
    plan: &'a LoopPlan,
    extension: Option<Extension>,
    values: Vec<Option<Value>>,
    /// The nodes that have values, in the order in which they got them.
    bound: Vec<Id>,
    /// What each [`Variable`] holds in the code being emitted.
    variables: Vec<Value>,
    totals: FxHashMap<usize, Variable>,
    callees: FxHashMap<String, FuncRef>,
    /// The block that reports the fields of a failed check, which it is passed.
    fault: Option<Block>,
    wide: Vec<WideFunction>,
}

impl Emitter<'_> {
    fn finish_with(&mut self, status: i64) {
        let status = self.builder.ins().iconst(I32, status);
        self.builder.ins().return_(&[status]);
    }

    fn statements(&mut self, body: &[Stmt]) {
        for stmt in body {
            let mut uses = Vec::new();
            stmt.uses(&mut uses);
            self.hoist(&uses);
            let outer_variables = self.variables.len();
            match stmt {
                Stmt::Loop(range, body) => self.nest(&[*range], &[], &mut |this| this.statements(body)),
                Stmt::If(condition, body) => {
                    let condition = self.value(*condition);
                    self.when(condition, &mut |this| this.scoped(&mut |this| this.statements(body)));
                }
                Stmt::Effects(effects) => self.evaluate(effects),
                Stmt::Accumulate(totals, body) => {
                    for total in totals {
                        let initial = self.value(total.initial);
                        let variable = self.variable(initial);
                        self.totals.insert(total.result, variable);
                    }
                    self.statements(body);
                    for total in totals {
                        let result = self.read(self.totals[&total.result]);
                        self.bind(total.result, result);
                    }
                }
                Stmt::Sweep(sweep) => self.sweep(sweep),
                Stmt::Transpose(copy) => self.transpose(copy),
            }
            self.variables.truncate(outer_variables);
        }
    }

    fn bind(&mut self, id: Id, value: Value) {
        self.values[id] = Some(value);
        self.bound.push(id);
    }

    fn scoped(&mut self, body: &mut dyn FnMut(&mut Self)) {
        let outside = self.bound.len();
        body(self);
        for id in self.bound.drain(outside..) {
            self.values[id] = None;
        }
    }

    fn value(&mut self, id: Id) -> Value {
        self.evaluate(&[id]);
        self.values[id].expect("a node has a value once it is evaluated")
    }

    fn evaluate(&mut self, roots: &[Id]) {
        for id in cone(&self.plan.nodes, roots, &|id| self.values[id].is_some()) {
            assert!(self.try_node(id), "node {id} is used outside the loop that supplies its operands");
        }
    }

    /// Computes whatever `uses` need that can be computed here.
    fn hoist(&mut self, uses: &[Id]) {
        for id in cone(&self.plan.nodes, uses, &|id| self.values[id].is_some()) {
            if !self.plan.nodes[id].per_lane {
                self.try_node(id);
            }
        }
    }

    fn try_node(&mut self, id: Id) -> bool {
        let node = &self.plan.nodes[id];
        let operands: Option<Vec<Value>> = node.args.iter().map(|&arg| self.values[arg]).collect();
        let Some(operands) = operands.filter(|_| !matches!(node.op, Op::Given(_))) else { return false };
        let value = self.operation(node, &operands, Width::Scalar);
        self.bind(id, value);
        true
    }

    /// Emits `body` inside `ranges`, computing what `uses` need as far out as it can be.
    fn nest(&mut self, ranges: &[Range], uses: &[Id], body: &mut dyn FnMut(&mut Self)) {
        self.hoist(uses);
        let [range, inner @ ..] = ranges else { return body(self) };
        let [start, end] = [range.start, range.end].map(|id| self.value(id));
        self.repeat(start, end, &mut |this, counter| {
            let mut step = counter;
            this.scoped(&mut |this| {
                this.bind(range.counter, counter);
                step = this.value(range.step);
                this.nest(inner, uses, body);
            });
            this.builder.ins().iadd(counter, step)
        });
    }

    /// The end of the whole groups of `group`, a power of two, that fit in `start..end`.
    fn end_of_groups(&mut self, start: Value, end: Value, group: i64) -> Value {
        let length = self.builder.ins().isub(end, start);
        let whole = self.builder.ins().band_imm_s(length, -group);
        self.builder.ins().iadd(start, whole)
    }

    /// Each of its parameters has 64 bits.
    fn wide_callee(&mut self, function: WideFunction, parameters: usize) -> FuncRef {
        let mut signature = Signature::new(cranelift_codegen::isa::CallConv::SystemV);
        signature.params.resize(parameters, AbiParam::new(I64));
        let callee = self.callee(&wide_name(self.wide.len()), signature);
        self.wide.push(function);
        callee
    }

    fn callee(&mut self, name: &str, signature: Signature) -> FuncRef {
        *self.callees.entry(name.into()).or_insert_with(|| {
            let signature = self.builder.func.import_signature(signature);
            self.builder.func.import_function(ExtFuncData {
                name: ExternalName::testcase(name),
                signature,
                colocated: false,
                patchable: false,
            })
        })
    }
}
