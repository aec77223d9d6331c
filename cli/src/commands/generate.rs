//! `tensmith generate`.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;

use serde_json::{Value, json};
use tensmith_generate::{
    CacheFormat, Completion, MemoryPlan, Pipelining, Plan, Request, Sampling, Settings, Stop, WeightFormat,
};

use crate::flags::{CompileFlags, positive};
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Generate {
    /// A folder, or a Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: String,

    /// The message to answer, or the text to continue if the model has no chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present_any = ["prompt_file", "dry_run"])]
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

    /// The most tokens of the prompt that run at once
    #[arg(long, value_name = "N", default_value_t = Settings::default().chunk, value_parser = positive())]
    chunk: usize,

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
        sampling.check()?;
        let text = match &self.prompt_file {
            Some(path) => tensmith::read_text(path)?,
            None => self.prompt.clone().unwrap_or_default(),
        };

        let plan = Plan::new(&self.model, &self.settings()?)?;
        plan.notes().iter().for_each(note);
        let mut report = memory_json(plan.memory());
        if self.dry_run {
            return if self.json { say(report) } else { say(plan.memory()) };
        }
        let _ = writeln!(std::io::stderr(), "{}", plan.memory());
        let is_chat =
            self.system.is_some() || (plan.tokenizer().has_chat_template() && !self.raw && !self.perplexity);
        let prompt = match is_chat {
            true => plan.tokenizer().encode_chat(self.system.as_deref(), &text)?,
            false => plan.tokenizer().encode(&text)?,
        };
        if !self.perplexity {
            plan.check_prompt(&prompt)?;
        }
        let mut generator = plan.load()?;
        generator.notes().iter().for_each(note);
        report["prompt_tokens"] = prompt.len().into();

        if self.perplexity {
            let perplexity = generator.perplexity(&prompt)?;
            report["perplexity"] = perplexity.into();
            return if self.json {
                say(report)
            } else {
                say(format_args!("perplexity {perplexity:.4} over {} tokens", prompt.len()))
            };
        }
        let request = Request { max_tokens: self.max_tokens, sampling, ignores_end: self.ignore_eos };
        let (mut out, mut printed) = (std::io::stdout(), Ok(()));
        let completion = generator.generate(&prompt, &request, |text| {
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
            return say(report);
        }
        say("")?;
        let _ = writeln!(std::io::stderr(), "{}", summary(&completion));
        Ok(())
    }

    fn settings(&self) -> Result<Settings, Failure> {
        let MemoryFlags { weights, kv, context, chunk, draft_tokens, pipeline_parallel, .. } = self.memory;
        Ok(Settings {
            weights,
            cache: kv,
            context: context.0,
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

fn memory_json(memory: &MemoryPlan) -> Value {
    let devices = memory.devices.iter().map(|device| {
        json!({
            "name": device.name, "layers": device.layers.len(), "weights": device.weights, "cache": device.cache,
            "workspace": device.workspace, "draft": device.draft, "pipeline": device.pipeline,
            "total": device.total, "limit": device.limit,
        })
    });
    json!({
        "context": memory.context,
        "planned_bytes": memory.total_bytes(),
        "devices": devices.collect::<Vec<_>>(),
        "limiting_device": memory.limiting_device.map(|row| &memory.devices[row].name),
        "pipelined": memory.is_pipelined,
    })
}

fn add_completion(report: &mut Value, completion: &Completion) {
    report["text"] = completion.text.as_str().into();
    report["tokens"] = completion.tokens.as_slice().into();
    report["stop"] = match completion.stop {
        Stop::End => "eos",
        Stop::MaxTokens => "max_tokens",
        Stop::Context => "context",
        Stop::Reader => "reader",
    }
    .into();
    report["prompt_tokens_per_s"] = completion.prompt_tokens_per_s().into();
    report["decode_tokens_per_s"] = completion.decode_tokens_per_s().into();
    report["draft_proposed"] = completion.proposed.into();
    report["draft_accepted"] = completion.accepted.into();
    report["peak_rss_bytes"] = super::bench::peak_rss_bytes().into();
}

fn summary(completion: &Completion) -> String {
    let Completion { prompt_tokens, proposed, accepted, .. } = completion;
    let mut line = format!(
        "{prompt_tokens} prompt tokens at {:.0}/s, {} new tokens at {:.1}/s",
        completion.prompt_tokens_per_s(),
        completion.tokens.len(),
        completion.decode_tokens_per_s()
    );
    if *proposed > 0 {
        line += &format!("; {accepted} of the draft's {proposed} were right");
    }
    line + match completion.stop {
        Stop::MaxTokens => "; stopped by --max-tokens",
        Stop::Context => "; stopped because the context is full",
        Stop::End | Stop::Reader => "",
    }
}
