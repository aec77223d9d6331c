//! `tensmith run`.

use std::path::PathBuf;
use std::time::Instant;

use tensmith::{Elapsed, Tensor};

use crate::flags::{CompileFlags, Subject};
use crate::inputs::{InputFiles, or_random};
use crate::output::Output;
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

const PRINTED_OUTPUTS: usize = 6;
/// An output with no more elements than this is printed whole, and a larger one by its first few.
const WHOLE_ELEMENTS: usize = 32;
const FIRST_ELEMENTS: usize = 4;

impl Run {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let files = InputFiles::read(&self.subject.inputs)?;
        let start = Instant::now();
        let output = self.outputs.as_deref().map(|path| Output { flag: "--outputs", path });
        let model = self.subject.open_sparing(output, &self.flags)?;
        let program =
            tensmith::compile(&model, &self.subject.seeded(self.subject.carrying(self.flags.options()?)))?;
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
            note(format_args!("wrote {}", path.display()));
        }

        say(explanation.summary())?;
        for (name, tensor) in outputs.iter().take(PRINTED_OUTPUTS) {
            say(format_args!("output   {name} {}", preview(tensor)))?;
        }
        if outputs.len() > PRINTED_OUTPUTS {
            say(format_args!("         and {} more", outputs.len() - PRINTED_OUTPUTS))?;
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

fn preview(tensor: &Tensor) -> String {
    if tensor.len() <= WHOLE_ELEMENTS {
        return format!("{tensor:?}");
    }
    let first: String = tensor.iter().take(FIRST_ELEMENTS).map(|element| format!("{element}, ")).collect();
    format!("{}{:?} [{first}...]", tensor.dtype(), tensor.shape())
}
