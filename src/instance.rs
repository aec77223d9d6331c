//! One caller's workspace and state for a program.

use std::sync::Arc;

use tensmith_ir::{Tensor, TensorMut, TensorRef};

use crate::options::signed;
use crate::program::{all_placed, name_outputs};
use crate::versions::Version;
use crate::{Error, Inputs, Program, Result, RunOptions, Tensors};

/// A program with a workspace and state of its own, such as one conversation's cache of keys and values.
///
/// ```
/// use tensmith::{DType, Model, Options, TensorRef};
///
/// let model = Model::build(|g| {
///     let (x, total) = (g.input("x", DType::F32, [2]), g.input("total", DType::F32, [2]));
///     g.update_state(total, total + x);
/// })?;
/// let mut instance = tensmith::compile(model, &Options::new())?.instance()?;
/// for _ in 0..3 {
///     instance.run(&[("x", TensorRef::new(&[2], &[1f32, 2.0])?)])?;
/// }
/// assert_eq!(instance.state("total")?.as_slice::<f32>()?, [3.0, 6.0]);
/// # Ok::<(), tensmith::Error>(())
/// ```
pub struct Instance {
    program: Program,
    /// The version that ran last. Only models with one version can have state, so none is lost on a change.
    current: Option<(Arc<Version>, tensmith_runtime::Instance)>,
}

impl Instance {
    pub(crate) fn new(program: Program, version: Option<Arc<Version>>) -> Result<Instance> {
        let start = |version: Arc<Version>| version.instance().map(|instance| (version, instance));
        Ok(Instance { program, current: version.map(start).transpose()? })
    }

    /// As [`Program::run`].
    pub fn run(&mut self, inputs: Inputs<'_>) -> Result<Tensors> {
        self.run_with(inputs, &mut [], &RunOptions::new())
    }

    /// As [`Program::run_into`].
    pub fn run_into(&mut self, inputs: Inputs<'_>, outputs: &mut [(&str, TensorMut<'_>)]) -> Result<()> {
        all_placed(self.run_with(inputs, outputs, &RunOptions::new())?)
    }

    /// As [`Program::run_with`].
    pub fn run_with(
        &mut self,
        inputs: Inputs<'_>,
        outputs: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<Tensors> {
        let keys = self.program.0.keys.for_run();
        let (version, made) = self.program.run_version(inputs, &keys, |wanted, inputs| {
            let (_, instance) = match &mut self.current {
                Some(current) if Arc::ptr_eq(&current.0, wanted) => current,
                other => other.insert((Arc::clone(wanted), wanted.instance()?)),
            };
            let made = instance.run(inputs, outputs, &options.lowered())?;
            wanted.advance(instance)?;
            Ok(made)
        })?;
        Ok(name_outputs(&version.plan.schedule, outputs, made))
    }

    /// Gives a value to a named size that only state has, such as a cache's length, for all later calls.
    pub fn set_dim(&mut self, name: &str, size: usize) -> Result<()> {
        Ok(self.started("dim", name)?.set_dim(name, signed(size))?)
    }

    /// Allocates the state and the workspace for these values of all named sizes, and makes them resident.
    /// A run at no greater sizes then cannot lack memory, unless its data sets further sizes.
    pub fn reserve(&mut self, dims: &[(&str, usize)]) -> Result<()> {
        let dims: Vec<_> = dims.iter().map(|&(name, size)| (name, signed(size))).collect();
        Ok(self.started("dim", dims.first().map_or("", |(name, _)| name))?.reserve(&dims)?)
    }

    /// A copy of the state with this name.
    pub fn state(&mut self, name: &str) -> Result<Tensor> {
        Ok(self.started("state", name)?.read_state(name)?)
    }

    /// Replaces the state with this name.
    pub fn set_state(&mut self, name: &str, value: TensorRef<'_>) -> Result<()> {
        Ok(self.started("state", name)?.write_state(name, value)?)
    }

    /// Sets all state back to zero, and empties what is [carried](crate::Options::carry).
    pub fn reset_state(&mut self) {
        if let Some((version, instance)) = &mut self.current {
            instance.reset_state();
            version.empty_carried(instance).expect("the instance started so");
        }
    }

    /// The program, its version that needs to see no input, and the instance of that.
    pub(crate) fn general(&mut self) -> Result<(&Program, &Version, &mut tensmith_runtime::Instance)> {
        let wanted = self.program.version(&[])?;
        if !self.current.as_ref().is_some_and(|(version, _)| Arc::ptr_eq(version, &wanted)) {
            self.current = Some((Arc::clone(&wanted), wanted.instance()?));
        }
        let (version, instance) = self.current.as_mut().expect("it was just set");
        Ok((&self.program, version, instance))
    }

    fn started(&mut self, sort: &str, name: &str) -> Result<&mut tensmith_runtime::Instance> {
        let instance = self.current.as_mut().map(|(_, instance)| instance);
        instance.ok_or_else(|| Error::unknown(sort, name, std::iter::empty()))
    }
}

impl std::fmt::Debug for Instance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Instance").field(&self.program).finish()
    }
}
