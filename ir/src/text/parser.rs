//! A cursor over tokens that reads expressions. Programs and rules each add their own statements.
//!
//! Invariant: no expression is deeper than [`MAX_DEPTH`], so whoever walks one may recurse.

use super::syntax::{INFIX, PREFIX};
use super::{Argument, Diagnostic, Form, Lexer, Name, SourceSpan, Syntax, Token};
use crate::dim::RESERVED_WORDS;

/// How deeply an expression may nest. Each operator of a chain counts.
pub const MAX_DEPTH: usize = 128;

/// The longest source, in bytes.
pub const MAX_SOURCE_BYTES: usize = 256 << 20;

/// An expression and its height.
type Parsed = Result<(Syntax, usize), Diagnostic>;

/// Reads source text with one token of lookahead. Clone it to look further.
#[derive(Clone)]
pub struct Parser<'s> {
    lexer: Lexer<'s>,
    token: Token<'s>,
    span: SourceSpan,
    previous: SourceSpan,
    depth: usize,
}

impl<'s> Parser<'s> {
    /// Starts at the first token of `source`.
    pub fn new(source: &'s str) -> Result<Parser<'s>, Diagnostic> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(SourceSpan::default()
                .error(format!("the text is over the limit of {MAX_SOURCE_BYTES} bytes")));
        }
        let mut lexer = Lexer::new(source);
        let (token, span) = lexer.next_token()?;
        Ok(Parser { lexer, token, span, previous: SourceSpan::default(), depth: 0 })
    }

    /// The token that comes next.
    pub fn token(&self) -> &Token<'s> {
        &self.token
    }

    /// The place of the token that comes next.
    pub fn span(&self) -> SourceSpan {
        self.span
    }

    /// The place of the token that was read last.
    pub fn previous_span(&self) -> SourceSpan {
        self.previous
    }

    /// Reads one token.
    pub fn advance(&mut self) -> Result<Token<'s>, Diagnostic> {
        let (token, span) = self.lexer.next_token()?;
        self.previous = std::mem::replace(&mut self.span, span);
        Ok(std::mem::replace(&mut self.token, token))
    }

    /// Whether the next token is this word or punctuation.
    pub fn at(&self, spelling: &str) -> bool {
        matches!(self.token, Token::Word(text) | Token::Punctuation(text) if text == spelling)
    }

    /// Whether a name comes next, and then this punctuation.
    pub fn at_name_then(&self, punctuation: &str) -> bool {
        matches!(self.token, Token::Word(_) | Token::Quoted(_))
            && matches!(self.lexer.clone().next_token(), Ok((Token::Punctuation(mark), _)) if mark == punctuation)
    }

    /// Reads this word or punctuation if it comes next.
    pub fn eat(&mut self, spelling: &str) -> Result<bool, Diagnostic> {
        Ok(self.at(spelling) && self.advance().map(|_| true)?)
    }

    /// Reads this word or punctuation, which must come next.
    pub fn expect(&mut self, spelling: &str) -> Result<SourceSpan, Diagnostic> {
        if self.eat(spelling)? { Ok(self.previous) } else { Err(self.expected(&format!("`{spelling}`"))) }
    }

    /// "expected `what`, but found" the next token.
    pub fn expected(&self, what: &str) -> Diagnostic {
        let found = match &self.token {
            Token::Word(text) | Token::Punctuation(text) => format!("`{text}`"),
            Token::Quoted(_) => "a quoted name".into(),
            Token::Integer(_) | Token::Float(_) => "a number".into(),
            Token::End => "the end of the text".into(),
        };
        let span = if self.token == Token::End { self.previous } else { self.span };
        span.error(format!("expected {what}, but found {found}"))
    }

    /// Reads a name, bare or quoted.
    pub fn name(&mut self) -> Result<Name, Diagnostic> {
        let text = match &mut self.token {
            Token::Word(word) if !RESERVED_WORDS.contains(word) => (*word).to_owned(),
            Token::Quoted(text) => std::mem::take(text),
            _ => return Err(self.expected("a name")),
        };
        self.advance()?;
        Ok(Name { text, span: self.previous })
    }

    /// Reads items that commas separate, up to and including `close`. A last comma is allowed.
    pub fn separated<T>(
        &mut self,
        close: &str,
        item: &mut dyn FnMut(&mut Self) -> Result<T, Diagnostic>,
    ) -> Result<Vec<T>, Diagnostic> {
        let mut items = Vec::new();
        while !self.eat(close)? {
            items.push(item(self)?);
            if !self.at(close) && !self.eat(",")? {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    /// Reads an expression.
    pub fn expression(&mut self) -> Result<Syntax, Diagnostic> {
        Ok(self.binding_tighter_than(0)?.0)
    }

    /// Reads `value` or `name = value`.
    pub fn argument(&mut self) -> Result<Argument, Diagnostic> {
        self.argument_within(&mut 0)
    }

    fn argument_within(&mut self, height: &mut usize) -> Result<Argument, Diagnostic> {
        let mut name = None;
        if self.at_name_then("=") {
            name = Some(self.name()?);
            self.advance()?;
        }
        Ok(Argument { name, value: self.child(0, height)? })
    }

    /// Reads a part of an expression, and raises `height` to cover it.
    fn child(&mut self, power: u8, height: &mut usize) -> Result<Syntax, Diagnostic> {
        let (child, below) = self.binding_tighter_than(power)?;
        *height = (*height).max(below + 1);
        Ok(child)
    }

    fn binding_tighter_than(&mut self, power: u8) -> Parsed {
        self.depth += 1;
        self.within_limit(self.depth)?;
        let (mut left, mut height) = self.primary()?;
        loop {
            let start = left.span;
            let form = if self.eat("[")? {
                height += 1;
                Form::Index(Box::new(left), self.separated("]", &mut |parser| parser.child(0, &mut height))?)
            } else if let Some((function, power)) = self.operator(INFIX, power)? {
                height += 1;
                let right = self.child(power, &mut height)?;
                Form::Call(function, [left, right].map(|value| Argument { name: None, value }).into())
            } else {
                self.depth -= 1;
                return Ok((left, height));
            };
            self.within_limit(height)?;
            left = Syntax { form, span: start.to(self.previous) };
        }
    }

    fn within_limit(&self, depth: usize) -> Result<(), Diagnostic> {
        if depth <= MAX_DEPTH {
            return Ok(());
        }
        let message = format!("this expression nests deeper than the limit of {MAX_DEPTH}");
        Err(self.previous.error(message).with_help("give its parts names"))
    }

    fn operator(&mut self, table: &[(&str, &str, u8)], above: u8) -> Result<Option<(Name, u8)>, Diagnostic> {
        let Some(&(_, function, power)) = table.iter().find(|row| row.2 > above && self.at(row.0)) else {
            return Ok(None);
        };
        self.advance()?;
        Ok(Some((Name { text: function.into(), span: self.previous }, power)))
    }

    fn primary(&mut self) -> Parsed {
        let (start, mut height) = (self.span, 0);
        let form = if let Some((function, power)) = self.operator(PREFIX, 0)? {
            let value = self.child(power, &mut height)?;
            match (function.text.as_str(), &value.form) {
                ("neg", Form::Integer(number)) => Form::Integer(-number),
                ("neg", Form::Float(number)) => Form::Float(-number),
                _ => Form::Call(function, vec![Argument { name: None, value }]),
            }
        } else if self.eat("(")? {
            let inner = self.child(0, &mut height)?;
            self.expect(")")?;
            inner.form
        } else if self.eat("[")? {
            Form::List(self.separated("]", &mut |parser| parser.child(0, &mut height))?)
        } else if let Some(literal) = self.literal() {
            self.advance()?;
            literal
        } else if let (Token::Word(word), true) =
            (self.token.clone(), self.at_name_then("(") && !self.at("return"))
        {
            self.advance()?;
            self.advance()?;
            let arguments = self.separated(")", &mut |parser| parser.argument_within(&mut height))?;
            Form::Call(Name { text: word.into(), span: start }, arguments)
        } else if matches!(&self.token, Token::Quoted(_))
            || matches!(self.token, Token::Word(word) if !RESERVED_WORDS.contains(&word))
        {
            Form::Name(self.name()?.text)
        } else {
            return Err(self.expected("an expression"));
        };
        Ok((Syntax { form, span: start.to(self.previous) }, height))
    }

    fn literal(&self) -> Option<Form> {
        Some(match self.token {
            Token::Integer(value) => Form::Integer(value),
            Token::Float(value) => Form::Float(value),
            Token::Word("inf") => Form::Float(f64::INFINITY),
            Token::Word("nan") => Form::Float(f64::NAN),
            Token::Word(word @ ("true" | "false")) => Form::Bool(word == "true"),
            _ => return None,
        })
    }
}
