//! Loads compiled kernels onto a GPU and launches them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use arrayvec::{ArrayString, ArrayVec};

use super::api::{self, CUdevice_attribute, CUfunction, CUmodule, Handle};
use super::cache::compile_cached;
use super::driver::{Context, checked, obtain};
use super::nvrtc::Compiled;
use super::{CudaDevice, CudaStream, Source};
use crate::device::{Stream, lock};
use crate::error::{Result, error};

/// The `extern "C"` kernel in `source` whose name is `parts` joined by underscores.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<'a> {
    pub(crate) source: &'static Source,
    pub(crate) parts: &'a [&'a str],
}

/// The shape of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: (u32, u32),
    pub(crate) threads: u32,
    pub(crate) shared_bytes: u32,
}

/// A kernel parameter, passed by value. Pass pointers as `u64`.
pub(crate) trait Argument {}
impl<T: bytemuck::Pod> Argument for T {}

pub(super) struct Modules {
    capability: u32,
    loaded: Mutex<Loaded>,
    context: Arc<Context>,
}

#[derive(Default)]
struct Loaded {
    modules: Vec<(&'static str, Handle<CUmodule>)>,
    kernels: HashMap<String, Handle<CUfunction>>,
}

impl Loaded {
    fn has(&self, source: &Source) -> bool {
        self.modules.iter().any(|(name, _)| *name == source.name)
    }

    /// Looks every kernel up now. CUDA would load each at its first launch, which can wait for a
    /// running collective.
    fn add(&mut self, source: &'static Source, compiled: Compiled) -> Result<()> {
        // SAFETY: the image is NVRTC's output.
        let module = unsafe {
            obtain("load kernels", |module| api::cuModuleLoadData(module, compiled.cubin.as_ptr().cast()))
        }?;
        self.modules.push((source.name, Handle(module)));
        for name in compiled.kernels {
            let symbol = CString::new(&*name).unwrap_or_default();
            // SAFETY: the module is loaded.
            let kernel = unsafe {
                obtain("find a kernel", |kernel| api::cuModuleGetFunction(kernel, module, symbol.as_ptr()))
            }?;
            self.kernels.insert(name, Handle(kernel));
        }
        Ok(())
    }
}

impl Modules {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let capability = 10
            * context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self { capability, loaded: Mutex::default(), context: Arc::clone(context) })
    }

    fn find(&self, kernel: Kernel<'_>) -> Result<CUfunction> {
        let mut name = ArrayString::<96>::new();
        for part in kernel.parts {
            name.push_str(part);
            name.push('_');
        }
        name.pop();
        let mut loaded = lock(&self.loaded);
        if !loaded.has(kernel.source) {
            loaded.add(kernel.source, compile_cached(kernel.source, self.capability)?)?;
        }
        let found = loaded.kernels.get(name.as_str());
        found
            .map(|kernel| kernel.0)
            .ok_or_else(|| error!(Unavailable, "{}.cu has no kernel {name}", kernel.source.name))
    }
}

impl CudaDevice {
    /// Compiles `sources` side by side and loads them, so that no later launch has to.
    pub(crate) fn preload(&self, sources: &[&'static Source]) -> Result<()> {
        let capability = self.modules.capability;
        let mut loaded = lock(&self.modules.loaded);
        let missing: Vec<_> = sources.iter().copied().filter(|source| !loaded.has(source)).collect();
        let _current = self.make_current()?;
        std::thread::scope(|scope| {
            let spawn = |&source| scope.spawn(move || compile_cached(source, capability));
            let compilers: Vec<_> = missing.iter().map(spawn).collect();
            missing.iter().zip(compilers).try_for_each(|(source, compiler)| {
                let compiled =
                    compiler.join().map_err(|_| error!(Device, "NVRTC failed on {}.cu", source.name))?;
                loaded.add(source, compiled?)
            })
        })
    }

    /// Queues a kernel on `stream`.
    ///
    /// # Safety
    /// `arguments` match its parameters, and the memory that they name is large enough.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Stream,
        kernel: Kernel<'_>,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let launch = stream.native::<CudaStream>()?.begin_launch()?;
        let function = self.modules.find(kernel)?;
        let mut pointers: ArrayVec<*mut c_void, 24> =
            arguments.iter().map(|&argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        let (Grid { blocks: (x, y), threads, shared_bytes }, pointers) = (grid, pointers.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments, which the driver copies before returning.
        let status = unsafe {
            api::cuLaunchKernel(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared_bytes,
                launch.stream,
                pointers,
                null_mut(),
            )
        };
        checked("launch a kernel", status)
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        let _current = self.context.make_current();
        for &(_, module) in &lock(&self.loaded).modules {
            // SAFETY: loaded in `add`; the driver waits for its running kernels.
            unsafe { api::cuModuleUnload(module.0) };
        }
    }
}
