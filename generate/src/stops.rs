//! Ends a text before the first of some strings, as its pieces come.
//!
//! Invariant: nothing is passed on that could turn out to be the start of such a string.

pub(crate) struct StopStrings<'a> {
    strings: &'a [String],
    held: String,
    is_stopped: bool,
}

impl<'a> StopStrings<'a> {
    /// None of `strings` is empty.
    pub fn new(strings: &'a [String]) -> StopStrings<'a> {
        StopStrings { strings, held: String::new(), is_stopped: false }
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The text that `piece` settles.
    pub fn push(&mut self, piece: &str) -> String {
        if self.is_stopped {
            return String::new();
        }
        self.held.push_str(piece);
        // The one that ends first, so that the borders of the pieces do not matter.
        let found = self.strings.iter().filter_map(|string| {
            let start = self.held.find(string)?;
            Some((start + string.len(), start))
        });
        if let Some((_, start)) = found.min() {
            self.is_stopped = true;
            self.held.truncate(start);
            return std::mem::take(&mut self.held);
        }
        let may_begin =
            |&start: &usize| self.strings.iter().any(|string| string.starts_with(&self.held[start..]));
        let unsettled = self.held.char_indices().map(|(start, _)| start).find(may_begin);
        self.held.drain(..unsettled.unwrap_or(self.held.len())).collect()
    }

    /// What was held back, once no more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[test]
fn the_text_ends_at_the_same_place_however_it_is_cut() {
    let strings = ["abcd", "bc", "é\n"].map(String::from);
    for (text, expected, is_stopped) in [
        ("xabcd", "xa", true),
        ("abab é é\nbc", "abab é ", true),
        ("acb é", "acb é", false),
        ("bc", "", true),
    ] {
        let chars: Vec<char> = text.chars().collect();
        for size in 1..=chars.len() {
            let mut stops = StopStrings::new(&strings);
            let passed: String =
                chars.chunks(size).map(|piece| stops.push(&String::from_iter(piece))).collect();
            assert_eq!(
                (passed + &stops.finish(), stops.is_stopped()),
                (expected.into(), is_stopped),
                "{text}"
            );
        }
    }
}
