//! One stream of ggml's: computes graphs, segment by segment.

use std::ffi::c_void;

use tensmith::Options;

use crate::graph::Graph;
use crate::programs::Programs;
use crate::report::Report;
use crate::transfer::CacheLine;
use crate::weights::Stamper;
use crate::{Error, segment};

pub type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Finished,
    Aborted,
}

pub struct Backend<'a> {
    report: &'a Report,
    /// Asked between segments.
    pub abort: Option<(AbortCallback, *mut c_void)>,
    pub programs: Programs,
    scratch: Vec<CacheLine>,
}

impl<'a> Backend<'a> {
    pub fn new(options: Options, report: &'a Report) -> Backend<'a> {
        Backend { report, abort: None, programs: Programs::new(options), scratch: Vec::new() }
    }

    pub fn compute(&mut self, graph: &Graph<'_>) -> Result<Outcome, Error> {
        let (stamper, mut start) = (Stamper::default(), 0);
        while start < graph.nodes.len() {
            // SAFETY: the host gave the callback together with its argument.
            if self.abort.is_some_and(|(callback, argument)| unsafe { callback(argument) }) {
                return Ok(Outcome::Aborted);
            }
            let (recipe, segment, end) = segment::cut(graph, start)?;
            if !segment.writes.is_empty() {
                // SAFETY: `cut` saw that every tensor is allocated, and a `Graph` has them to itself.
                unsafe { self.programs.run(recipe, &segment, &stamper, &mut self.scratch, self.report) }?;
                self.report.ran(&segment.nodes);
            }
            start = end;
        }
        Ok(Outcome::Finished)
    }
}
