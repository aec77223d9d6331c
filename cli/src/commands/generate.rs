//! `tensmith generate`.

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::Value;
use tensmith::Numerics;
use tensmith_generate::{
    CacheFormat, Completion, Generator, Message, Pipelining, Plan, Request, Sampling, Settings, Stop,
    WeightFormat,
};

use super::generate_report::{add_completion, memory_json, summary};
use crate::flags::{CompileFlags, positive};
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Generate {
    /// A folder, a GGUF file, or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: String,

    /// The message to answer, or the text to continue if the model has no chat template [default: standard input]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the prompt from a file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,

    /// A system message for the chat template
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "perplexity"])]
    system: Option<String>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,

    /// Hold a conversation: after any prompt, answer each line of standard input
    #[arg(long, conflicts_with_all = ["raw", "perplexity"])]
    chat: bool,

    /// End the text before this string; it may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// The most new tokens
    #[arg(long, value_name = "N", default_value_t = Request::default().max_tokens)]
    max_tokens: usize,

    /// Go on after the model ends its text
    #[arg(long)]
    ignore_eos: bool,

    /// Score the prompt as plain text instead of continuing it
    #[arg(long)]
    perplexity: bool,

    /// Show the context and the memory, and load nothing
    #[arg(long)]
    dry_run: bool,

    /// Print one line of JSON instead of streaming the text
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    sampling: SamplingFlags,

    #[command(flatten)]
    memory: MemoryFlags,

    #[command(flatten)]
    flags: CompileFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingFlags {
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,

    /// Choose among the K likeliest tokens
    #[arg(long, value_name = "K", value_parser = positive())]
    top_k: Option<usize>,

    /// Choose among the fewest tokens that have this probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,

    /// The same seed gives the same text
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Memory and devices")]
struct MemoryFlags {
    /// f32, f16, q8 or q4
    #[arg(long, value_name = "FORMAT", default_value = "f32")]
    weights: WeightFormat,

    /// The cache of keys and values: f32, f16 or q8
    #[arg(long, value_name = "FORMAT", default_value = "f32")]
    kv: CacheFormat,

    /// The longest context wanted; one that does not fit is cut to a multiple of 256
    #[arg(long, value_name = "N|auto", default_value = "auto", value_parser = context)]
    context: Context,

    /// The most tokens of the prompt that run at once [default: 128, or 1024 on one GPU]
    #[arg(long, value_name = "N", value_parser = positive())]
    chunk: Option<usize>,

    /// A smaller model with the same vocabulary, to decode speculatively
    #[arg(long, value_name = "MODEL")]
    draft: Option<String>,

    /// The most tokens that the draft proposes at a time
    #[arg(long, value_name = "N", default_value_t = Settings::default().draft_tokens, value_parser = positive())]
    draft_tokens: usize,

    /// The number of layers on each --device [default: in proportion to their memory]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    split: Option<Vec<usize>>,

    /// Whether devices overlap their work on the prompt: auto, on or off
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pipeline_parallel: Pipelining,
}

#[derive(Clone, Copy)]
struct Context(Option<usize>);

fn context(text: &str) -> Result<Context, &'static str> {
    match text.parse() {
        Ok(tokens @ 1..) => Ok(Context(Some(tokens))),
        _ if text == "auto" => Ok(Context(None)),
        _ => Err("write a number of tokens, or auto"),
    }
}

impl Generate {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let SamplingFlags { temperature, top_k, top_p, seed } = self.sampling;
        let sampling = Sampling { temperature, top_k, top_p, seed };
        let request = Request {
            max_tokens: self.max_tokens,
            sampling,
            ignores_end: self.ignore_eos,
            stop_strings: self.stop.clone(),
        };
        request.check()?;
        let text = self.prompt_text()?;

        let plan = Plan::new(&self.model, &self.settings()?)?;
        plan.notes().iter().for_each(note);
        let mut report = memory_json(plan.memory());
        if self.dry_run {
            return if self.json { say(report) } else { say(plan.memory()) };
        }
        let _ = writeln!(std::io::stderr(), "{}", plan.memory());
        let takes_template = plan.tokenizer().has_chat_template() && !self.raw && !self.perplexity;
        let opening = text.as_deref().unwrap_or_default();
        let prompt = match self.chat || self.system.is_some() || takes_template {
            true => plan.tokenizer().encode_chat(self.system.as_deref(), opening)?,
            false => plan.tokenizer().encode(opening)?,
        };
        if !self.perplexity && text.is_some() {
            plan.check_prompt(&prompt)?;
        }
        let mut generator = plan.load()?;
        generator.notes().iter().for_each(note);

        if self.perplexity {
            let perplexity = generator.perplexity(&prompt)?;
            report["prompt_tokens"] = prompt.len().into();
            report["perplexity"] = perplexity.into();
            return if self.json {
                say(report)
            } else {
                say(format_args!("perplexity {perplexity:.4} over {} tokens", prompt.len()))
            };
        }
        if self.chat {
            return self.converse(&mut generator, text, &request, &report);
        }
        self.answer(&mut generator, &prompt, &request, report).map(drop)
    }

    /// A conversation may start without one.
    fn prompt_text(&self) -> Result<Option<String>, Failure> {
        Ok(match (&self.prompt, &self.prompt_file) {
            (Some(text), _) => Some(text.clone()),
            (None, Some(path)) => Some(tensmith::read_text(path)?),
            (None, None) if self.chat || self.dry_run => None,
            (None, None) if std::io::stdin().is_terminal() => {
                return Err("there is no prompt\nhelp: give --prompt or --chat, or pipe the text in"
                    .to_owned()
                    .into());
            }
            (None, None) => {
                let text = std::io::read_to_string(std::io::stdin()).map_err(unreadable_input)?;
                // As a file is read.
                Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
            }
        })
    }

    fn converse(
        &self,
        generator: &mut Generator,
        opening: Option<String>,
        request: &Request,
        report: &Value,
    ) -> Result<(), Failure> {
        let next_line = || {
            if std::io::stdin().is_terminal() {
                let _ = write!(std::io::stderr(), "> ");
            }
            std::io::stdin().lines().next()
        };
        let mut messages = Vec::from_iter(self.system.clone().map(Message::System));
        for question in opening.map(Ok).into_iter().chain(std::iter::from_fn(next_line)) {
            let question = question.map_err(unreadable_input)?;
            if question.trim().is_empty() {
                continue;
            }
            messages.push(Message::User(question));
            let prompt = generator.tokenizer().encode_conversation(&messages)?;
            let completion = self.answer(generator, &prompt, request, report.clone())?;
            if completion.stop == Stop::Reader {
                break;
            }
            messages.push(Message::Assistant(completion.text));
        }
        Ok(())
    }

    /// Generates a text, and prints it.
    fn answer(
        &self,
        generator: &mut Generator,
        prompt: &[u32],
        request: &Request,
        mut report: Value,
    ) -> Result<Completion, Failure> {
        let (mut out, mut printed) = (std::io::stdout(), Ok(()));
        let completion = generator.generate(prompt, request, |text| {
            if !self.json {
                printed = out.write_all(text.as_bytes()).and_then(|()| out.flush());
            }
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        if let Some(cause) = printed.err().filter(|cause| cause.kind() != std::io::ErrorKind::BrokenPipe) {
            return Err(format!("cannot print: {cause}").into());
        }
        if self.json {
            add_completion(&mut report, &completion);
            say(report)?;
        } else {
            say("")?;
            let _ = writeln!(std::io::stderr(), "{}", summary(&completion));
        }
        Ok(completion)
    }

    fn settings(&self) -> Result<Settings, Failure> {
        let MemoryFlags { weights, kv, context, chunk, draft_tokens, pipeline_parallel, .. } = self.memory;
        Ok(Settings {
            weights,
            cache: kv,
            context: context.0,
            rounds_activations: self.flags.numerics != Numerics::Exact,
            chunk,
            devices: self.flags.devices()?,
            split: self.memory.split.clone(),
            pipelining: pipeline_parallel,
            draft: self.memory.draft.clone(),
            draft_tokens,
            options: self.flags.options_without_devices()?,
        })
    }
}

fn unreadable_input(cause: std::io::Error) -> String {
    format!("cannot read standard input: {cause}")
}
