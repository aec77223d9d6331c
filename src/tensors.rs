//! Tensors by name: what a run returns, and what a tensor file holds.

use std::ops::Index;

use indexmap::IndexMap;
use tensmith_ir::{Tensor, TensorRef};

/// Tensors by name, in the order in which they were added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tensors(IndexMap<String, Tensor>);

impl Tensors {
    /// No tensors.
    pub fn new() -> Tensors {
        Tensors::default()
    }

    /// Adds a tensor, and returns the one that had its name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(name.into(), tensor)
    }

    /// Takes a tensor out.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        self.0.shift_remove(name)
    }

    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names and tensors, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Borrows every tensor, as the inputs of a run.
    pub fn as_inputs(&self) -> Vec<(&str, TensorRef<'_>)> {
        self.iter().map(|(name, tensor)| (name, tensor.as_ref())).collect()
    }

    /// Borrows every tensor, as the places for the outputs of a run.
    pub fn as_outputs(&mut self) -> Vec<(&str, tensmith_ir::TensorMut<'_>)> {
        self.0.iter_mut().map(|(name, tensor)| (name.as_str(), tensor.as_mut())).collect()
    }
}

/// # Panics
/// If no tensor has the name.
impl Index<&str> for Tensors {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(tensor) => tensor,
            None => panic!("there is no tensor named `{name}` among {:?}", self.0.keys()),
        }
    }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Tensors {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(pairs: I) -> Tensors {
        Tensors(pairs.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}

impl IntoIterator for Tensors {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<(String, Tensor)>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0).into_iter()
    }
}
