//! Finds the driver, NVRTC and cuBLASLt, and declares the part of each that is used.
//!
//! A machine often has several versions of CUDA, and a bare name such as `libnvrtc.so` may be any of them.
//! Every enum is a plain integer here, since a later library may give a value that this one does not know.
//!
//! Invariant: a library is called only after it has said that it belongs to [`MAJOR_VERSION`], or for the
//! driver, to that or a later one.
#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments, reason = "these are NVIDIA's")]

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};

/// The version of CUDA that the bindings and the generated source are written for.
const MAJOR_VERSION: i32 = 13;

/// Where a library comes from.
struct Source {
    name: &'static str,
    windows_file: &'static str,
    pypi_package: &'static str,
}

impl Source {
    /// The first library of the right version. `open` gives a file's library and its major version.
    fn choose<L>(&self, open: impl Fn(&str) -> Option<(L, i32)>) -> Result<L, String> {
        let bare = format!("{DLL_PREFIX}{}{DLL_SUFFIX}", self.name);
        let versioned =
            if cfg!(windows) { self.windows_file.into() } else { format!("{bare}.{MAJOR_VERSION}") };
        let mut cause = format!("{versioned} was not found");
        for file in [&versioned, &bare] {
            match open(file) {
                Some((library, MAJOR_VERSION)) => return Ok(library),
                Some((_, version)) => cause = format!("{file} is of CUDA {version}"),
                None => {}
            }
        }
        Err(format!(
            "{cause} (the right library comes with CUDA {MAJOR_VERSION} and with PyPI's {}; put its folder in {})",
            self.pypi_package,
            if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" }
        ))
    }
}

/// Defines `find`, and a function for each one that is listed. Each gives a status. It needs `open` beside it.
macro_rules! functions {
    ($(fn $name:ident($($parameter:ident: $ty:ty),* $(,)?);)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($ty),*) -> std::ffi::c_int,)*
            _library: libloading::Library,
        }

        static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        /// Loads the library, unless it is loaded. The error completes "it is not available: ...".
        pub fn find() -> Result<(), String> {
            if FUNCTIONS.get().is_some() {
                return Ok(());
            }
            // SAFETY: loading one of NVIDIA's libraries runs nothing but its own initialisers. Each function
            // has the type that the header of this version gives it, and is kept together with its library.
            let functions = unsafe {
                let library = open()?;
                let lacks = |name: &str| format!("NVIDIA's library has no function {name}");
                Functions {
                    $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                    _library: library,
                }
            };
            FUNCTIONS.get_or_init(|| functions);
            Ok(())
        }

        $(
            /// # Safety
            /// The arguments are as NVIDIA documents them.
            #[inline]
            pub unsafe fn $name($($parameter: $ty),*) -> std::ffi::c_int {
                let functions = FUNCTIONS.get().expect("a library is found before it is called");
                // SAFETY: this is the caller's promise.
                unsafe { (functions.$name)($($parameter),*) }
            }
        )*
    };
}

/// Defines pointers that only their library looks through.
macro_rules! handles {
    ($($name:ident),*) => {
        $(pub type $name = *mut std::ffi::c_void;)*
    };
}

pub(super) mod cublaslt;
pub(super) mod cuda;
pub(super) mod nvrtc;

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::Source;

    /// The file that is chosen on a machine that has these files, each with its version.
    fn chosen(installed: &[(&'static str, i32)]) -> Result<&'static str, String> {
        let source = Source { name: "nvrtc", windows_file: "", pypi_package: "nvidia-cuda-nvrtc" };
        source.choose(|file| installed.iter().copied().find(|&(name, _)| name == file))
    }

    #[test]
    fn a_library_of_another_version_is_passed_over() {
        assert_eq!(chosen(&[("libnvrtc.so", 11), ("libnvrtc.so.13", 13)]), Ok("libnvrtc.so.13"));
        assert_eq!(chosen(&[("libnvrtc.so", 13), ("libnvrtc.so.12", 12)]), Ok("libnvrtc.so"));
        assert!(chosen(&[("libnvrtc.so", 12)]).unwrap_err().starts_with("libnvrtc.so is of CUDA 12"));
        assert!(chosen(&[("libnvrtc.so.12", 12)]).unwrap_err().starts_with("libnvrtc.so.13 was not found"));
    }
}
