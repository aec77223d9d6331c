//! Reads the options that the C API can set but not get: the count of threads, whether there are shared
//! initializers, and the flag to terminate.
//!
//! Each is found by calling its setter on options of the plugin's own, and seeing which bytes follow. So no
//! layout is assumed, and a runtime that keeps one elsewhere is noticed.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr::null;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::abi::{self, OrtRunOptions, OrtSessionOptions};
use crate::api::Api;
use crate::system::read_if_mapped;

/// More than either struct takes.
const SEARCHED_BYTES: usize = 4096;
/// No page is smaller, so an aligned piece of this size can be read wholly or not at all.
const PIECE_BYTES: usize = 512;

/// The offsets of the options, where they were found.
#[derive(Clone, Copy)]
pub struct Offsets {
    pub threads: Option<usize>,
    pub shared_initializers: Option<usize>,
    pub terminate: Option<usize>,
}

thread_local! {
    /// The flag of the run that this thread is making.
    static TERMINATE: Cell<*const AtomicU8> = const { Cell::new(null()) };
}

impl Offsets {
    pub fn find(api: Api) -> Offsets {
        Offsets {
            threads: find_threads(api),
            shared_initializers: find_shared_initializers(api),
            terminate: find_terminate(api),
        }
    }

    /// What follows from each option that was not found.
    pub fn shortcomings(self) -> impl Iterator<Item = &'static str> {
        let consequences = [
            (
                self.threads,
                "the session's count of threads cannot be read\nhelp: set the provider's `threads`",
            ),
            (
                self.shared_initializers,
                "`AddInitializer` cannot be noticed, so the model's own values are used",
            ),
            (
                self.terminate,
                "a request to terminate cannot be read, and takes effect only between partitions",
            ),
        ];
        consequences.into_iter().filter(|(offset, _)| offset.is_none()).map(|(_, consequence)| consequence)
    }

    /// The count that was set, unless the choice was left to the runtime.
    ///
    /// # Safety
    /// `options` is valid, and of the runtime in which the offsets were found.
    pub unsafe fn threads(self, options: *const OrtSessionOptions) -> Option<usize> {
        // SAFETY: all options of one runtime have the count at this offset.
        let count = unsafe { options.byte_add(self.threads?).cast::<c_int>().read_unaligned() };
        usize::try_from(count).ok().filter(|&count| count > 0)
    }

    /// Whether any initializer was added.
    ///
    /// # Safety
    /// As for [`Offsets::threads`].
    pub unsafe fn has_shared_initializers(self, options: *const OrtSessionOptions) -> bool {
        // SAFETY: all options of one runtime have the count at this offset.
        let count = |offset| unsafe { options.byte_add(offset).cast::<usize>().read_unaligned() };
        self.shared_initializers.is_some_and(|offset| count(offset) > 0)
    }

    /// Has [`is_terminated`] look at `options` on this thread.
    ///
    /// # Safety
    /// `options` is of the runtime in which the offsets were found, and valid until [`end_run`].
    pub unsafe fn start_run(self, options: *const OrtRunOptions) {
        TERMINATE.set(self.terminate.map_or(null(), |offset| options.wrapping_byte_add(offset).cast()));
    }
}

pub fn end_run() {
    TERMINATE.set(null());
}

/// Whether the run that this thread is making has been asked to stop.
pub fn is_terminated() -> bool {
    // SAFETY: the pointer is null, or into the options of a run that has not ended.
    unsafe { TERMINATE.get().as_ref() }.is_some_and(|flag| flag.load(Ordering::Relaxed) != 0)
}

fn find_threads(api: Api) -> Option<usize> {
    // SAFETY: the options are the plugin's own until it releases them.
    unsafe {
        let options = api.get(|out| api.CreateSessionOptions(out)).ok()?;
        let set = |count: c_int| {
            api.check(api.SetIntraOpNumThreads(options, count)).ok()?;
            Some((count.to_ne_bytes().to_vec(), snapshot(options.cast())?))
        };
        let offset = offset_that_follows([set(741), set(358), set(1)]);
        api.ReleaseSessionOptions(options);
        offset
    }
}

fn find_shared_initializers(api: Api) -> Option<usize> {
    let (mut element, shape, ty) = (0u8, [1], abi::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
    let data = (&raw mut element).cast();
    // SAFETY: all three objects are the plugin's own, and each is released before what it refers to.
    unsafe {
        let memory = api
            .get(|out| api.CreateCpuMemoryInfo(abi::OrtDeviceAllocator, abi::OrtMemTypeDefault, out))
            .ok()?;
        let value = api
            .get(|out| api.CreateTensorWithDataAsOrtValue(memory, data, 1, shape.as_ptr(), 1, ty, out))
            .ok()?;
        let options = api.get(|out| api.CreateSessionOptions(out)).ok()?;
        let mut count = 0usize;
        let add = |name: &CStr| {
            api.check(api.AddInitializer(options, name.as_ptr(), value)).ok()?;
            count += 1;
            Some((count.to_ne_bytes().to_vec(), snapshot(options.cast())?))
        };
        let offset = offset_that_follows([c"a", c"b", c"c", c"d"].map(add));
        api.ReleaseSessionOptions(options);
        api.ReleaseValue(value);
        api.ReleaseMemoryInfo(memory);
        offset
    }
}

fn find_terminate(api: Api) -> Option<usize> {
    // SAFETY: the options are the plugin's own until it releases them.
    unsafe {
        let options = api.get(|out| api.CreateRunOptions(out)).ok()?;
        let set = |is_set: bool| {
            let status = if is_set {
                api.RunOptionsSetTerminate(options)
            } else {
                api.RunOptionsUnsetTerminate(options)
            };
            api.check(status).ok()?;
            Some((vec![u8::from(is_set)], snapshot(options.cast())?))
        };
        // The memory after the options may be another thread's, which will not change in step so often.
        let offset = offset_that_follows([0, 1, 0, 1, 1, 0, 0, 1, 0, 1, 1, 1, 0].map(|bit| set(bit == 1)));
        api.ReleaseRunOptions(options);
        offset
    }
}

/// The first offset at which the memory of each trial has the value that the trial set.
fn offset_that_follows<const COUNT: usize>(trials: [Option<(Vec<u8>, Vec<u8>)>; COUNT]) -> Option<usize> {
    let trials: Vec<_> = trials.into_iter().collect::<Option<_>>()?;
    let follows = |offset: &usize| {
        trials.iter().all(|(value, memory)| memory.get(*offset..).is_some_and(|rest| rest.starts_with(value)))
    };
    (0..SEARCHED_BYTES).find(follows)
}

/// The bytes from `start` on, as far as they are mapped, since the size of the struct is unknown.
fn snapshot(start: *const u8) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() + PIECE_BYTES <= SEARCHED_BYTES {
        let next = start.wrapping_add(bytes.len());
        let piece = &mut [0; PIECE_BYTES][next.addr() % PIECE_BYTES..];
        if !read_if_mapped(next, piece) {
            break;
        }
        bytes.extend_from_slice(piece);
    }
    (!bytes.is_empty()).then_some(bytes)
}
