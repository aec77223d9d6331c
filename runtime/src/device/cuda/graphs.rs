//! Records a series of launches as a CUDA graph when it comes a second time, and replays it after that.
//!
//! Invariant: a graph is replayed only if its launches would have the very arguments that it was recorded with.

use std::ptr::null_mut;

use rustc_hash::FxHashMap;

use super::driver::{Owned, Raw};
use super::libraries::cuda as sys;
use super::queue::Launcher;
use crate::device::DeviceError;

/// The most series that are remembered.
const CAPACITY: usize = 512;

type Launch<'a> = &'a dyn Fn(&mut Launcher) -> Result<(), DeviceError>;

#[derive(Default)]
pub(super) struct Graphs {
    /// By arguments; none for a series that came once.
    seen: FxHashMap<Vec<u64>, Option<Owned<sys::CUgraphExec>>>,
    key: Vec<u64>,
}

impl Graphs {
    /// The context is entered. `recorder` is a stream that nobody else uses.
    pub fn replay(
        &mut self,
        arguments: impl Iterator<Item = u64>,
        launcher: &mut Launcher,
        recorder: sys::CUstream,
        launch: Launch<'_>,
    ) -> Result<(), DeviceError> {
        self.key.clear();
        self.key.extend(arguments);
        let Some(graph) = self.seen.get_mut(&self.key) else {
            // The first time also compiles and allocates whatever the launches need.
            launch(launcher)?;
            if self.seen.len() >= CAPACITY {
                let recorded = self.seen.values().flatten().count();
                self.seen.retain(|_, graph| graph.is_some() && recorded < CAPACITY / 2);
            }
            self.seen.insert(self.key.clone(), None);
            return Ok(());
        };
        match graph {
            // SAFETY: the graph does just what `launch` would.
            Some(graph) => launcher
                .gpu
                .check("replaying a graph", unsafe { sys::cuGraphLaunch(graph.get(), launcher.stream.0) }),
            None => {
                // The GPU has work while the host records. That fails if another thread waits for the whole GPU.
                launch(launcher)?;
                *graph = record(launcher, recorder, launch).ok();
                Ok(())
            }
        }
    }
}

fn record(
    launcher: &mut Launcher,
    recorder: sys::CUstream,
    launch: Launch<'_>,
) -> Result<Owned<sys::CUgraphExec>, DeviceError> {
    let (gpu, doing) = (launcher.gpu, "recording a graph");
    // SAFETY: every capture that begins is ended, and the graph outlives its instantiation.
    unsafe {
        gpu.check(doing, sys::cuStreamBeginCapture_v2(recorder, sys::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let stream = std::mem::replace(&mut launcher.stream, Raw(recorder));
        let (launched, mut graph) = (launch(launcher), null_mut());
        launcher.stream = stream;
        gpu.check(doing, sys::cuStreamEndCapture(recorder, &mut graph))?;
        let instantiate = |ready| sys::cuGraphInstantiateWithFlags(ready, graph, 0);
        let ready = launched.and_then(|()| gpu.own(doing, instantiate, sys::cuGraphExecDestroy));
        sys::cuGraphDestroy(graph);
        ready
    }
}
