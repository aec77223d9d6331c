//! Prints dims in the syntax of the text form, where `/` is floor division.

use std::fmt;

use super::poly::Atom;
use super::{Dim, Repr};

/// Prints a list of dims in brackets.
pub struct Dims<'a>(pub &'a [Dim]);

impl fmt::Display for Dims<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.0.iter().map(Dim::to_string).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}

/// The words that are not names in the text form unless they are quoted.
pub const RESERVED_WORDS: &[&str] =
    &["and", "false", "inf", "nan", "next", "not", "or", "require", "return", "true"];

/// Writes a name from the user's model: bare if it is an identifier, otherwise quoted and escaped.
pub fn write_name(f: &mut dyn fmt::Write, name: &str) -> fmt::Result {
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    if starts_well
        && !RESERVED_WORDS.contains(&name)
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    {
        f.write_str(name)
    } else {
        write!(f, "{name:?}")
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Repr::Const(value) => return write!(f, "{value}"),
            Repr::Invalid => return f.write_str("<overflow>"),
            Repr::Poly(_) => {}
        }
        for (position, term) in self.terms().iter().enumerate() {
            f.write_str(match (position, term.factor < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let mut separator = "";
            if term.factor.unsigned_abs() != 1 || term.atoms.is_empty() {
                write!(f, "{}", term.factor.unsigned_abs())?;
                separator = "*";
            }
            for atom in term.atoms.iter() {
                f.write_str(std::mem::replace(&mut separator, "*"))?;
                match *atom {
                    Atom::Symbol(symbol) => write_name(f, symbol.name())?,
                    Atom::FloorDiv(a, b) => write!(f, "({} / {})", Grouped(a), Grouped(b))?,
                    Atom::Min(a, b) => write!(f, "min({a}, {b})")?,
                    Atom::Max(a, b) => write!(f, "max({a}, {b})")?,
                }
            }
        }
        Ok(())
    }
}

/// Prints a dim in parentheses unless it is a single factor.
struct Grouped(Dim);

impl fmt::Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_single = self.0.as_const().is_some() || self.0.as_atom().is_some();
        if is_single { write!(f, "{}", self.0) } else { write!(f, "({})", self.0) }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
