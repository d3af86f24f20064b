//! A loaded kernel, and the driver's calls on it.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use gpu_core::{Error, ErrorKind, Result};

use crate::context::{Context, Handle, RawStream};
use crate::driver::sys::{CUfunction, CUstream};
use crate::driver::{FunctionAttribute, LaunchAttribute, LaunchConfig, Status, call};

/// A kernel in a context. It stays loaded for as long as its `Lease` lives. Calls but
/// [`launch`](Self::launch) need that context current.
#[derive(Clone, Copy, Debug)]
pub(super) struct Function {
    pub context: &'static Context,
    pub raw: Handle<CUfunction>,
}

/// What is the same in each launch of a kernel.
#[derive(Debug)]
pub(super) struct Block {
    pub threads: [u32; 3],
    /// The dynamic shared memory.
    pub shared_bytes: u32,
    /// There are none if the driver lacks `cuLaunchKernelEx`.
    pub attributes: Vec<LaunchAttribute>,
}

impl Block {
    #[inline(always)]
    fn config(&self, blocks: [u32; 3], stream: CUstream) -> LaunchConfig {
        LaunchConfig {
            blocks,
            threads: self.threads,
            shared_bytes: self.shared_bytes,
            stream,
            attributes: self.attributes.as_ptr(),
            attribute_count: self.attributes.len() as c_uint,
        }
    }
}

impl Function {
    /// Lets the function `name` run in such blocks, or says why it cannot. Limits only ever rise, so
    /// calls for one function must not overlap.
    pub fn admit(self, name: &str, block: &Block) -> Result<()> {
        // Asking also ends lazy loading here, where it cannot get stuck behind a running kernel.
        let most = self.attribute(FunctionAttribute::MaxThreads)?;
        let threads = block.threads.iter().product::<u32>();
        if threads > most {
            let message = format!(
                "kernel `{name}` has blocks of {threads} threads, but its registers or launch bounds set a limit of {most}"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if block.shared_bytes > self.attribute(FunctionAttribute::MaxDynamicSharedBytes)? {
            let raised = self.set(FunctionAttribute::MaxDynamicSharedBytes, block.shared_bytes);
            raised.map_err(|cause| {
                let message = format!("kernel `{name}` needs more static and dynamic shared memory than a block can have");
                Error::caused_by(ErrorKind::Unsupported, message, cause)
            })?;
        }
        Ok(())
    }

    pub fn attribute(self, attribute: FunctionAttribute) -> Result<u32> {
        let (driver, mut value) = (self.context.driver, 0);
        // SAFETY: the function is loaded, and `value` outlives the call.
        unsafe {
            call!(
                driver,
                cuFuncGetAttribute(&mut value, attribute, self.raw.0)
            )
        }?;
        Ok(value.max(0).cast_unsigned())
    }

    pub fn set(self, attribute: FunctionAttribute, value: u32) -> Result<()> {
        let (driver, value) = (self.context.driver, value.cast_signed());
        // SAFETY: the function is loaded.
        unsafe { call!(driver, cuFuncSetAttribute(self.raw.0, attribute, value)) }
    }

    /// The size of each parameter, if the driver is new enough to tell.
    pub fn parameter_sizes(self) -> Option<Vec<usize>> {
        let info = self.context.driver.optional.cuFuncGetParamInfo?;
        let size = |index| {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: the function is loaded, both outputs outlive the call, and an index past the
            // last is refused.
            (unsafe { info(self.raw.0, index, &mut offset, &mut size) } == Status::SUCCESS)
                .then_some(size)
        };
        Some((0..).map_while(size).collect())
    }

    /// How many such blocks one multiprocessor holds at once.
    pub fn resident_blocks(self, block: &Block) -> Result<u32> {
        let (mut blocks, shared) = (0, block.shared_bytes as usize);
        let threads = block.threads.iter().product::<u32>().cast_signed();
        // SAFETY: the function is loaded, and `blocks` outlives the call.
        unsafe {
            call!(
                self.context.driver,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut blocks,
                    self.raw.0,
                    threads,
                    shared
                )
            )
        }?;
        Ok(blocks.max(0).cast_unsigned())
    }

    /// How many clusters of `size` such blocks the device holds at once.
    pub fn resident_clusters(self, block: &Block, size: [u32; 3]) -> Result<u32> {
        const NAME: &str = "cuOccupancyMaxActiveClusters";
        let (driver, mut clusters) = (self.context.driver, 0);
        let query = driver.optional.cuOccupancyMaxActiveClusters;
        let query = query.ok_or_else(|| driver.library.lacks(NAME))?;
        let cluster = LaunchAttribute::cluster(size);
        let config = LaunchConfig {
            attributes: &cluster,
            attribute_count: 1,
            ..block.config(size, null_mut())
        };
        // SAFETY: the function is loaded, and the configuration, its attribute and `clusters` outlive
        // the call.
        driver.check(unsafe { query(&mut clusters, self.raw.0, &config) }, NAME)?;
        Ok(clusters.max(0).cast_unsigned())
    }

    /// # Safety
    ///
    /// The function's context is the stream's, `parameters` point to a value for each
    /// of its parameters, and with those it touches only memory that it may.
    #[inline(always)]
    pub unsafe fn launch(
        self,
        stream: RawStream,
        blocks: [u32; 3],
        block: &Block,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let (driver, function) = (self.context.driver, self.raw.0);
        let (config, parameters) = (block.config(blocks, stream.raw.0), parameters.as_mut_ptr());
        let ([gx, gy, gz], [bx, by, bz]) = (blocks, block.threads);
        // SAFETY: this is what the caller promises. The driver copies the values before it returns.
        let launch = || unsafe {
            match driver.optional.cuLaunchKernelEx {
                Some(launch) => launch(&config, function, parameters, null_mut()),
                None => (driver.api.cuLaunchKernel)(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    config.shared_bytes,
                    config.stream,
                    parameters,
                    null_mut(),
                ),
            }
        };
        driver.check(self.context.call_on_handle(launch)?, "cuLaunchKernel")
    }
}
