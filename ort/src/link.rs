//! Lets a program that has the plugin built in, as the Python package does, reach a session's provider.
//!
//! Only strings pass through ONNX Runtime, so the provider is given a number, and looks the rest up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use tensmith::Options;

use crate::provider::lock;
use crate::report::Report;

static LINKS: Mutex<BTreeMap<u64, Weak<Shared>>> = Mutex::new(BTreeMap::new());

/// Carries options to one session's provider, and its report back. Clones are the same link.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

struct Shared {
    number: u64,
    options: Options,
    report: Arc<Mutex<Report>>,
}

impl Link {
    /// The provider's option whose value is a link's [number](Link::number).
    pub const OPTION: &str = "link";

    /// The provider's other options apply on top of `options`.
    pub fn new(options: Options) -> Link {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let shared = Arc::new(Shared { number, options, report: Arc::default() });
        lock(&LINKS).insert(number, Arc::downgrade(&shared));
        Link(shared)
    }

    /// It stands for the link for as long as that is alive.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    /// What the provider has done so far.
    pub fn report(&self) -> Report {
        lock(&self.0.report).clone()
    }

    pub(crate) fn find(number: &str) -> Option<Link> {
        let shared = lock(&LINKS).get(&number.parse().ok()?)?.clone();
        shared.upgrade().map(Link)
    }

    pub(crate) fn options(&self) -> Options {
        self.0.options.clone()
    }

    pub(crate) fn shared_report(&self) -> Arc<Mutex<Report>> {
        self.0.report.clone()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&LINKS).remove(&self.number);
    }
}
