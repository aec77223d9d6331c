//! `tensmith run`.

use std::path::PathBuf;
use std::time::Instant;

use tensmith::Elapsed;

use crate::flags::{CompileFlags, Subject};
use crate::inputs::{InputFiles, or_random, types};
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    subject: Subject,

    /// Write the outputs to a .npz, .safetensors or .npy file
    #[arg(long, value_name = "FILE")]
    outputs: Option<PathBuf>,

    /// Compare with the reference interpreter, and find the rule or kernel behind any mismatch
    #[arg(long)]
    verify: bool,

    #[command(flatten)]
    flags: CompileFlags,
}

/// Outputs of at most this many elements in all are printed.
const PRINTED_ELEMENTS: usize = 32;

impl Run {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let files = InputFiles::read(&self.subject.inputs)?;
        let start = Instant::now();
        let model = self.subject.open()?;
        let program = tensmith::compile(&model, &self.flags.options()?)?;
        let mut compiling = start.elapsed();

        let tensors = or_random(files.fitted_to(&model)?, &program)?;
        let inputs = tensors.as_inputs();
        let start = Instant::now();
        let explanation = program.explain_for(&inputs)?;
        compiling += start.elapsed();
        program.notes().iter().for_each(note);

        let start = Instant::now();
        let outputs = program.instance()?.run(&inputs)?;
        let running = start.elapsed();
        if let Some(path) = &self.outputs {
            outputs.save(path)?;
        }

        say(explanation.summary())?;
        if outputs.iter().map(|(_, tensor)| tensor.len().max(1)).sum::<usize>() <= PRINTED_ELEMENTS {
            outputs.iter().try_for_each(|(name, tensor)| say(format_args!("output   {name} {tensor:?}")))?;
        } else {
            say(format_args!("output   {}", types(&outputs)))?;
        }
        if self.verify {
            match program.verify(&inputs)? {
                verification if verification.matches() => say(format_args!("verify   {verification}"))?,
                verification => return Err(verification.to_string().into()),
            }
        }
        say(format_args!(
            "time     {} to compile, {} for the first run",
            Elapsed(compiling),
            Elapsed(running)
        ))
    }
}
