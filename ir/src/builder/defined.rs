//! The builder's side of the ops that users define.

use super::{Builder, Expr};
use crate::Origins;
use crate::registry::{Datum, Item};
use crate::text::{Definition, Definitions, Parser, Token};

impl Builder {
    /// Defines ops for [`Builder::call`], each by a name and a body in the text form.
    ///
    /// A call is built as its body, so it fuses and runs on every device. Reports name the op beside the ops that
    /// came from it, and rules that are given the same text can match it and call it by its name.
    #[track_caller]
    pub fn define(&self, text: &str) {
        let mut definitions = self.definitions();
        let read = Parser::new(text).and_then(|mut parser| {
            definitions.read(&mut parser)?;
            while *parser.token() != Token::End {
                definitions.read(&mut parser)?;
            }
            Ok(())
        });
        match read {
            Ok(()) => self.set_definitions(definitions),
            Err(mistake) => _ = self.fail(mistake.locate("<text>", text)),
        }
    }

    pub(crate) fn definitions(&self) -> Definitions {
        self.state.borrow().definitions.clone()
    }

    pub(crate) fn set_definitions(&self, definitions: Definitions) {
        self.state.borrow_mut().definitions = definitions;
    }

    /// The parameters take the operands, and then the attributes.
    pub(super) fn call_defined<'g>(
        &'g self,
        definition: &Definition,
        operands: &[Expr<'g>],
        attributes: &[Datum],
    ) -> Expr<'g> {
        let operands = operands.iter().copied().map(Item::Tensor);
        let arguments = operands.chain(attributes.iter().cloned().map(Item::Datum)).collect();
        let result = definition.build(self, arguments).and_then(|result| match result {
            Item::Tensor(tensor) => Ok(tensor),
            Item::Datum(datum) => datum.to_expr(self, datum.natural_dtype(), ""),
        });
        result.unwrap_or_else(|cause| self.fail(cause))
    }

    /// Calls `build`, and adds the op `name` to the origins of what that builds.
    pub(crate) fn within_op<T>(&self, name: &str, build: impl FnOnce() -> T) -> T {
        let mut origins = self.origins();
        origins.merge(&Origins::named(format!("{name} in {}", origins.first())));
        let outer = self.state.borrow_mut().origin.replace(origins);
        let result = build();
        self.state.borrow_mut().origin = outer;
        result
    }
}
