//! Text generation with tensmith, in the memory that you have.
//!
//! A [`Plan`] builds a model's graphs from its `config.json` and safetensors, and fits the context to each
//! device's memory without allocating any. Loading it gives a [`Generator`], which has reserved all that
//! it will need.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use tensmith_generate::{Plan, Request, Settings, WeightFormat};
//!
//! let settings = Settings { weights: WeightFormat::Q8, ..Settings::default() };
//! let plan = Plan::new("HuggingFaceTB/SmolLM2-135M-Instruct", &settings)?;
//! println!("{}", plan.memory());
//! let prompt = plan.tokenizer().encode_chat(None, "Why is the sky blue?")?;
//! plan.load()?.generate(&prompt, &Request::default(), |text| ControlFlow::Continue(print!("{text}")))?;
//! # Ok::<(), tensmith_generate::Error>(())
//! ```
//!
//! Invariant: it uses only the public API of `tensmith`. Unlike that, its own API may change.

#![forbid(unsafe_code)]

mod blueprint;
mod chat;
mod checkpoint;
mod config;
mod decoder;
mod error;
mod fit;
mod generator;
mod gguf;
mod network;
mod plan;
mod ranks;
mod sampling;
mod settings;
mod source;
mod stops;
mod storage;
mod tokenizer;

pub use chat::Message;
pub use error::{Error, Result};
pub use fit::{DeviceBytes, MemoryPlan};
pub use generator::{Completion, Generator, Request, Stop};
pub use plan::Plan;
pub use sampling::Sampling;
pub use settings::{Pipelining, Settings};
pub use storage::{CacheFormat, WeightFormat};
pub use tokenizer::Tokenizer;
