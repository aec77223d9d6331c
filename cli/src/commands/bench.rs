//! `tensmith bench`.
//!
//! Invariant: a timed run does what a service's would. It borrows its inputs and reuses its outputs.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tensmith::{Bytes, Elapsed, Inputs, Instance, Program, Tensors, counted};

use crate::flags::{CompileFlags, Subject, positive};
use crate::inputs::{InputFiles, or_random};
use crate::output::Output;
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    subject: Subject,

    /// How many runs to time, after two to warm up
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = positive())]
    runs: usize,

    /// Time each kernel, beside the ceilings of this machine
    #[arg(long)]
    profile: bool,

    /// Write the page of `explain`, with the times of --profile
    #[arg(long, value_name = "FILE", requires = "profile")]
    html: Option<PathBuf>,

    /// Measure what a rule, or a family of rules, gains, by timing the model without it too
    #[arg(long, value_name = "RULE")]
    ablate: Option<String>,

    /// Print one line of JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: CompileFlags,
}

const WARM_UP_RUNS: usize = 2;

impl Bench {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let files = InputFiles::read(&self.subject.inputs)?;
        let start = Instant::now();
        let output = self.html.as_deref().map(|path| Output { flag: "--html", path });
        let model = self.subject.open_sparing(output, &self.flags)?;
        let options = self.subject.seeded(self.subject.carrying(self.flags.options()?));
        let program = tensmith::compile(&model, &options)?;
        let compiling = start.elapsed();
        let tensors = or_random(files.fitted_to(&model)?, &program)?;
        let inputs = tensors.as_inputs();
        let start = Instant::now();
        let mut runner = self.start(&program, &inputs)?;
        let first_result = compiling + start.elapsed();
        program.notes().iter().for_each(note);

        runner.time(&inputs, WARM_UP_RUNS)?;
        let [low, median, high] = quartiles(runner.time(&inputs, self.runs)?);
        let peak = peak_rss_bytes();
        let mut json = json!({
            "first_result_ms": first_result.as_secs_f64() * 1e3,
            "median_ms": median * 1e3,
            "quartiles_ms": [low * 1e3, high * 1e3],
            "runs": self.runs,
            "peak_rss_bytes": peak,
        });
        let mut lines = vec![
            format!("first result  {} ({} to compile)", Elapsed(first_result), Elapsed(compiling)),
            format!(
                "median        {} of {} (quartiles {} to {})",
                elapsed(median),
                counted(self.runs, "run"),
                elapsed(low),
                elapsed(high)
            ),
        ];
        lines.extend(peak.map(|bytes| format!("peak memory   {}", Bytes(bytes))));

        if let Some(rule) = &self.ablate {
            let ablated = tensmith::compile(&model, &options.disable_rule(rule))?;
            let (with, without) = (program.explain_for(&inputs)?, ablated.explain_for(&inputs)?);
            if with.kept() == without.kept() {
                note(format_args!("`{rule}` changes nothing in this model, so any difference is noise"));
            }
            let ([with, without], [low, gain, high]) =
                self.compare(&mut runner, &mut self.start(&ablated, &inputs)?, &inputs)?;
            json["ablation"] = json!({
                "rule": rule,
                "median_with_ms": with * 1e3,
                "median_ms": without * 1e3,
                "gain": gain,
                "gain_quartiles": [low, high],
            });
            let verdict = if low <= 1.0 && 1.0 <= high { ", which is within the noise" } else { "" };
            lines.push(format!("in turns      {} with it, {} without", elapsed(with), elapsed(without)));
            lines.push(format!(
                "gain          {gain:.3}× from {rule} (quartiles {low:.3} to {high:.3}){verdict}"
            ));
        }
        if self.profile {
            let profile = program.profile(&inputs, self.runs)?;
            json["profile"] = serde_json::from_str::<Value>(&profile.to_json())?;
            lines.push(format!("\n{profile}"));
            if let Some(path) = &self.html {
                program.explain_for(&inputs)?.with_profile(&profile)?.save_html(path)?;
                note(format_args!("wrote {}", path.display()));
            }
        }
        if self.json { say(json) } else { say(lines.join("\n")) }
    }

    fn start(&self, program: &Program, inputs: Inputs<'_>) -> Result<Runner, Failure> {
        let mut instance = program.instance()?;
        Ok(Runner { outputs: instance.run(inputs)?, instance, carries: self.subject.carries() })
    }

    /// The median time of each, and the quartiles of `other`'s time over `base`'s. The two take turns, so
    /// that a noisy spell hits both, and each timed run follows one of its own, so that its caches are warm.
    fn compare(
        &self,
        base: &mut Runner,
        other: &mut Runner,
        inputs: Inputs<'_>,
    ) -> Result<([f64; 2], [f64; 3]), Failure> {
        other.time(inputs, WARM_UP_RUNS)?;
        let mut pairs = Vec::new();
        for _ in 0..self.runs {
            pairs.push([base.time(inputs, 2)?[1], other.time(inputs, 2)?[1]]);
        }
        let medians = [0, 1].map(|side| quartiles(pairs.iter().map(|pair| pair[side]).collect())[1]);
        Ok((medians, quartiles(pairs.iter().map(|[with, without]| without / with.max(1e-9)).collect())))
    }
}

/// An instance that has run once, with the outputs of that run to write into.
struct Runner {
    instance: Instance,
    outputs: Tensors,
    /// If so, each run starts with nothing carried, since the same inputs suit no other length.
    carries: bool,
}

impl Runner {
    /// The seconds that each of `runs` runs takes.
    fn time(&mut self, inputs: Inputs<'_>, runs: usize) -> Result<Vec<f64>, Failure> {
        let mut outputs = self.outputs.as_outputs();
        let mut run = || {
            if self.carries {
                self.instance.reset_state();
            }
            let start = Instant::now();
            self.instance.run_into(inputs, &mut outputs)?;
            Ok(start.elapsed().as_secs_f64())
        };
        (0..runs).map(|_| run()).collect()
    }
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|fraction| {
        let at = fraction * (values.len() - 1) as f64;
        values[at.floor() as usize] * (1.0 - at.fract()) + values[at.ceil() as usize] * at.fract()
    })
}

fn elapsed(seconds: f64) -> Elapsed {
    Elapsed(Duration::from_secs_f64(seconds))
}

/// The most memory that the process has had resident, where the system says.
pub(super) fn peak_rss_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

#[test]
fn quartiles_interpolate() {
    assert_eq!(quartiles(vec![7.0]), [7.0; 3]);
    assert_eq!(quartiles(vec![4.0, 1.0, 3.0, 2.0]), [1.75, 2.5, 3.25]);
}
