//! Encodes x86 instructions with labels and a pool of constants.
//!
//! Invariant: the code is position independent. Its constants follow it, aligned to a cache line.

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};
use rustc_hash::FxHashMap;

use super::step::Masking;

const POOL_ALIGNMENT: usize = 64;

/// An operand of an instruction.
#[derive(Clone, Copy, Debug)]
pub(super) enum Arg {
    Register(Register),
    Memory(MemoryOperand),
    Immediate(i32),
    /// The pool, at this many bytes.
    Constant(usize),
}

impl From<Register> for Arg {
    fn from(register: Register) -> Arg {
        Arg::Register(register)
    }
}

impl From<MemoryOperand> for Arg {
    fn from(memory: MemoryOperand) -> Arg {
        Arg::Memory(memory)
    }
}

impl From<i32> for Arg {
    fn from(number: i32) -> Arg {
        Arg::Immediate(number)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Label(usize);

enum Item {
    Instruction(Code, Vec<Arg>, Masking),
    Jump(Code, Label),
    Label(Label),
}

#[derive(Default)]
pub(super) struct Assembler {
    items: Vec<Item>,
    labels: usize,
    pool: Vec<u32>,
    pooled: FxHashMap<Vec<u32>, usize>,
}

impl Assembler {
    pub fn emit(&mut self, code: Code, args: &[Arg]) {
        self.masked(code, args, Masking::None);
    }

    pub fn masked(&mut self, code: Code, args: &[Arg], masking: Masking) {
        self.items.push(Item::Instruction(code, args.to_vec(), masking));
    }

    /// Puts what `emit` emits before everything else.
    pub fn at_start(&mut self, emit: impl FnOnce(&mut Assembler)) {
        let rest = std::mem::take(&mut self.items);
        emit(self);
        self.items.extend(rest);
    }

    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    pub fn place(&mut self, label: Label) {
        self.items.push(Item::Label(label));
    }

    pub fn label_here(&mut self) -> Label {
        let label = self.label();
        self.place(label);
        label
    }

    /// A branch with a 32-bit displacement.
    pub fn jump(&mut self, code: Code, label: Label) {
        self.items.push(Item::Jump(code, label));
    }

    pub fn constant(&mut self, words: Vec<u32>) -> Arg {
        Arg::Constant(*self.pooled.entry(words).or_insert_with_key(|words| {
            self.pool.extend(words);
            4 * (self.pool.len() - words.len())
        }))
    }

    /// The function, and then its constants.
    pub fn finish(self) -> Result<Vec<u8>, IcedError> {
        let mut encoder = Encoder::new(64);
        let mut end = 0;
        let mut labels = vec![0; self.labels];
        // Where each displacement is, where its instruction ends, and what it is to reach.
        let (mut jumps, mut constants) = (Vec::new(), Vec::new());
        for item in &self.items {
            let start = end;
            match item {
                Item::Label(label) => labels[label.0] = start,
                Item::Jump(code, label) => {
                    end += encoder.encode(&Instruction::with_branch(*code, 0)?, 0)?;
                    jumps.push((end - 4, end, label.0));
                }
                Item::Instruction(code, args, masking) => {
                    end += encoder.encode(&instruction(*code, args, *masking)?, 0)?;
                    if let Some(&Arg::Constant(offset)) =
                        args.iter().find(|arg| matches!(arg, Arg::Constant(_)))
                    {
                        constants.push((
                            start + encoder.get_constant_offsets().displacement_offset(),
                            end,
                            offset,
                        ));
                    }
                }
            }
        }
        let mut bytes = encoder.take_buffer();
        let pool = end.next_multiple_of(POOL_ALIGNMENT);
        bytes.resize(pool, 0xcc);
        bytes.extend(self.pool.iter().flat_map(|word| word.to_le_bytes()));
        let jumps = jumps.into_iter().map(|(at, from, label)| (at, from, labels[label]));
        for (at, from, to) in
            jumps.chain(constants.into_iter().map(|(at, from, offset)| (at, from, pool + offset)))
        {
            bytes[at..at + 4].copy_from_slice(&(to as i32 - from as i32).to_le_bytes());
        }
        Ok(bytes)
    }
}

fn instruction(code: Code, args: &[Arg], masking: Masking) -> Result<Instruction, IcedError> {
    use Arg::{Immediate as I, Memory as M, Register as R};
    let in_pool = M(MemoryOperand::with_base_displ(Register::RIP, 0));
    let args: Vec<Arg> =
        args.iter().map(|&arg| if matches!(arg, Arg::Constant(_)) { in_pool } else { arg }).collect();
    let mut instruction = match args[..] {
        [] => Instruction::with(code),
        [R(a)] => Instruction::with1(code, a)?,
        [M(a)] => Instruction::with1(code, a)?,
        [R(a), R(b)] => Instruction::with2(code, a, b)?,
        [R(a), M(b)] => Instruction::with2(code, a, b)?,
        [R(a), I(b)] => Instruction::with2(code, a, b)?,
        [M(a), R(b)] => Instruction::with2(code, a, b)?,
        [R(a), R(b), R(c)] => Instruction::with3(code, a, b, c)?,
        [R(a), R(b), M(c)] => Instruction::with3(code, a, b, c)?,
        [R(a), R(b), I(c)] => Instruction::with3(code, a, b, c)?,
        [R(a), M(b), I(c)] => Instruction::with3(code, a, b, c)?,
        [M(a), R(b), R(c)] => Instruction::with3(code, a, b, c)?,
        [M(a), R(b), I(c)] => Instruction::with3(code, a, b, c)?,
        [R(a), R(b), R(c), R(d)] => Instruction::with4(code, a, b, c, d)?,
        [R(a), R(b), M(c), R(d)] => Instruction::with4(code, a, b, c, d)?,
        [R(a), R(b), R(c), I(d)] => Instruction::with4(code, a, b, c, d)?,
        [R(a), R(b), M(c), I(d)] => Instruction::with4(code, a, b, c, d)?,
        _ => unreachable!("no instruction has the operands {args:?}"),
    };
    if let Masking::Merge(mask) | Masking::Zero(mask) = masking {
        instruction.set_op_mask(mask);
        instruction.set_zeroing_masking(masking == Masking::Zero(mask));
    }
    Ok(instruction)
}
