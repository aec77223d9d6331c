//! Generation from tiny random models, from their files to their text.

mod gguf;
mod memory;
mod reference;
mod refusals;
mod text;
mod tiny;

use std::ops::ControlFlow;

use tensmith::Options;
use tensmith_generate::{Completion, Generator, Plan, Request, Settings};
use tiny::{Tiny, VOCABULARY};

/// Tests run side by side, so each keeps to one thread.
fn settings() -> Settings {
    Settings { options: Options::new().threads(1), ..Settings::default() }
}

#[track_caller]
fn load(model: &Tiny, settings: &Settings) -> Generator {
    Plan::new(model.path(), settings).and_then(Plan::load).unwrap_or_else(|error| panic!("{error}"))
}

fn prompt(length: usize) -> Vec<u32> {
    (0..length).map(|position| ((position * position * 7 + position + 3) % VOCABULARY) as u32).collect()
}

#[track_caller]
fn greedy(generator: &mut Generator, prompt: &[u32], max_tokens: usize) -> Completion {
    let request = Request { max_tokens, ..Request::default() };
    generator
        .generate(prompt, &request, |_| ControlFlow::Continue(()))
        .unwrap_or_else(|error| panic!("{error}"))
}
