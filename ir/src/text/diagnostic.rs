//! Mistakes in source text, and how they are shown.

use std::fmt;

/// A range of bytes of the source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct SourceSpan {
    pub start: usize,
    pub end: usize,
    /// Tells apart the parts of an inlined op, which all have the bytes of its call. It is 0 for any other.
    pub part: usize,
}

impl SourceSpan {
    /// From the start of this span to the end of `last`.
    pub fn to(self, last: SourceSpan) -> SourceSpan {
        SourceSpan { end: last.end, ..self }
    }

    /// A mistake at this place.
    pub fn error(self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: self, message: message.into(), help: None }
    }

    /// "unknown `kind` `name`", with the nearest of `known` as the remedy.
    pub fn unknown<'a>(self, kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Diagnostic {
        let help = nearest_name(name, known).map(|nearest| format!("did you mean `{nearest}`?"));
        Diagnostic { help, ..self.error(format!("unknown {kind} `{name}`")) }
    }
}

/// The one of `known` that `name` is most likely a slip for.
pub fn nearest_name<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    /// Distances cost the square of the length.
    const LONGEST: usize = 200;
    let allowed = name.len().div_ceil(3);
    let similar = known
        .into_iter()
        .filter(|other| name.len() <= LONGEST && other.len().abs_diff(name.len()) <= allowed);
    let (distance, nearest) = similar.map(|other| (strsim::osa_distance(name, other), other)).min()?;
    (distance <= allowed).then_some(nearest)
}

/// A mistake, before it is joined with its source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Diagnostic {
    pub span: SourceSpan,
    pub message: String,
    pub help: Option<String>,
}

impl Diagnostic {
    /// The same mistake, with a remedy.
    pub fn with_help(self, help: impl Into<String>) -> Diagnostic {
        Diagnostic { help: Some(help.into()), ..self }
    }

    /// Finds the mistake in `source`, which was read from `file`.
    pub fn locate(self, file: &str, source: &str) -> TextError {
        /// Characters shown on each side of the place, since a line of data can be megabytes long.
        const CONTEXT: usize = 100;
        let (before, after) = source.split_at(source.floor_char_boundary(self.span.start));
        let lead = before.rsplit('\n').next().unwrap_or("").trim_start_matches('\u{feff}');
        let column = lead.chars().count();
        let visible = |c: char| if c.is_control() { ' ' } else { c };
        let lead: String = lead.chars().skip(column.saturating_sub(CONTEXT)).map(visible).collect();
        let rest: String = after.lines().next().unwrap_or("").chars().take(CONTEXT).map(visible).collect();
        let marked = rest.char_indices().take_while(|&(at, _)| self.span.start + at < self.span.end).count();
        let (indent, carets) = (" ".repeat(column.min(CONTEXT)), "^".repeat(marked.max(1)));
        let (message, help) = match self.message.split_once("\nhelp: ") {
            Some((message, help)) => (message.to_owned(), Some(help.to_owned())),
            None => (self.message, self.help),
        };
        let line = before.matches('\n').count() + 1;
        let margin = " ".repeat(line.to_string().len());
        let excerpt = format!(" {line} | {lead}{}\n {margin} | {indent}{carets}", rest.trim_end());
        TextError(Box::new(Located { file: file.into(), line, column: column + 1, message, excerpt, help }))
    }
}

/// A mistake in a `.tir` or `.rules` text. It prints its place, the line with a caret, and a remedy.
#[derive(Clone, PartialEq, Eq)]
pub struct TextError(Box<Located>);

#[derive(Clone, PartialEq, Eq)]
struct Located {
    file: String,
    line: usize,
    column: usize,
    message: String,
    excerpt: String,
    help: Option<String>,
}

impl TextError {
    /// The line and the column, both counted from 1.
    pub fn position(&self) -> (usize, usize) {
        (self.0.line, self.0.column)
    }

    /// What is wrong.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }
}

impl fmt::Display for TextError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Located { file, line, column, message, excerpt, help } = &*self.0;
        write!(f, "{file}:{line}:{column}: {message}\n{excerpt}")?;
        help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

/// The same as `Display`, so that an `unwrap` shows the caret.
impl fmt::Debug for TextError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for TextError {}
