//! Has functions load the sizes that change with every run of a decoder, so that one recorded graph serves them all.
//!
//! Those are the sizes that depend on a *position*: a symbol that says where a state is written.

use tensmith_ir::{Dim, Symbol, distinct};
use tensmith_schedule::{Role, Schedule};

use super::Call;

/// The positions of one schedule.
#[derive(Default)]
pub struct Positions(Vec<Symbol>);

impl Positions {
    /// There are none unless it has a state.
    pub fn of(schedule: &Schedule) -> Positions {
        let mut symbols: Vec<Symbol> = Vec::new();
        for launch in schedule.steps.iter().filter_map(|step| step.action.launch()) {
            for store in &schedule.kernels[launch.kernel.0].stores {
                let buffer = launch.buffers[store.address.buffer];
                if let Role::State(_) = schedule.buffers[buffer.0].role {
                    symbols.extend(store.address.affine.offset.symbols());
                }
            }
        }
        Positions(distinct(symbols))
    }

    /// Whether `size` is passed by its address.
    pub fn moves(&self, size: Dim) -> bool {
        size.symbols().iter().any(|symbol| self.0.contains(symbol))
    }

    /// Makes `call` take the address of each size that moves. Only a copy from the host writes there, so
    /// the function loads them before it waits for the launch before.
    pub fn load_in(&self, call: &mut Call) {
        for (position, _) in call.sizes.iter().enumerate().filter(|(_, size)| self.moves(**size)) {
            // The parameters come first and in order, so the first with these digits is this one.
            let by_value = format!("i64 n{position}");
            call.function.text =
                call.function.text.replacen(&by_value, &format!("const i64* p{position}"), 1);
            call.function.prepend(&format!("const {by_value} = *p{position};"));
        }
    }
}
