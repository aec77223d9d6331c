//! Options from the dictionary that `tensmith.options.portable` makes.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensmith::{Device, Numerics, Options, Rules};

use crate::error::{OptionsError, raise};

#[pyclass(frozen, module = "tensmith._native")]
pub struct ThreadPool(tensmith::ThreadPool);

#[pymethods]
impl ThreadPool {
    #[new]
    fn new(threads: usize) -> PyResult<ThreadPool> {
        tensmith::ThreadPool::new(threads).map(ThreadPool).map_err(raise)
    }
}

pub fn read(given: &Bound<'_, PyDict>) -> PyResult<Options> {
    given.iter().try_fold(Options::new(), |options, (name, value)| {
        Given { name: name.extract()?, value }.set(options)
    })
}

struct Given<'py> {
    name: String,
    value: Bound<'py, PyAny>,
}

impl<'py> Given<'py> {
    fn set(&self, options: Options) -> PyResult<Options> {
        Ok(match &*self.name {
            "device" => {
                let devices = self.names()?.into_iter().map(|name| name.parse::<Device>().map_err(raise));
                options.devices(devices.collect::<PyResult<Vec<_>>>()?)
            }
            "threads" => match self.value.cast::<ThreadPool>() {
                Ok(pool) => options.thread_pool(&pool.get().0),
                Err(_) => options.threads(self.get("a count")?),
            },
            "memory" => options.memory_limit(self.get("a number of bytes")?),
            "seed" => options.seed(self.get("a whole number from 0 to 2**64 - 1")?),
            "dims" => self.each_size(options, Options::dim)?,
            "max_dims" => self.each_size(options, Options::max_dim)?,
            "typical_dims" => self.each_size(options, Options::typical_dim)?,
            "carry" => {
                let pairs: BTreeMap<String, String> = self.get("a mapping from outputs to inputs")?;
                pairs.iter().fold(options, |options, (output, input)| options.carry(output, input))
            }
            "capacity" => options.capacity(self.get("a number of positions")?),
            "numerics" => {
                let classes = "`exact`, `reassociate`, `finite` or `approximate`";
                options.numerics(
                    Numerics::from_name(&self.get::<String>(classes)?).ok_or_else(|| self.not(classes))?,
                )
            }
            "rules" => {
                let texts: Vec<(String, String)> = self.get("rules")?;
                let rules = texts
                    .iter()
                    .try_fold(Rules::builtin(), |rules, (file, text)| rules.with_named_text(file, text));
                options.rules(rules.map_err(raise)?)
            }
            "disable" => self.names()?.iter().fold(options, |options, rule| options.disable_rule(rule)),
            "force" => self.names()?.iter().fold(options, |options, rule| options.force_rule(rule)),
            "strict_device" if self.is_on()? => options.strict_device(),
            "tensors_on_device" if self.is_on()? => options.tensors_on_device(),
            "tf32_matmuls" if self.is_on()? => options.tf32_matmuls(),
            "tf32_convolutions" if self.is_on()? => options.tf32_convolutions(),
            "tune" if self.is_on()? => options.tune(),
            "unfuse_half" if self.is_on()? => options.unfuse_half(),
            "zero_padding" if self.is_on()? => options.zero_padding(),
            "rewrite" if !self.is_on()? => options.no_rewrite(),
            "fuse" if !self.is_on()? => options.no_fuse(),
            "strict_device" | "tf32_matmuls" | "tf32_convolutions" | "tune" | "unfuse_half"
            | "zero_padding" | "rewrite" | "fuse" => options,
            name => return Err(OptionsError::new_err(format!("there is no option named `{name}`"))),
        })
    }

    fn is_on(&self) -> PyResult<bool> {
        self.get("True or False")
    }

    fn names(&self) -> PyResult<Vec<String>> {
        self.get("a name or a list of names")
    }

    fn each_size(&self, options: Options, set: fn(Options, &str, usize) -> Options) -> PyResult<Options> {
        let sizes: BTreeMap<String, usize> = self.get("a mapping from names to sizes")?;
        Ok(sizes.iter().fold(options, |options, (name, &size)| set(options, name, size)))
    }

    fn get<T: FromPyObjectOwned<'py>>(&self, expected: &str) -> PyResult<T> {
        self.value.extract().map_err(|_| self.not(expected))
    }

    fn not(&self, expected: &str) -> PyErr {
        OptionsError::new_err(format!("the option `{}` must be {expected}, not {:?}", self.name, self.value))
    }
}
