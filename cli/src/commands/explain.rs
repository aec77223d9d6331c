//! `tensmith explain`.

use std::path::PathBuf;

use clap::ValueEnum;
use tensmith::{Device, Explanation, Listing};

use crate::flags::{CompileFlags, Subject};
use crate::inputs::InputFiles;
use crate::output::Output;
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Explain {
    #[command(flatten)]
    subject: Subject,

    /// Print one line of JSON
    #[arg(long, conflicts_with = "emit")]
    json: bool,

    /// Write a self-contained page with the graphs, the kernels and the memory plan
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// The processor for clif and asm, or a device to plan for, which need not be there
    #[arg(long, value_name = "NAME")]
    target: Option<String>,

    /// Print what one stage made of the model, in place of the report
    #[arg(long, value_name = "STAGE")]
    emit: Option<Emitted>,

    #[command(flatten)]
    flags: CompileFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Emitted {
    /// The graph as it was given
    Ir,
    /// The graph after rewriting
    Optimized,
    /// The buffers and the steps
    Schedule,
    /// Each fused kernel, with its math unexpanded
    Kernels,
    /// Cranelift IR
    Clif,
    /// Assembly
    Asm,
    /// CUDA C
    Cuda,
}

impl Explain {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let output = self.html.as_deref().map(|path| Output { flag: "--html", path });
        let model = self.subject.open_sparing(output, &self.flags)?;
        let mut options = self.subject.carrying(self.flags.options()?);
        let mut processor =
            self.target.as_deref().or(matches!(self.emit, Some(Emitted::Cuda)).then_some("cuda"));
        if let Some(device) = processor.and_then(|name| name.parse::<Device>().ok()) {
            (options, processor) = (options.device(device), None);
        }
        let processor = processor.map_or_else(tensmith::Processor::host, str::parse)?;

        let inputs = InputFiles::read(&self.subject.inputs)?.fitted_to(&model)?.unwrap_or_default();
        let explanation = Explanation::for_inputs(model, &options, &inputs.as_inputs())?;
        if let Some(path) = &self.html {
            explanation.save_html(path)?;
            note(format_args!("wrote {}", path.display()));
        }
        let listing = match self.emit {
            None if self.json => return say(explanation.to_json()),
            None if self.html.is_some() => return say(explanation.summary()),
            None => return say(explanation),
            Some(Emitted::Ir) => Listing::Ir,
            Some(Emitted::Optimized) => Listing::Optimized,
            Some(Emitted::Schedule) => Listing::Schedule,
            Some(Emitted::Kernels) => Listing::Kernels,
            Some(Emitted::Clif) => Listing::Clif(processor),
            Some(Emitted::Asm) => Listing::Asm(processor),
            Some(Emitted::Cuda) => Listing::Cuda,
        };
        say(explanation.listing(listing)?)
    }
}
