//! A device's results by op and dtype, as CSV, and several devices' results as one table.
//!
//! Invariant: a table shows what its CSV files say, so the column of a device that is not at hand
//! stays as it was last measured.

use std::collections::BTreeMap;
use std::fmt::Write;

use tensmith_ir::{DType, distinct};

use super::{OpCase, Verdict};
use crate::{Error, ErrorKind, Result};

const HEADER: &str = "op,dtype,cases,supported";

/// How many cases of each op and dtype one device supports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Support(BTreeMap<String, BTreeMap<DType, Tally>>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    cases: usize,
    supported: usize,
}

impl Support {
    /// No results.
    pub fn new() -> Support {
        Support::default()
    }

    /// Counts one case.
    pub fn record(&mut self, case: &OpCase, verdict: &Verdict) {
        let tally = self.0.entry(case.op().into()).or_default().entry(case.dtype()).or_default();
        tally.cases += 1;
        tally.supported += usize::from(*verdict == Verdict::Supported);
    }

    /// One line for each op and dtype, under a header.
    pub fn to_csv(&self) -> String {
        let rows = self.0.iter().flat_map(|(op, dtypes)| dtypes.iter().map(move |row| (op, row)));
        rows.fold(format!("{HEADER}\n"), |mut csv, (op, (dtype, Tally { cases, supported }))| {
            writeln!(csv, "{op},{dtype},{cases},{supported}").expect("a string takes any text");
            csv
        })
    }

    /// Reads what [`Support::to_csv`] wrote.
    pub fn from_csv(csv: &str) -> Result<Support> {
        let mut support = Support::new();
        for (number, line) in (1..).zip(csv.lines()).filter(|&(_, line)| line != HEADER) {
            let row = || match line.split(',').collect::<Vec<_>>()[..] {
                [op, dtype, cases, supported] => Some((
                    op,
                    DType::from_name(dtype)?,
                    Tally { cases: cases.parse().ok()?, supported: supported.parse().ok()? },
                )),
                _ => None,
            };
            let (op, dtype, tally) = row()
                .ok_or_else(|| Error::new(ErrorKind::Input, format!("line {number} is not `{HEADER}`")))?;
            support.0.entry(op.into()).or_default().insert(dtype, tally);
        }
        Ok(support)
    }

    /// A Markdown table with a row for each op, and `full`, `partial` or `none` for each device.
    pub fn table(devices: &[(&str, &Support)]) -> String {
        let ops = distinct(devices.iter().flat_map(|(_, support)| support.0.keys()).collect());
        let mut rows = vec![
            ["Op", "Dtypes"]
                .into_iter()
                .chain(devices.iter().map(|(name, _)| *name))
                .map(String::from)
                .collect(),
        ];
        rows.push(vec!["---".into(); devices.len() + 2]);
        for op in ops {
            let dtypes = devices.iter().filter_map(|(_, support)| support.0.get(op)).flat_map(BTreeMap::keys);
            let levels = devices.iter().map(|(_, support)| support.level(op));
            rows.push(
                [format!("`{op}`"), in_words(dtypes.copied().collect())].into_iter().chain(levels).collect(),
            );
        }
        rows.iter().map(|row: &Vec<String>| format!("| {} |\n", row.join(" | "))).collect()
    }

    fn level(&self, op: &str) -> String {
        let Some(dtypes) = self.0.get(op) else { return "not tested".into() };
        let lacking =
            dtypes.iter().filter(|(_, tally)| tally.supported < tally.cases).map(|(dtype, _)| *dtype);
        match lacking.collect::<Vec<DType>>() {
            lacking if lacking.is_empty() => "full".into(),
            _ if dtypes.values().all(|tally| tally.supported == 0) => "none".into(),
            lacking => format!("partial: not {}", in_words(lacking)),
        }
    }
}

fn in_words(dtypes: Vec<DType>) -> String {
    let mut dtypes = distinct(dtypes);
    let mut words = Vec::new();
    for (word, is_member) in
        [("floats", DType::is_float as fn(DType) -> bool), ("integers", DType::is_integer)]
    {
        if DType::ALL.iter().all(|dtype| !is_member(*dtype) || dtypes.contains(dtype)) {
            dtypes.retain(|dtype| !is_member(*dtype));
            words.push(word);
        }
    }
    words.extend(dtypes.iter().map(|dtype| dtype.name()));
    words.join(", ")
}
