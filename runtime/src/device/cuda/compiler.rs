//! Compiles generated functions with NVRTC, and launches them.
//!
//! Invariant: a function is compiled once for as long as any program holds it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use rustc_hash::FxHashMap;
use tensmith_codegen::cuda::{Function, HEADERS, OPTIONS};
use tensmith_ir::Arrange;

use super::cache::{Cache, Key};
use super::driver::{Gpu, Owned, Raw};
use super::libraries::cuda as sys;
use super::libraries::nvrtc::{self, NVRTC_SUCCESS};
use crate::device::DeviceError;

/// The machine code of generated source for an architecture such as `sm_80`, or `None` if NVRTC is not
/// installed. It needs no GPU.
pub fn compile_source(source: &str, architecture: &str) -> Option<Result<Vec<u8>, String>> {
    nvrtc::find().ok()?;
    let c_string = |text: &str| CString::new(text).expect("generated source has no NUL");
    let pointers =
        |strings: &[CString]| strings.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
    let (names, headers): (Vec<_>, Vec<_>) =
        HEADERS.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
    let architecture = format!("--gpu-architecture={architecture}");
    let options: Vec<CString> = OPTIONS.iter().copied().chain([&*architecture]).map(c_string).collect();
    let (source, mut program, mut bytes) = (c_string(source), null_mut(), 0);
    // SAFETY: every string outlives the program, and each buffer has the size that NVRTC gave for it.
    unsafe {
        let (count, headers, names) = (HEADERS.len() as c_int, pointers(&headers), pointers(&names));
        let created = nvrtc::nvrtcCreateProgram(
            &mut program,
            source.as_ptr(),
            c"tensmith.cu".as_ptr(),
            count,
            headers.as_ptr(),
            names.as_ptr(),
        );
        if created != NVRTC_SUCCESS {
            return Some(Err(format!("NVRTC could not start: {created:?}")));
        }
        let compiled =
            nvrtc::nvrtcCompileProgram(program, options.len() as c_int, pointers(&options).as_ptr());
        let result =
            if compiled == NVRTC_SUCCESS && nvrtc::nvrtcGetCUBINSize(program, &mut bytes) == NVRTC_SUCCESS {
                let mut code = vec![0; bytes];
                nvrtc::nvrtcGetCUBIN(program, code.as_mut_ptr().cast());
                Ok(code)
            } else {
                nvrtc::nvrtcGetProgramLogSize(program, &mut bytes);
                let mut log = vec![0; bytes + 1];
                nvrtc::nvrtcGetProgramLog(program, log.as_mut_ptr().cast());
                Err(format!("{compiled:?}: {}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])))
            };
        nvrtc::nvrtcDestroyProgram(&mut program);
        Some(result)
    }
}

/// The key of something that depends on `parts`, and on all that turns source into code for this GPU.
pub(super) fn toolchain_key<'a>(gpu: &Gpu, parts: impl IntoIterator<Item = &'a str>) -> Key {
    let [mut major, mut minor] = [0; 2];
    // SAFETY: an open GPU has found NVRTC, and both places are live.
    unsafe { nvrtc::nvrtcVersion(&mut major, &mut minor) };
    let compiler = format!("NVRTC {major}.{minor} for {}", gpu.architecture());
    let mut all = vec![&*compiler];
    all.extend(OPTIONS.iter().copied());
    all.extend(HEADERS.iter().map(|(_, text)| *text));
    parts.into_iter().for_each(|part| all.push(part));
    Key::of(all)
}

/// The functions of one GPU that are in use.
#[derive(Default)]
pub(super) struct Modules(Mutex<FxHashMap<Function, Weak<Module>>>);

/// A function, which is compiled when it is first needed.
pub(super) struct Module {
    gpu: &'static Gpu,
    pub function: Function,
    loaded: OnceLock<Result<Loaded, DeviceError>>,
}

struct Loaded {
    entry: Raw<sys::CUfunction>,
    _module: Owned<sys::CUmodule>,
}

impl Module {
    pub fn of(gpu: &'static Gpu, function: Function) -> Arc<Module> {
        let mut modules = gpu.modules.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_sound = |module: &Arc<Module>| !matches!(module.loaded.get(), Some(Err(_)));
        modules.get(&function).and_then(Weak::upgrade).filter(is_sound).unwrap_or_else(|| {
            if modules.len() == modules.capacity() {
                modules.retain(|_, module| module.strong_count() > 0);
            }
            let module = Arc::new(Module { gpu, function: function.clone(), loaded: OnceLock::new() });
            modules.insert(function, Arc::downgrade(&module));
            module
        })
    }

    /// Compiles those of `modules` that are not compiled yet, on all cores.
    pub fn load_all(mut modules: Vec<&Arc<Module>>, cache: Option<&Cache>) -> Result<(), DeviceError> {
        modules
            .arrange_by_key(|module| (std::cmp::Reverse(module.function.shared_bytes), Arc::as_ptr(module)));
        modules.dedup_by_key(|module| Arc::as_ptr(module));
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(module) = modules.get(next.fetch_add(1, Relaxed)) {
                module.loaded.get_or_init(|| module.load(cache));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, usize::from).min(modules.len()) {
                // NVRTC recurses deeply. If a thread cannot start, the others do its share.
                let _ = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        modules.iter().try_for_each(|module| module.entry().map(drop))
    }

    #[inline]
    fn entry(&self) -> Result<sys::CUfunction, DeviceError> {
        self.loaded
            .get_or_init(|| self.load(None))
            .as_ref()
            .map(|loaded| loaded.entry.0)
            .map_err(Clone::clone)
    }

    fn machine_code(&self, cache: Option<&Cache>) -> Result<Vec<u8>, DeviceError> {
        let (gpu, source) = (self.gpu, self.function.source());
        let entry = cache.map(|cache| (cache, toolchain_key(gpu, [&*source])));
        if let Some(code) = entry.and_then(|(cache, key)| cache.get(key)) {
            return Ok(code);
        }
        let code =
            compile_source(&source, &gpu.architecture()).unwrap_or_else(|| Err("NVRTC is missing".into()));
        let code = code.map_err(|log| gpu.failed(format!("a kernel did not compile: {log}")))?;
        if let Some((cache, key)) = entry {
            cache.put(key, &code);
        }
        Ok(code)
    }

    fn load(&self, cache: Option<&Cache>) -> Result<Loaded, DeviceError> {
        let (gpu, code) = (self.gpu, self.machine_code(cache)?);
        let (_entered, name) = (gpu.enter()?, CString::new(Function::NAME).expect("the name has no NUL"));
        let limit = sys::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let mut entry = null_mut();
        // SAFETY: the code is a whole image from NVRTC, and the module outlives its function.
        unsafe {
            let module = gpu.own(
                "loading a kernel",
                |module| sys::cuModuleLoadData(module, code.as_ptr().cast()),
                sys::cuModuleUnload,
            )?;
            gpu.check("loading a kernel", sys::cuModuleGetFunction(&mut entry, module.get(), name.as_ptr()))?;
            gpu.check(
                "reserving shared memory",
                sys::cuFuncSetAttribute(entry, limit, self.function.shared_bytes as c_int),
            )?;
            Ok(Loaded { entry: Raw(entry), _module: module })
        }
    }

    /// # Safety
    /// The context is entered. `arguments` points to a value for each parameter, with which the function
    /// stays within live memory. If it `runs_beside` earlier launches, it has no bytes in common with them that
    /// either writes, and the GPU is Hopper or later.
    pub unsafe fn launch(
        &self,
        blocks: u64,
        runs_beside: bool,
        arguments: &mut [*mut c_void],
        stream: sys::CUstream,
    ) -> Result<(), DeviceError> {
        if blocks > i32::MAX as u64 {
            return Err(self.gpu.failed(format!(
                "a kernel needs {blocks} blocks, and the limit is {}\nhelp: use smaller inputs",
                i32::MAX
            )));
        }
        let starts_early = sys::CUlaunchAttribute::new(
            sys::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            [1, 0, 0],
        );
        let cluster_shape = [self.function.cluster_blocks, 1, 1];
        let cluster = sys::CUlaunchAttribute::new(sys::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster_shape);
        // Hopper is the first to have either.
        let mut attributes = [starts_early, cluster];
        let used = u32::from(self.gpu.generation >= 90) + u32::from(self.function.cluster_blocks > 1);
        let config = sys::CUlaunchConfig {
            grid: [blocks as u32, if runs_beside { Function::ROWS_BESIDE } else { 1 }, 1],
            block: [self.function.block_threads, 1, 1],
            shared_bytes: self.function.shared_bytes,
            stream,
            attributes: attributes.as_mut_ptr(),
            attribute_count: used,
        };
        // SAFETY: this is the caller's promise, and from Hopper on a function waits for the one before it.
        let launched =
            unsafe { sys::cuLaunchKernelEx(&config, self.entry()?, arguments.as_mut_ptr(), null_mut()) };
        self.gpu.check("launching a kernel", launched)
    }
}
