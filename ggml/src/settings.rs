//! What the environment may set. Nothing needs to be.

use tensmith::{Device, Model, Options};

#[derive(Debug)]
pub struct Settings {
    pub device: Device,
    /// Nodes that work on fewer tokens are declined.
    pub min_batch: usize,
    pub report: bool,
}

impl Settings {
    /// `variable` gives the value of an environment variable.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Settings, String> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let min_batch = variable("TENSMITH_MIN_BATCH").map_or(Ok(32), |value| {
            value.parse().map_err(|_| {
                format!("TENSMITH_MIN_BATCH is `{value}`\nhelp: give a count of tokens, such as 32")
            })
        })?;
        let report = match variable("TENSMITH_REPORT").as_deref() {
            None | Some("0") => false,
            Some("1") => true,
            Some(value) => return Err(format!("TENSMITH_REPORT is `{value}`\nhelp: give 0 or 1")),
        };
        let device = variable("TENSMITH_DEVICE").map_or(Ok(Device::cpu()), |name| name.parse());
        Ok(Settings {
            device: device.map_err(|cause| format!("TENSMITH_DEVICE: {cause}"))?,
            min_batch,
            report,
        })
    }

    pub fn options(&self) -> Options {
        // The batch was judged when the node was claimed.
        Options::new().device(self.device.clone()).min_batch(0)
    }

    /// Compiles a trifle, so that a missing device shows before any node is claimed. Returns what the
    /// compiler has to say about the device.
    pub fn probe(&self) -> tensmith::Result<Vec<String>> {
        let model = Model::parse("fn main(x: f32[1]) { return -x }")?;
        Ok(tensmith::compile(model, &self.options().threads(1).no_rewrite())?.notes())
    }
}
