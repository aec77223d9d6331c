//! Prints x86 machine code in Intel's syntax, whether Cranelift or the wide assembler made it.
//!
//! Invariant: the text holds no address. Branch targets are labels, and constants are named by their first word.

use std::fmt::Write;

use iced_x86::{
    Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter, Mnemonic, NumberBase, OpKind,
    SymbolResolver, SymbolResult,
};
use tensmith_ir::distinct;

const BITNESS: u32 = 64;

/// The function that `bytes` begin with. Each of `imports` is the offset of an address that the linker
/// fills in, with the name of what it is the address of.
pub(crate) fn disassemble(bytes: &[u8], imports: Vec<(u64, String)>) -> String {
    let instructions = decode(bytes);
    let labels = distinct(instructions.iter().filter_map(branch_target).collect());

    let names = Names { bytes: bytes.to_vec(), labels: labels.clone(), imports };
    let mut formatter = IntelFormatter::with_options(Some(Box::new(names)), None);
    let options = formatter.options_mut();
    options.set_space_after_operand_separator(true);
    options.set_signed_immediate_operands(true);
    options.set_show_branch_size(false);
    options.set_number_base(NumberBase::Decimal);

    let mut text = String::new();
    for instruction in &instructions {
        if let Ok(label) = labels.binary_search(&instruction.ip()) {
            let _ = writeln!(text, "L{label}:");
        }
        text += "  ";
        formatter.format(instruction, &mut text);
        text += "\n";
    }
    text
}

/// The code ends, and its constants begin, where nothing falls through and no branch leads further.
fn decode(bytes: &[u8]) -> Vec<Instruction> {
    let mut instructions = Vec::new();
    let mut furthest_target = 0;
    for instruction in Decoder::new(BITNESS, bytes, DecoderOptions::NONE) {
        instructions.push(instruction);
        furthest_target = furthest_target.max(branch_target(&instruction).unwrap_or(0));
        let leaves = matches!(instruction.mnemonic(), Mnemonic::Ret | Mnemonic::Jmp | Mnemonic::Ud2);
        if leaves && instruction.next_ip() > furthest_target {
            break;
        }
    }
    instructions
}

fn branch_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

struct Names {
    bytes: Vec<u8>,
    labels: Vec<u64>,
    imports: Vec<(u64, String)>,
}

impl SymbolResolver for Names {
    fn symbol(
        &mut self,
        instruction: &Instruction,
        _: u32,
        operand: Option<u32>,
        address: u64,
        _: u32,
    ) -> Option<SymbolResult<'_>> {
        let name = match instruction.op_kind(operand?) {
            OpKind::NearBranch64 => format!("L{}", self.labels.binary_search(&address).ok()?),
            OpKind::Memory if instruction.is_ip_rel_memory_operand() => {
                let word = self.bytes.get(address as usize..)?.first_chunk()?;
                format!("const_{:08x}", u32::from_le_bytes(*word))
            }
            OpKind::Immediate64 => {
                let extent = instruction.ip()..instruction.next_ip();
                self.imports.iter().find(|(offset, _)| extent.contains(offset))?.1.clone()
            }
            _ => return None,
        };
        Some(SymbolResult::with_string(address, name))
    }
}
