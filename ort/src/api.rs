//! The conventions of calls between ONNX Runtime and the plugin: statuses, results and strings.
//!
//! Invariant: no panic crosses into C. Whatever can panic runs under [`OrtApi::guard`] or [`release`].

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

use tensmith::ErrorKind;

use crate::abi::{self, OrtApi, OrtLogger, OrtLoggingLevel, OrtStatusPtr};
use crate::{Error, Result};

/// A process may hold several copies of ONNX Runtime, so each object knows the table of its own.
pub type Api = &'static OrtApi;

/// Programs tell a terminated run from a failed one by ONNX Runtime's words.
const TERMINATED: &str = "Exiting due to terminate flag being set to true.";

impl OrtApi {
    /// Does the work of a call from ONNX Runtime, and gives the status to return.
    pub(crate) fn guard(&'static self, work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        let Err(error) = catch(work) else { return null_mut() };
        let code = match &error {
            Error::Runtime(_) => abi::ORT_FAIL,
            Error::Setting(_) => abi::ORT_INVALID_ARGUMENT,
            // This code says that another provider may succeed, and Python's sessions then try one.
            Error::Unsupported(_) | Error::Panic(_) => abi::ORT_EP_FAIL,
            Error::Tensmith(error) => match error.kind() {
                ErrorKind::Model | ErrorKind::Unsupported => abi::ORT_EP_FAIL,
                ErrorKind::Input | ErrorKind::Index | ErrorKind::Options => abi::ORT_INVALID_ARGUMENT,
                ErrorKind::Cancelled => return self.status(abi::ORT_FAIL, TERMINATED),
                _ => abi::ORT_FAIL,
            },
        };
        self.status(code, &format!("tensmith: {error}"))
    }

    pub(crate) fn status(&'static self, code: abi::OrtErrorCode, message: &str) -> OrtStatusPtr {
        // SAFETY: the message is copied.
        unsafe { self.CreateStatus(code, c_string(message).as_ptr()) }
    }

    /// # Safety
    /// `status` was just returned by a function of this table.
    pub(crate) unsafe fn check(&'static self, status: OrtStatusPtr) -> Result<()> {
        if status.is_null() {
            return Ok(());
        }
        // SAFETY: the status is the caller's to release, and its message lives until then.
        unsafe {
            let message = CStr::from_ptr(self.GetErrorMessage(status)).to_string_lossy().into_owned();
            self.ReleaseStatus(status);
            Err(Error::Runtime(message))
        }
    }

    /// What `call` writes through its argument.
    ///
    /// # Safety
    /// `call` returns the status of a function of this table, and all zeros are a valid `T`.
    pub(crate) unsafe fn get<T>(&'static self, call: impl FnOnce(*mut T) -> OrtStatusPtr) -> Result<T> {
        let mut out = MaybeUninit::zeroed();
        // SAFETY: these are the caller's promises.
        unsafe {
            self.check(call(out.as_mut_ptr()))?;
            Ok(out.assume_init())
        }
    }

    /// A list that takes one call for its length and one for its items.
    ///
    /// # Safety
    /// Both return the status of a function of this table, and `fill` writes no more than it is told to.
    pub(crate) unsafe fn list<T>(
        &'static self,
        count: impl FnOnce(*mut usize) -> OrtStatusPtr,
        fill: impl FnOnce(*mut *const T, usize) -> OrtStatusPtr,
    ) -> Result<Vec<*const T>> {
        // SAFETY: these are the caller's promises.
        unsafe {
            let mut items = vec![null(); self.get(count)?];
            if !items.is_empty() {
                self.check(fill(items.as_mut_ptr(), items.len()))?;
            }
            Ok(items)
        }
    }
}

/// Turns a panic into an error.
pub fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(Error::Panic(message.unwrap_or("a panic").into()))
    })
}

/// Drops something in a call that has no way to fail.
pub fn release<T>(owned: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(owned)));
}

/// A name of ONNX Runtime's. Null is the empty one.
///
/// # Safety
/// `name` is null, or a string that stays as it is for `'a`.
pub unsafe fn text<'a>(name: *const c_char) -> Result<&'a str> {
    if name.is_null() {
        return Ok("");
    }
    // SAFETY: this is the caller's promise.
    let name = unsafe { CStr::from_ptr(name) };
    name.to_str().map_err(|_| Error::Unsupported(format!("the name {name:?} is not UTF-8")))
}

/// C passes null for an empty array.
///
/// # Safety
/// Unless `count` is 0, `first` points to that many items, which stay as they are for `'a`.
pub unsafe fn items<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: this is the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// The log of a session.
#[derive(Clone, Copy)]
pub struct Logger {
    api: Api,
    raw: *const OrtLogger,
}

// SAFETY: ONNX Runtime's loggers may be used from any thread.
unsafe impl Send for Logger {}
// SAFETY: as above.
unsafe impl Sync for Logger {}

impl Logger {
    /// # Safety
    /// `raw` outlives the result and its copies.
    pub unsafe fn new(api: Api, raw: *const OrtLogger) -> Logger {
        Logger { api, raw }
    }

    pub fn info(self, message: &str) {
        self.log(abi::ORT_LOGGING_LEVEL_INFO, message);
    }

    pub fn warn(self, message: &str) {
        self.log(abi::ORT_LOGGING_LEVEL_WARNING, message);
    }

    fn log(self, level: OrtLoggingLevel, message: &str) {
        let (Logger { api, raw }, place) = (self, c"tensmith".as_ptr());
        // SAFETY: the logger is alive, and the strings outlive the call.
        let _ = unsafe {
            api.check(api.Logger_LogMessage(raw, level, c_string(message).as_ptr(), place, 0, place))
        };
    }
}

#[test]
fn a_panic_becomes_an_error() {
    let count = 3;
    let caught = [catch::<()>(|| panic!("plain")), catch(|| panic!("{count} in all"))];
    let messages = caught.map(|result| result.unwrap_err().to_string());
    assert_eq!(messages, ["internal error: plain", "internal error: 3 in all"]);
}
