//! The decoding loop, with or without a draft.
//!
//! Invariant: every token of the text is chosen from the model's own logits. A proposal only saves a run,
//! when it turns out to be that token.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::decoder::Decoder;
use crate::sampling::log_probability;
use crate::stops::StopStrings;
use crate::tokenizer::TextStream;
use crate::{Error, MemoryPlan, Result, Sampling, Tokenizer};

/// A draft stops proposing after a token to which it gives less probability than this.
const LEAST_CONFIDENCE: f64 = 0.5;

/// A loaded model. It compiles nothing more, and allocates nothing more on its devices.
pub struct Generator {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) target: Decoder,
    pub(crate) draft: Option<Decoder>,
    pub(crate) memory: MemoryPlan,
    pub(crate) notes: Vec<String>,
}

/// What to generate.
#[derive(Clone, Debug)]
pub struct Request {
    /// The most new tokens.
    pub max_tokens: usize,
    /// How they are chosen.
    pub sampling: Sampling,
    /// Whether to go on after a token that ends the text.
    pub ignores_end: bool,
    /// The text ends before the first of these that it comes to.
    pub stop_strings: Vec<String>,
}

impl Default for Request {
    fn default() -> Request {
        Request {
            max_tokens: 256,
            sampling: Sampling::default(),
            ignores_end: false,
            stop_strings: Vec::new(),
        }
    }
}

impl Request {
    /// Fails if a setting is out of its range.
    pub fn check(&self) -> Result<()> {
        if self.stop_strings.iter().any(String::is_empty) {
            return Err(Error::Settings("a stop string is empty\nhelp: leave it out".into()));
        }
        self.sampling.check()
    }
}

/// Why the text ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The model ended it.
    End,
    /// It has [`Request::max_tokens`].
    MaxTokens,
    /// The context is full.
    Context,
    /// It came to one of [`Request::stop_strings`].
    String,
    /// The reader wanted no more.
    Reader,
}

/// The generated text, and how it came about.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without special tokens.
    pub text: String,
    /// The new tokens, with the one that ended the text.
    pub tokens: Vec<u32>,
    /// Why there are no more.
    pub stop: Stop,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How many of those, from its start, were in the cache already, and were not read again.
    pub cached_tokens: usize,
    /// From the start to the first new token.
    pub prompt_time: Duration,
    /// From the first new token to the last.
    pub decode_time: Duration,
    /// How many tokens the draft proposed.
    pub proposed: usize,
    /// How many of them were right.
    pub accepted: usize,
}

impl Completion {
    /// The speed up to the first new token.
    pub fn prompt_tokens_per_s(&self) -> f64 {
        rate(self.prompt_tokens - self.cached_tokens, self.prompt_time)
    }

    /// The speed after it, or 0 if no token came after it.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.tokens.len().saturating_sub(1), self.decode_time)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}

pub(crate) fn check_prompt(prompt: &[u32], memory: &MemoryPlan) -> Result<()> {
    let (length, context) = (prompt.len(), memory.context);
    let help = match memory.limiting_device.map(|row| &memory.devices[row].name) {
        Some(device) => format!("shorten it, give {device} more --memory, or use narrower --kv or --weights"),
        None => "shorten it, or raise --context if the model was trained for more".into(),
    };
    match length {
        0 => Err(Error::Settings(
            "the prompt has no tokens\nhelp: give the model some text to go on from".into(),
        )),
        _ if length > context => Err(Error::Settings(format!(
            "the prompt has {length} tokens, but the context holds {context}\nhelp: {help}"
        ))),
        _ => Ok(()),
    }
}

impl Generator {
    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The context, and the bytes on each device.
    pub fn memory(&self) -> &MemoryPlan {
        &self.memory
    }

    /// What the compiler had to say, such as ops that left their device.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Continues `prompt`, and hands `reader` each piece of text as soon as it is whole.
    ///
    /// What the prompt has in common with the start of the last call's prompt and text is not read again.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        request: &Request,
        mut reader: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Completion> {
        check_prompt(prompt, &self.memory)?;
        request.check()?;
        let Generator { tokenizer, target, draft, memory, .. } = self;
        let (start, mut first_token_at) = (Instant::now(), None);
        let mut history = prompt.to_vec();
        let mut stream = TextStream::new(tokenizer);
        let mut stops = StopStrings::new(&request.stop_strings);
        // What the stream has given, and what of that has got past the stop strings.
        let (mut streamed, mut text) = (String::new(), String::new());
        let mut pass_on = |settled: String| {
            text.push_str(&settled);
            if settled.is_empty() { ControlFlow::Continue(()) } else { reader(&settled) }
        };
        let (mut proposed, mut accepted) = (0, 0);
        // How much of the history each model's cache holds.
        let cached_tokens = target.cached_start(prompt);
        let (mut cached, mut draft_cached) = (cached_tokens, 0);
        if let Some(draft) = draft.as_mut().filter(|draft| prompt.len() < draft.reach) {
            let past = draft.cached_start(prompt);
            draft.feed(&prompt[past..], past, 1)?;
            draft_cached = prompt.len();
        }

        let stop = 'text: loop {
            let known = history.len();
            let wanted = request.max_tokens - (known - prompt.len());
            if wanted == 0 || known > memory.context {
                break if wanted == 0 { Stop::MaxTokens } else { Stop::Context };
            }
            if let Some(draft) = draft.as_mut().filter(|_| first_token_at.is_some()) {
                let most = (target.logit_rows() - 1).min(wanted - 1).min(memory.context - known);
                while history.len() < known + most && history.len() <= draft.reach {
                    draft.feed(&history[draft_cached..], draft_cached, 1)?;
                    draft_cached = history.len();
                    let choices = tokenizer.size.min(draft.vocabulary);
                    let logits = &draft.logits(0, 1)?[..choices];
                    let token = request.sampling.choose(logits, history.len())?;
                    history.push(token);
                    if log_probability(logits, token)? < LEAST_CONFIDENCE.ln() {
                        break;
                    }
                }
            }

            let rows = history.len() - known + 1;
            target.feed(&history[cached..], cached, rows)?;
            let proposals = history.split_off(known);
            proposed += proposals.len();
            let scores = target.scores(known..known + rows, &request.sampling)?;
            for row in 0..rows {
                cached = history.len();
                let token = scores.choose(row, tokenizer.size, &request.sampling, cached)?;
                history.push(token);
                first_token_at.get_or_insert_with(Instant::now);
                let was_proposed = proposals.get(row) == Some(&token);
                accepted += usize::from(was_proposed);
                if let Some(piece) = stream.push(token)? {
                    streamed.push_str(&piece);
                    if pass_on(stops.push(&piece)).is_break() {
                        break 'text Stop::Reader;
                    }
                    if stops.is_stopped() {
                        break 'text Stop::String;
                    }
                }
                if !request.ignores_end && tokenizer.end_tokens.contains(&token) {
                    break 'text Stop::End;
                }
                if !was_proposed {
                    break;
                }
            }
            draft_cached = draft_cached.min(cached);
        };

        let end = Instant::now();
        let (tokens, first_token_at) = (history.split_off(prompt.len()), first_token_at.unwrap_or(start));
        // The text may end in bytes that the stream holds, since more might have followed.
        let whole = tokenizer.decode(&tokens)?;
        let rest = stops.push(whole.strip_prefix(&streamed).unwrap_or_default()) + &stops.finish();
        if stop == Stop::Reader {
            text.push_str(&rest);
        } else {
            let _ = pass_on(rest);
        }
        let stop = if stops.is_stopped() { Stop::String } else { stop };
        let (prompt_time, decode_time) = (first_token_at - start, end - first_token_at);
        Ok(Completion {
            text,
            tokens,
            stop,
            prompt_tokens: prompt.len(),
            cached_tokens,
            prompt_time,
            decode_time,
            proposed,
            accepted,
        })
    }

    /// The exponential of the mean surprise at each token after the first. Text longer than the context is
    /// scored in separate windows.
    pub fn perplexity(&mut self, tokens: &[u32]) -> Result<f64> {
        let (Generator { target, memory, .. }, mut surprise) = (self, 0.0);
        if tokens.len() < 2 {
            return Err(Error::Settings("perplexity needs a text of at least two tokens".into()));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= target.vocabulary) {
            return Err(Error::Settings(format!("token {token} is outside the model's vocabulary")));
        }
        let (size, mut expected) = (target.chunk, tokens[1..].iter());
        for window in tokens[..tokens.len() - 1].chunks(memory.context) {
            for (index, chunk) in window.chunks(size).enumerate() {
                target.feed(chunk, index * size, chunk.len())?;
                for (row, &next) in (0..chunk.len()).zip(&mut expected) {
                    surprise -= log_probability(target.logits(row, 1)?, next)?;
                }
            }
        }
        Ok((surprise / (tokens.len() - 1) as f64).exp())
    }
}
