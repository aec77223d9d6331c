//! Finds NVRTC and cuBLASLt, and calls into them.
//!
//! A machine often has several versions of CUDA, and a bare name such as `libnvrtc.so` may be any of them.
//! `cudarc` takes the first file that opens, so only its types are used here.
//!
//! Invariant: a library is called only after it has said that it belongs to [`MAJOR_VERSION`].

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

/// Defines `find`, and a function for each one that is listed. It needs `SOURCE` and `major_version` beside it.
macro_rules! functions {
    ($status:ty; $(fn $name:ident($($parameter:ident: $ty:ty),* $(,)?);)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($ty),*) -> $status,)*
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
                let library = SOURCE.choose(|file| {
                    let library = libloading::Library::new(file).ok()?;
                    major_version(&library).map(|version| (library, version))
                })?;
                let lacks = |name: &str| format!("{} has no function {name}", SOURCE.name);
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
            pub unsafe fn $name($($parameter: $ty),*) -> $status {
                let functions = FUNCTIONS.get().expect("a library is found before it is called");
                // SAFETY: this is the caller's promise.
                unsafe { (functions.$name)($($parameter),*) }
            }
        )*
    };
}

#[allow(non_snake_case)]
pub(super) mod nvrtc {
    use std::ffi::{c_char, c_int};

    pub use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

    const SOURCE: super::Source =
        super::Source { name: "nvrtc", windows_file: "nvrtc64_130_0.dll", pypi_package: "nvidia-cuda-nvrtc" };

    /// # Safety
    /// `library` is NVRTC, of any version.
    unsafe fn major_version(library: &libloading::Library) -> Option<i32> {
        type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: every version has this function, with this type.
        let status = unsafe { library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor) };
        (status == 0).then_some(major)
    }

    functions! {
        nvrtcResult;
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        fn nvrtcCreateProgram(
            program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
        );
        fn nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
        fn nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
        fn nvrtcGetCUBIN(program: nvrtcProgram, code: *mut c_char);
        fn nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
        fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
        fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
    }
}

#[allow(non_snake_case, clippy::too_many_arguments)]
pub(super) mod cublaslt {
    use std::ffi::{c_int, c_void};

    pub use cudarc::cublaslt::sys::{
        cublasComputeType_t, cublasLtEpilogue_t, cublasLtHandle_t, cublasLtMatmulAlgo_t,
        cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulDescOpaque_t,
        cublasLtMatmulHeuristicResult_t, cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, cublasLtMatrixLayoutOpaque_t,
        cublasLtReductionScheme_t, cublasStatus_t, cudaDataType_t, cudaStream_t,
    };

    const SOURCE: super::Source =
        super::Source { name: "cublasLt", windows_file: "cublasLt64_13.dll", pypi_package: "nvidia-cublas" };

    /// # Safety
    /// `library` is cuBLASLt, of any version.
    unsafe fn major_version(library: &libloading::Library) -> Option<i32> {
        // The version is `10000 * major + 100 * minor + patch`.
        const PER_MAJOR_VERSION: usize = 10_000;
        // SAFETY: every version has this function, with this type.
        let version = unsafe { library.get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion").ok()?() };
        (version / PER_MAJOR_VERSION).try_into().ok()
    }

    functions! {
        cublasStatus_t;
        fn cublasLtCreate(handle: *mut cublasLtHandle_t);
        fn cublasLtMatmul(
            handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, alpha: *const c_void,
            a: *const c_void, a_layout: cublasLtMatrixLayout_t, b: *const c_void, b_layout: cublasLtMatrixLayout_t,
            beta: *const c_void,
            c: *const c_void, c_layout: cublasLtMatrixLayout_t, d: *mut c_void, d_layout: cublasLtMatrixLayout_t,
            algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
            stream: cudaStream_t,
        );
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t,
            a_layout: cublasLtMatrixLayout_t, b_layout: cublasLtMatrixLayout_t,
            c_layout: cublasLtMatrixLayout_t, d_layout: cublasLtMatrixLayout_t,
            preference: cublasLtMatmulPreference_t,
            wanted: c_int, algorithms: *mut cublasLtMatmulHeuristicResult_t, found: *mut c_int,
        );
        fn cublasLtMatmulDescCreate(
            operation: *mut cublasLtMatmulDesc_t, compute: cublasComputeType_t, scale: cudaDataType_t,
        );
        fn cublasLtMatmulDescSetAttribute(
            operation: cublasLtMatmulDesc_t, setting: cublasLtMatmulDescAttributes_t,
            value: *const c_void, bytes: usize,
        );
        fn cublasLtMatmulDescDestroy(operation: cublasLtMatmulDesc_t);
        fn cublasLtMatrixLayoutCreate(
            layout: *mut cublasLtMatrixLayout_t, dtype: cudaDataType_t, rows: u64, cols: u64, pitch: i64,
        );
        fn cublasLtMatrixLayoutSetAttribute(
            layout: cublasLtMatrixLayout_t, setting: cublasLtMatrixLayoutAttribute_t,
            value: *const c_void, bytes: usize,
        );
        fn cublasLtMatrixLayoutDestroy(layout: cublasLtMatrixLayout_t);
        fn cublasLtMatmulPreferenceCreate(preference: *mut cublasLtMatmulPreference_t);
        fn cublasLtMatmulPreferenceSetAttribute(
            preference: cublasLtMatmulPreference_t, setting: cublasLtMatmulPreferenceAttributes_t,
            value: *const c_void, bytes: usize,
        );
        fn cublasLtMatmulPreferenceDestroy(preference: cublasLtMatmulPreference_t);
    }
}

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
