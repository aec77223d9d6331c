//! The provider's options, which ONNX Runtime passes as strings among the session's entries.

use std::ffi::CStr;

use tensmith::{Device, Model, Numerics, Options, Rules, ThreadPool};

use crate::abi::OrtSessionOptions;
use crate::api::{Api, items};
use crate::link::Link;
use crate::{Error, Result};

const PREFIX: &str = "ep.tensmithexecutionprovider.";
const NAMES: &str = "device, strict_device, threads, memory, seed, dims.NAME, max_dims.NAME, \
    typical_dims.NAME, numerics, unfuse_half, rules, disable, force, rewrite, fuse or report";

type SetSize = fn(Options, &str, usize) -> Options;

pub struct Settings {
    options: Options,
    /// Each applies to the partitions that have a size of its name.
    sizes: Vec<(SetSize, String, usize)>,
    pub prints_report: bool,
    /// Whether the session may take external data from elsewhere than the model's folder.
    pub moves_external_data: bool,
    /// Whether the session puts other values in place of some initializers, after the graph is partitioned.
    pub replaces_initializers: bool,
    pub link: Option<Link>,
}

/// The session's entries, of which those with [`PREFIX`] are the provider's options.
///
/// # Safety
/// `options` is valid, and came from `api`.
pub unsafe fn entries(api: Api, options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    let (mut keys, mut values, mut count) = (std::ptr::null(), std::ptr::null(), 0);
    // SAFETY: the pairs are new, and are released only after their strings have been copied.
    unsafe {
        let pairs = api.get(|out| api.GetSessionOptionsConfigEntries(options, out))?;
        api.GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count);
        let copy = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
        let entries = items(keys, count).iter().zip(items(values, count));
        let entries = entries.map(|(&key, &value)| (copy(key), copy(value))).collect();
        api.ReleaseKeyValuePairs(pairs);
        Ok(entries)
    }
}

impl Settings {
    /// `session_threads` is the count that the session asks for, if it does.
    pub fn read(entries: &[(String, String)], session_threads: Option<usize>) -> Result<Settings> {
        let moves_external_data = entries.iter().any(|(key, _)| key.contains("external_initializer"));
        let entries =
            entries.iter().filter_map(|(key, value)| Some(Entry { name: key.strip_prefix(PREFIX)?, value }));
        let link = entries.clone().find(|entry| entry.name == Link::OPTION);
        let link = link
            .map(|entry| Link::find(entry.value).ok_or_else(|| entry.not("a link that is alive")))
            .transpose()?;
        let mut options = link.as_ref().map_or_else(Options::new, Link::options);
        let mut threads = session_threads.or_else(threads_by_environment);
        let (mut sizes, mut prints_report) = (Vec::new(), false);
        for entry in entries {
            match (entry.name, entry.size()) {
                (_, Some((set, name))) => sizes.push((set, name.to_owned(), entry.number()?)),
                (Link::OPTION, _) => {}
                ("report", _) => prints_report = entry.is_on()?,
                ("threads", _) => threads = Some(entry.number()?),
                _ => options = entry.set(options)?,
            }
        }
        // A session's partitions share one pool.
        if let Some(threads) = threads {
            options = options.thread_pool(&ThreadPool::new(threads)?);
        }
        // Compiling a trifle shows a missing device or an unknown rule before any node is claimed.
        tensmith::compile(Model::parse("fn main(x: f32[1]) { return x }")?, &options)?;
        Ok(Settings {
            options,
            sizes,
            prints_report,
            moves_external_data,
            replaces_initializers: false,
            link,
        })
    }

    pub fn options_for(&self, model: &Model) -> Options {
        let dims = model.inputs().iter().flat_map(|input| input.shape().unwrap_or_default());
        let names: Vec<&str> = dims.filter_map(|dim| Some(dim.as_symbol()?.name())).collect();
        let sizes = self.sizes.iter().filter(|(_, name, _)| names.contains(&name.as_str()));
        sizes.fold(self.options.clone(), |options, (set, name, size)| set(options, name, *size))
    }
}

/// What ONNX Runtime takes for a session that sets no count.
fn threads_by_environment() -> Option<usize> {
    std::env::var("ORT_INTRA_OP_NUM_THREADS").ok()?.parse().ok().filter(|&count| count > 0)
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    name: &'a str,
    value: &'a str,
}

impl<'a> Entry<'a> {
    fn set(self, options: Options) -> Result<Options> {
        Ok(match self.name {
            "device" => options.devices(self.list().map(str::parse).collect::<Result<Vec<Device>, _>>()?),
            "memory" => options.memory_limit(self.number()?),
            "seed" => options.seed(self.number()?),
            "numerics" => {
                let classes = "`exact`, `reassociate`, `finite` or `approximate`";
                options.numerics(Numerics::from_name(self.value).ok_or_else(|| self.not(classes))?)
            }
            "rules" => options.rules(self.list().try_fold(Rules::builtin(), Rules::with_file)?),
            "disable" => self.list().fold(options, Options::disable_rule),
            "force" => self.list().fold(options, Options::force_rule),
            "strict_device" if self.is_on()? => options.strict_device(),
            "unfuse_half" if self.is_on()? => options.unfuse_half(),
            "rewrite" if !self.is_on()? => options.no_rewrite(),
            "fuse" if !self.is_on()? => options.no_fuse(),
            "strict_device" | "unfuse_half" | "rewrite" | "fuse" => options,
            name => {
                return Err(Error::Setting(format!("there is no option named `{name}`\nhelp: use {NAMES}")));
            }
        })
    }

    /// What sets the size that the entry is about, and its name.
    fn size(self) -> Option<(SetSize, &'a str)> {
        match self.name.split_once('.')? {
            ("dims", name) => Some((Options::dim, name)),
            ("max_dims", name) => Some((Options::max_dim, name)),
            ("typical_dims", name) => Some((Options::typical_dim, name)),
            _ => None,
        }
    }

    fn list(self) -> impl Iterator<Item = &'a str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    fn number<T: std::str::FromStr>(self) -> Result<T> {
        self.value.parse().map_err(|_| self.not("a whole number"))
    }

    fn is_on(self) -> Result<bool> {
        match &*self.value.to_ascii_lowercase() {
            "1" | "true" => Ok(true),
            "0" | "false" => Ok(false),
            _ => Err(self.not("0 or 1")),
        }
    }

    fn not(self, expected: &str) -> Error {
        Error::Setting(format!("the option `{}` must be {expected}, not `{}`", self.name, self.value))
    }
}
