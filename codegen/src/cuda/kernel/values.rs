//! Writes the statements for a kernel's loads, arithmetic and stores.

use tensmith_ir::{DType, Dim};
use tensmith_schedule::kernel::{Address, Affine, InstrKind, Reg, Store};

use super::Writer;
use super::lanes::Lanes;
use crate::cuda::mapping::{Mapping, extent_of};
use crate::cuda::scalar::{self, type_name};

impl Writer<'_> {
    /// The value of `affine` in the first lane.
    fn first(&self, affine: &Affine) -> String {
        self.sizes.sum(
            affine.offset,
            affine.strides.iter().enumerate().map(|(axis, &stride)| (format!("c{axis}"), stride)),
        )
    }

    /// The value of `affine` in lane `l`.
    fn position(&self, affine: &Affine) -> String {
        match affine.strides[self.mapping.spread] {
            Dim::ZERO => self.first(affine),
            stride => format!(
                "{} + {}",
                self.first(affine),
                self.sizes.sum(Dim::ZERO, [("Lanes::at(l)".into(), stride)])
            ),
        }
    }

    fn element(&self, address: &Address) -> String {
        let indirect = address.indirect.map(|index| format!(" + {}", self.lane(index))).unwrap_or_default();
        format!("b{}[{}{indirect}]", address.buffer, self.position(&address.affine))
    }

    /// After a failed check, nothing is reached through an index.
    fn is_guarded(&self, address: &Address) -> bool {
        self.has_checks && address.indirect.is_some()
    }

    /// If the lanes are adjacent at `address`, the call of `function` that moves `value` there, if `condition` holds.
    fn in_vectors(
        &self,
        function: &str,
        address: &Address,
        value: Reg,
        condition: Option<String>,
    ) -> Option<String> {
        let Mapping { spread, vector, .. } = self.mapping;
        let index = address.indirect.map_or(Lanes::Multiple, |index| self.lanes[index.0]);
        let is_adjacent = match address.affine.strides[spread] {
            Dim::ONE => !index.differ(),
            Dim::ZERO => index.are_adjacent(),
            _ => false,
        };
        if !is_adjacent || vector == 1 {
            return None;
        }
        let is_aligned = index != Lanes::Same && self.mapping.is_aligned(&address.affine);
        let alignment = match extent_of(self.kernel, spread).exact_div(vector) {
            Some(_) if is_aligned => "WHOLE",
            None if is_aligned => "ALIGNED",
            _ => "ANYWHERE",
        };
        let indirect =
            address.indirect.map(|index| format!(" + {}", self.first_lane(index))).unwrap_or_default();
        let left = condition.map_or("left".into(), |condition| format!("{condition} ? left : 0"));
        let first = self.first(&address.affine);
        Some(format!(
            "Lanes::{function}<{alignment}>(v{}, b{} + ({first}{indirect}), {left});",
            value.0, address.buffer
        ))
    }

    fn first_lane(&self, value: Reg) -> String {
        format!("v{}{}", value.0, if self.has_lanes(value) { "[0]" } else { "" })
    }

    /// If `address` passes through shared memory, the call of `function` that moves `value` there.
    fn transposed(&mut self, function: &str, address: &Address, value: Reg) -> Option<String> {
        /// As `Transposer` lays it out: a team has its place, its count, and up to two words of padding.
        const OTHER_TEAM_BYTES: usize = 8 + 4 + 8;

        let run = self.mapping.transposed_run(self.kernel, address).filter(|_| self.has_lanes(value))?;
        let (dtype, teams) = (self.dtype(value), self.mapping.block_teams());
        let bytes = teams * (self.mapping.width() * dtype.size_bytes() + OTHER_TEAM_BYTES);
        self.shared_bytes = self.shared_bytes.max(bytes + size_of::<i64>());
        Some(format!(
            "Transposer<Lanes, {teams}, {run}, {}>::{function}(v{}, b{}, {}, {}, left);",
            type_name(dtype),
            value.0,
            address.buffer,
            self.first(&address.affine),
            self.sizes.of(address.affine.strides[self.mapping.spread]),
        ))
    }

    /// The statement that moves all lanes of `value` at once, if there is one.
    fn moved_whole(&mut self, function: &str, address: &Address, value: Reg) -> Option<String> {
        let condition = self.is_guarded(address).then(|| "ok".into());
        self.in_vectors(function, address, value, condition)
            .or_else(|| self.transposed(function, address, value))
    }

    /// Loads all lanes of `value` at once, or gives the expression for one.
    fn load(&mut self, value: Reg, address: &Address) -> Option<String> {
        let skip = self.skips.get(&value).cloned();
        let address = skip.as_ref().map_or(address, |skip| &skip.address);
        let mut conditions = Vec::from_iter(self.is_guarded(address).then(|| "ok".to_string()));
        conditions.extend(skip.as_ref().map(|skip| format!("!{}", self.lane(skip.condition))));
        let whole = match &skip {
            None => self.moved_whole("load", address, value),
            Some(skip) if self.has_lanes(skip.condition) => None,
            Some(_) => self.in_vectors("load", address, value, Some(conditions.join(" && "))),
        };
        if let Some(statement) = whole {
            self.line(statement);
            return None;
        }
        conditions.extend(self.has_lanes(value).then(|| "Lanes::at(l) < left".into()));
        let (element, name) = (self.element(address), type_name(self.dtype(value)));
        Some(if conditions.is_empty() {
            element
        } else {
            format!("{} ? {element} : {name}()", conditions.join(" && "))
        })
    }

    pub fn compute(&mut self, value: Reg) {
        let (kernel, has_lanes) = (self.kernel, self.has_lanes(value));
        let (dtype, name) = (self.dtype(value), type_name(self.dtype(value)));
        let live = if has_lanes { "Lanes::at(l) < left" } else { "true" };
        // A scan that a thread does alone is declared before its loop.
        let runs_on = matches!(kernel.body[value.0].kind, InstrKind::Scan(..)) && !self.scans_as_a_team();
        if has_lanes && !runs_on {
            self.line(format!("{name} v{}[Lanes::COUNT];", value.0));
        }
        let expression = match kernel.body[value.0].kind {
            InstrKind::Const(number) => scalar::constant(number),
            InstrKind::Tile => "tile[l]".into(),
            InstrKind::Index(ref affine) => self.position(affine),
            InstrKind::Load(ref address) => match (self.load(value, address), dtype) {
                (loaded, DType::Bool) => format!("({}) != 0", loaded.unwrap_or_else(|| self.lane(value))),
                (Some(loaded), _) => loaded,
                (None, _) => return,
            },
            InstrKind::Binary(op, a, b) if !has_lanes => {
                scalar::binary(op, dtype, &self.first_lane(a), &self.first_lane(b))
            }
            InstrKind::Unary(op, x) => scalar::unary(op, dtype, &self.lane(x)),
            InstrKind::Binary(op, a, b) => scalar::binary(op, dtype, &self.lane(a), &self.lane(b)),
            InstrKind::Compare(op, a, b) => scalar::compare(op, &self.lane(a), &self.lane(b)),
            InstrKind::Select(condition, a, b) => {
                scalar::select(dtype, &self.lane(condition), &self.lane(a), &self.lane(b))
            }
            InstrKind::Cast(x)
                if has_lanes && self.has_lanes(x) && dtype.is_half() && self.dtype(x) == DType::F32 =>
            {
                return self.line(format!("Lanes::narrow_all(v{}, v{});", value.0, x.0));
            }
            InstrKind::Cast(x) => scalar::cast(self.dtype(x), dtype, &self.lane(x)),
            InstrKind::Bitcast(x) => format!("bitcast<{name}>({})", self.lane(x)),
            InstrKind::CheckedIndex { index, size } => {
                let size = self.sizes.of(size);
                let checked = format!("checked({}, {size}, ok, fault, step, {})", self.lane(index), value.0);
                if has_lanes { format!("{live} ? {checked} : 0") } else { checked }
            }
            InstrKind::CheckedDivisor(divisor) => {
                let checked =
                    format!("checked_divisor({}, ok, fault, step, {})", self.lane(divisor), value.0);
                if has_lanes { format!("{live} ? {checked} : {name}(1)") } else { checked }
            }
            InstrKind::Scan(op, term) => return self.scan(value, op, term),
            InstrKind::Reduce(..) => unreachable!("the passes compute the totals"),
        };
        self.line(if has_lanes {
            format!("EACH v{}[l] = {expression};", value.0)
        } else {
            format!("const {name} v{} = {expression};", value.0)
        });
    }

    pub fn store(&mut self, store: &Store) {
        let Store { ref address, value, combine, .. } = *store;
        let is_in_lanes = !self.mapping.spreads_a_row(self.kernel) || self.facts.repeats(store);
        if combine.is_none()
            && let Some(statement) = self.moved_whole("store", address, value)
        {
            return self.line(statement);
        }
        let element = self.element(address);
        let stored = combine.map_or_else(
            || self.lane(value),
            |op| {
                let (dtype, wide) = (self.dtype(value), self.dtype(value).widened());
                let old = if dtype == DType::Bool {
                    format!("u8({element} != 0)")
                } else {
                    scalar::cast(dtype, wide, &element)
                };
                scalar::cast(
                    wide,
                    dtype,
                    &scalar::binary(op.binary(), wide, &old, &scalar::cast(dtype, wide, &self.lane(value))),
                )
            },
        );
        let who = if is_in_lanes { "EACH_LIVE" } else { "if (is_leader)" };
        self.line(format!(
            "{who} {}{element} = {stored};",
            if self.is_guarded(address) { "if (ok) " } else { "" }
        ));
    }
}
