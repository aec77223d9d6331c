//! What an entry's `build` works from.

use super::{Attribute, Datum};
use crate::{Builder, DType, Dim, Expr, View, Window};

/// The operands of a call, and a value of the declared kind for each attribute.
pub(super) struct Call<'a, 'g> {
    pub g: &'g Builder,
    pub x: &'a [Expr<'g>],
    /// The name for a weight that the call makes.
    pub label: &'a str,
    pub declared: &'a [Attribute],
    pub values: &'a [&'a Datum],
}

const CHECKED: &str = "the attribute has the kind that its entry declares";

impl Call<'_, '_> {
    pub fn value(&self, name: &str) -> &Datum {
        let position = self.declared.iter().position(|attribute| attribute.name == name);
        self.values[position.expect("the entry declares the attribute")]
    }

    pub fn is_given(&self, name: &str) -> bool {
        *self.value(name) != Datum::Absent
    }

    pub fn integer(&self, name: &str) -> isize {
        self.value(name).as_integer().expect(CHECKED) as isize
    }

    pub fn axis(&self) -> isize {
        self.integer("axis")
    }

    pub fn count(&self, name: &str) -> usize {
        self.integer(name).unsigned_abs()
    }

    pub fn size(&self, name: &str) -> Dim {
        self.value(name).as_size().expect(CHECKED)
    }

    pub fn real(&self, name: &str) -> f64 {
        self.value(name).as_real().expect(CHECKED)
    }

    pub fn flag(&self, name: &str) -> bool {
        *self.value(name) == Datum::Bool(true)
    }

    /// The dtype given, or else that of the first operand.
    pub fn dtype(&self, name: &str) -> DType {
        if let Datum::DType(dtype) = self.value(name) { *dtype } else { self.x[0].dtype() }
    }

    pub fn name(&self, name: &str) -> Option<&str> {
        if let Datum::Name(name) = self.value(name) { Some(name) } else { None }
    }

    pub fn view(&self, name: &str) -> &View {
        let Datum::View(view) = self.value(name) else { unreachable!("{CHECKED}") };
        view
    }

    pub fn window(&self) -> &Window {
        let Datum::Window(window) = self.value("window") else { unreachable!("{CHECKED}") };
        window
    }

    pub fn integers(&self, name: &str) -> Vec<isize> {
        self.sizes(name).into_iter().filter_map(Dim::as_const).map(|value| value as isize).collect()
    }

    /// Empty if the attribute is absent.
    pub fn sizes(&self, name: &str) -> Vec<Dim> {
        self.value(name).as_list().unwrap_or(&[]).iter().filter_map(Datum::as_size).collect()
    }
}
