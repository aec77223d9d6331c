//! What a session's provider took, what it left, and why.

use std::collections::BTreeMap;
use std::fmt;

use tensmith::counted;

/// What became of a session's nodes. It prints with one line for each op and reason.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// How many nodes each of tensmith's partitions has.
    pub partitions: Vec<usize>,
    /// How often a partition has been compiled.
    pub compilations: usize,
    /// What the compiler had to say.
    pub notes: Vec<String>,
    /// Why a partition could not be compiled.
    pub failure: Option<String>,
    /// By graph, which is known by the names of its outputs.
    pub(crate) left: BTreeMap<String, Vec<LeftNode>>,
}

/// A node that stays with ONNX Runtime.
#[derive(Clone, Debug)]
pub struct LeftNode {
    /// Its name, or that of its first output.
    pub name: String,
    /// After its domain, unless that is the default one.
    pub op: String,
    /// Why tensmith does not take it.
    pub reason: String,
}

impl Report {
    /// The nodes that stay with ONNX Runtime.
    pub fn left(&self) -> impl Iterator<Item = &LeftNode> {
        self.left.values().flatten()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let taken = counted(self.partitions.iter().sum(), "node");
        let partitions = counted(self.partitions.len(), "partition");
        write!(f, "tensmith runs {taken} in {partitions}, and ONNX Runtime {}", self.left().count())?;
        let mut groups: BTreeMap<(&str, &str), Vec<&str>> = BTreeMap::new();
        for node in self.left() {
            groups.entry((&node.op, &node.reason)).or_default().push(&node.name);
        }
        for ((op, reason), names) in groups {
            match names[..] {
                [name] => write!(f, "\n  {op} `{name}`: {reason}")?,
                _ => write!(f, "\n  {op} `{}` and {} more: {reason}", names[0], names.len() - 1)?,
            }
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}
