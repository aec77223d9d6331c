//! Gives registers to a straight run of steps, and emits it.
//!
//! Invariant: only the pinned registers and the slots of invariants mean anything before or after the
//! run. When registers run out, the value whose next use is furthest away goes to memory.

use iced_x86::{Code, Register};
use rustc_hash::FxHashMap;

use super::assemble::Arg;
use super::function::{Function, STAGING_SLOT};
use super::memory::{LOAD, STORE};
use super::step::{Masking, Operand, Value, WideStep};

/// A value in memory is worth a free register if it has this many uses among as many next steps.
const BURST: usize = 3;

struct Allocator<'f, 's> {
    function: &'f mut Function<'s>,
    /// The value in each register that is not pinned.
    contents: Vec<Option<Value>>,
    /// The steps that have yet to use each value, last first.
    uses: FxHashMap<Value, Vec<usize>>,
    /// The stack slot of each local that was evicted.
    spilled: FxHashMap<Value, usize>,
    free_slots: Vec<usize>,
    next_slot: usize,
    /// What the current step reads, which must stay where it is.
    held: Vec<Value>,
}

pub(super) fn emit(function: &mut Function, steps: &[WideStep]) {
    let mut uses: FxHashMap<Value, Vec<usize>> = FxHashMap::default();
    for (position, step) in steps.iter().enumerate().rev() {
        step.uses().into_iter().for_each(|value| uses.entry(value).or_default().push(position));
    }
    let contents = vec![None; function.extension.registers() - function.pinned.len()];
    let next_slot = function.first_free_slot();
    let mut allocator = Allocator {
        function,
        contents,
        uses,
        spilled: FxHashMap::default(),
        free_slots: Vec::new(),
        next_slot,
        held: Vec::new(),
    };
    for (position, step) in steps.iter().enumerate() {
        allocator.held = step.uses();
        for value in step.uses() {
            let upcoming = allocator.uses.entry(value).or_default();
            let in_burst = upcoming.len() >= BURST && upcoming[upcoming.len() - BURST] < position + BURST;
            upcoming.pop();
            if in_burst && allocator.contents.iter().filter(|content| content.is_none()).count() > 1 {
                allocator.fetch(value);
            }
        }
        allocator.step(step);
        allocator.release();
    }
    allocator.function.slots = allocator.next_slot.max(allocator.function.slots);
}

impl Allocator<'_, '_> {
    fn step(&mut self, step: &WideStep) {
        match *step {
            WideStep::Plain(code, ref operands, masking) => self.plain(code, operands, masking),
            WideStep::Commutative(code, [result, a, b]) => {
                let [a, b] = self.resident_first(a, b);
                self.plain(
                    code,
                    &[Operand::Def(result, 4), Operand::Use(a, 4), Operand::Any(b)],
                    Masking::None,
                );
            }
            WideStep::MultiplyAdd(forms, values) => self.multiply_add(forms, values),
            WideStep::Overwriting(code, values) => self.overwrite(code, values),
            WideStep::LaneStage(elements) | WideStep::Unstage(elements) => {
                self.function.copy_tail(step, elements)
            }
        }
    }

    fn plain(&mut self, code: Code, operands: &[Operand], masking: Masking) {
        for operand in operands {
            if let Operand::Use(value, _) = *operand {
                self.fetch(value);
            }
        }
        let mut args: Vec<Arg> = operands.iter().map(|&operand| self.read(operand)).collect();
        if let Operand::Def(result, lane_bytes) = operands[0] {
            // An instruction reads its operands before it writes, so their registers will do.
            self.release_registers();
            let number = self.register_of(result).unwrap_or_else(|| self.claim(result));
            args[0] = self.function.extension.register(number, lane_bytes).into();
        }
        self.function.asm.masked(code, &args, masking);
    }

    fn read(&mut self, operand: Operand) -> Arg {
        match operand {
            Operand::Def(..) => Register::None.into(),
            Operand::Use(value, lane_bytes) => {
                let number = self.fetch(value);
                self.function.extension.register(number, lane_bytes).into()
            }
            Operand::Any(value) => self.place(value),
            Operand::Elements(elements) => self.function.address(elements).into(),
            Operand::Staging => self.function.slot(STAGING_SLOT).into(),
            Operand::Register(register) => register.into(),
            Operand::Memory(memory) => memory.into(),
            Operand::Immediate(number) => number.into(),
        }
    }

    /// Overwrites an operand that ends here, or else a copy of the addend.
    fn multiply_add(&mut self, [a_mem_c, a_b_mem, c_a_mem]: [Code; 3], [result, a, b, c]: [Value; 4]) {
        let (a, b) = if self.is_spare(b) { (b, a) } else { (a, b) };
        let (code, target, [second, third]) = match self.resident_first(b, c) {
            _ if self.is_spare(c) || !self.is_spare(a) => (c_a_mem, c, self.resident_first(a, b)),
            [first, _] if first == b => (a_b_mem, a, [b, c]),
            _ => (a_mem_c, a, [c, b]),
        };
        self.overwrite(code, [result, target, second, third]);
    }

    /// Writes over `target` if it ends here, and else over a copy.
    fn overwrite(&mut self, code: Code, [result, target, second, third]: [Value; 4]) {
        let second = self.read(Operand::Use(second, 4));
        let third = self.place(third);
        let number = match self.register_of(target) {
            Some(number) if self.is_spare(target) => number,
            _ => self.copy(target, result),
        };
        self.contents[number] = Some(result);
        self.function.asm.emit(code, &[self.function.vector(number), second, third]);
    }

    fn resident_first(&self, a: Value, b: Value) -> [Value; 2] {
        if self.register_of(a).is_none() && self.register_of(b).is_some() { [b, a] } else { [a, b] }
    }

    fn next_use(&self, value: Value) -> Option<usize> {
        self.uses.get(&value)?.last().copied()
    }

    /// Whether the value is in a register that the current step may overwrite.
    fn is_spare(&self, value: Value) -> bool {
        self.contents.contains(&Some(value)) && self.next_use(value).is_none()
    }

    fn register_of(&self, value: Value) -> Option<usize> {
        self.contents
            .iter()
            .position(|&content| content == Some(value))
            .or_else(|| self.function.pinned_register(value))
    }

    fn place(&mut self, value: Value) -> Arg {
        match (self.register_of(value), self.spilled.get(&value)) {
            (Some(number), _) => self.function.vector(number),
            (None, Some(&slot)) => self.function.slot(slot).into(),
            (None, None) => self.function.home(value),
        }
    }

    fn fetch(&mut self, value: Value) -> usize {
        self.register_of(value).unwrap_or_else(|| self.copy(value, value))
    }

    /// Puts `value` in a new register, which then holds `name`.
    fn copy(&mut self, value: Value, name: Value) -> usize {
        let source = self.place(value);
        let number = self.claim(name);
        self.function.asm.emit(self.function.extension.pick(LOAD), &[self.function.vector(number), source]);
        number
    }

    fn claim(&mut self, value: Value) -> usize {
        // A value that is already in memory is cheaper to evict than any other.
        let distance = |&number: &usize| match self.contents[number] {
            None => (3, 0),
            Some(held) if self.held.contains(&held) => (0, 0),
            Some(other) => (
                if matches!(other, Value::Local(_)) { 1 } else { 2 },
                self.next_use(other).unwrap_or(usize::MAX),
            ),
        };
        let number = (0..self.contents.len()).rev().max_by_key(distance).unwrap_or(0);
        if let Some(evicted @ Value::Local(_)) = self.contents[number].replace(value)
            && !self.spilled.contains_key(&evicted)
        {
            let slot = self.free_slots.pop().unwrap_or(self.next_slot);
            self.next_slot = self.next_slot.max(slot + 1);
            self.spilled.insert(evicted, slot);
            self.function.asm.emit(
                self.function.extension.pick(STORE),
                &[self.function.slot(slot).into(), self.function.vector(number)],
            );
        }
        number
    }

    /// Frees the registers of the current step's operands that have no more uses.
    fn release_registers(&mut self) {
        for number in 0..self.contents.len() {
            if self.contents[number]
                .is_some_and(|value| self.held.contains(&value) && self.next_use(value).is_none())
            {
                self.contents[number] = None;
            }
        }
    }

    /// Frees their stack slots too, once the step is emitted.
    fn release(&mut self) {
        self.release_registers();
        for value in std::mem::take(&mut self.held) {
            if self.next_use(value).is_none() {
                self.free_slots.extend(self.spilled.remove(&value));
            }
        }
    }
}
