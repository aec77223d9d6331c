//! `tensmith ops`.

use tensmith::ops::{OpCase, Support, Verdict};
use tensmith::{DType, Device, Elapsed, counted};

use crate::flags::positive;
use crate::{Failure, note, say};

#[derive(clap::Args)]
pub(crate) struct Ops {
    /// cpu, soft, soft:xpu, soft:hopper, cuda, gpu or auto
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    device: Device,

    /// Run every case, and compare it with the reference interpreter
    #[arg(long)]
    test: bool,

    /// Time every case
    #[arg(long, conflicts_with_all = ["test", "csv"])]
    bench: bool,

    /// Only this op
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    op: Vec<String>,

    /// Only this dtype
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = dtype)]
    dtype: Vec<DType>,

    /// How many cases to test at once [default: one for each core]
    #[arg(long, value_name = "N", value_parser = positive())]
    threads: Option<usize>,

    /// Print a line of CSV for each op and dtype in place of the table
    #[arg(long)]
    csv: bool,
}

impl Ops {
    pub(crate) fn execute(self) -> Result<(), Failure> {
        let mut cases = OpCase::all();
        if let Some(unknown) = self.op.iter().find(|&op| cases.iter().all(|case| case.op() != op)) {
            return Err(format!("there is no op named `{unknown}`\nhelp: `tensmith ops` lists them").into());
        }
        cases.retain(|case| self.op.is_empty() || self.op.iter().any(|op| op == case.op()));
        cases.retain(|case| self.dtype.is_empty() || self.dtype.contains(&case.dtype()));
        if cases.is_empty() {
            return Err("none of these ops takes any of these dtypes\nhelp: `tensmith ops` lists them"
                .to_owned()
                .into());
        }
        let device = self.device.resolved()?;

        let verdicts = if self.test {
            let threads =
                self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
            OpCase::test_all(&cases, &device, threads, |case, verdict| {
                if let Verdict::Failed(fault) = verdict {
                    note(format_args!("failed: {case}: {fault}"));
                }
            })?
        } else {
            cases.iter().map(|case| case.claim(&device)).collect::<Result<_, _>>()?
        };
        let mut support = Support::new();
        for (case, verdict) in cases.iter().zip(&verdicts) {
            support.record(case, verdict);
            if self.bench && *verdict == Verdict::Supported {
                say(format_args!("{:>10}  {case}", Elapsed(case.time(&device)?).to_string()))?;
            }
        }
        if self.csv {
            say(support.to_csv())?;
        } else if !self.bench && !self.test {
            say(Support::table(&[(&device.to_string(), &support)]))?;
        }
        if !self.test {
            return Ok(());
        }

        let passed = verdicts.iter().filter(|verdict| **verdict == Verdict::Supported).count();
        let failed = verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Failed(_))).count();
        let (total, unsupported) = (counted(cases.len(), "case"), cases.len() - passed - failed);
        let summary =
            format!("{total} on {}: {passed} passed, {failed} failed, {unsupported} not supported", device);
        match failed {
            0 if self.csv => note(summary),
            0 => say(summary)?,
            _ => return Err(summary.into()),
        }
        Ok(())
    }
}

fn dtype(name: &str) -> Result<DType, &'static str> {
    DType::from_name(name).ok_or("write a dtype, such as f32, bf16, i64 or bool")
}
