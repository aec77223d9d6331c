//! The plugin for ONNX Runtime. This library exports its entry points, so it is the plugin too.

use pyo3::prelude::*;
use pyo3::types::PyDict;

#[pyclass(frozen, module = "tensmith._native")]
pub struct Link(tensmith_ort::Link);

/// The text, the sizes of the partitions, the nodes that were left, the compilations, and the notes.
type Report = (String, Vec<usize>, Vec<(String, String, String)>, usize, Vec<String>);

#[pymethods]
impl Link {
    #[new]
    fn new(options: &Bound<'_, PyDict>) -> PyResult<Link> {
        Ok(Link(tensmith_ort::Link::new(crate::options::read(options)?)))
    }

    /// The provider's option that leads it to this link.
    fn option(&self) -> (&'static str, String) {
        (tensmith_ort::Link::OPTION, self.0.number().to_string())
    }

    fn report(&self) -> Report {
        let report = self.0.report();
        let left =
            report.left().map(|node| (node.name.clone(), node.op.clone(), node.reason.clone())).collect();
        (report.to_string(), report.partitions, left, report.compilations, report.notes)
    }

    fn failure(&self) -> Option<String> {
        self.0.report().failure
    }
}
