//! Tensors that stay on a device between runs, and streams of the caller's to run in.
//!
//! Invariant: safe code can only make tensors that own their memory, and a run checks whose it is.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use tensmith_ir::{DType, Tensor, TensorRef};
use tensmith_runtime::Resident;
use tensmith_runtime::device::{Contents, Device, DeviceSlice, Direction, Memory};

use crate::{Error, ErrorKind, Instance, Program, Result, RunOptions};

/// A tensor in a device's memory, for a program that was compiled with
/// [`Options::tensors_on_device`](crate::Options::tensors_on_device).
///
/// ```
/// use tensmith::{DType, Device, Model, Options, RunOptions, TensorRef};
///
/// let model = Model::parse("fn main(x: f32[2]) { y = x + x \n return y }")?;
/// let program = tensmith::compile(model, &Options::new().device(Device::soft()).tensors_on_device())?;
/// let mut x = program.upload(TensorRef::new(&[2], &[1f32, 3.0])?)?;
/// let mut y = program.allocate(DType::F32, &[2])?;
/// let mut instance = program.instance()?;
/// for _ in 0..3 {
///     instance.run_on_device(&[("x", &x)], &mut [("y", &mut y)], &RunOptions::new())?;
///     std::mem::swap(&mut x, &mut y);
/// }
/// assert_eq!(program.download(&x)?.as_slice::<f32>()?, [8.0, 24.0]);
/// # Ok::<(), tensmith::Error>(())
/// ```
pub struct DeviceTensor {
    dtype: DType,
    shape: Vec<usize>,
    strides: Option<Vec<usize>>,
    address: u64,
    /// None if the memory is the caller's.
    owner: Option<(Memory, Arc<dyn Device>)>,
}

impl DeviceTensor {
    /// A tensor in memory that another library allocated. `strides` are in elements; `None` is row-major.
    ///
    /// # Safety
    /// There is a stride for each axis. Until every run that is given the tensor has finished, `address`
    /// and every element after it up to the last are live memory of that program's device, that nothing
    /// else writes. If it is an output or a workspace, nothing else reads it either.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> DeviceTensor {
        DeviceTensor {
            dtype,
            shape: shape.to_vec(),
            strides: strides.map(<[usize]>::to_vec),
            address,
            owner: None,
        }
    }

    /// The dtype of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where its first element is. On a CUDA device, that is a device pointer.
    pub fn address(&self) -> u64 {
        self.address
    }

    fn on(&self, device: &Arc<dyn Device>) -> Result<Resident<'_>> {
        let is_same = |own: &Arc<dyn Device>| {
            Arc::ptr_eq(own, device) || !(own.target().is_gpu() || device.target().is_gpu())
        };
        if let Some((_, own)) = self.owner.as_ref().filter(|(_, own)| !is_same(own)) {
            let (own, wanted) = (&own.target().name, &device.target().name);
            let cause = format!(
                "a tensor is on another device ({own}) than the program's ({wanted})\nhelp: download it, and upload it again"
            );
            return Err(Error::new(ErrorKind::Input, cause));
        }
        Ok(Resident {
            dtype: self.dtype,
            shape: &self.shape,
            strides: self.strides.as_deref(),
            address: self.address,
        })
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceTensor({}{:?} at {:#x})", self.dtype, self.shape, self.address)
    }
}

/// A CUDA stream of the caller's. See [`RunOptions::stream`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// The stream with this `CUstream` or `cudaStream_t`. 0 is the default stream.
    ///
    /// # Safety
    /// It is a live stream in the primary context of the program's GPU. Until the stream has finished a
    /// run, the caller uses that run's tensors only in the stream's order. A graph into which a run was
    /// captured is launched only while the instance lives, and has not run at larger sizes since.
    pub unsafe fn from_raw(handle: usize) -> Stream {
        Stream(handle)
    }
}

/// Tensors on the first of the devices that the program was compiled for.
impl Program {
    /// A row-major tensor of zeros.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        self.reserve(dtype, shape, Contents::Zeros)
    }

    /// A row-major copy of a tensor of the host's.
    pub fn upload(&self, tensor: TensorRef<'_>) -> Result<DeviceTensor> {
        let copy = self.reserve(tensor.dtype(), tensor.shape(), Contents::Unspecified)?;
        let dense = tensor.strides().map(|_| tensor.to_tensor()).transpose()?;
        let from = DeviceSlice::of_host(dense.as_ref().map_or(tensor.bytes(), Tensor::bytes));
        // SAFETY: the copy is new, and has the tensor's dtype and shape.
        unsafe {
            self.transfer(from, DeviceSlice { address: copy.address, ..from }, Direction::HostToDevice)
        }?;
        Ok(copy)
    }

    /// A copy on the host.
    pub fn download(&self, tensor: &DeviceTensor) -> Result<Tensor> {
        let Resident { dtype, shape, strides, address } = tensor.on(self.first_device())?;
        let strides = strides.filter(|_| !shape.contains(&0));
        let span = strides.map(|strides| {
            [1 + shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()]
        });
        let mut copy = Tensor::zeros(dtype, span.as_ref().map_or(shape, |span| span))?;
        let to = DeviceSlice::of_host_mut(copy.bytes_mut());
        // SAFETY: the copy is new, and reaches from the tensor's first element to its last.
        unsafe { self.transfer(DeviceSlice { address, ..to }, to, Direction::DeviceToHost) }?;
        strides.map_or(Ok(copy.clone()), |strides| {
            Ok(TensorRef::strided(dtype, shape, strides, copy.bytes())?.to_tensor()?)
        })
    }

    fn reserve(&self, dtype: DType, shape: &[usize], contents: Contents) -> Result<DeviceTensor> {
        let bytes =
            shape.iter().fold(dtype.size_bytes() as u64, |bytes, &size| bytes.saturating_mul(size as u64));
        let (device, shape) = (self.first_device().clone(), shape.to_vec());
        let memory = device.allocate(bytes, contents)?;
        Ok(DeviceTensor {
            dtype,
            shape,
            strides: None,
            address: memory.slice().address,
            owner: Some((memory, device)),
        })
    }

    /// # Safety
    /// Both are live memory of the kinds that `direction` says.
    unsafe fn transfer(&self, from: DeviceSlice, to: DeviceSlice, direction: Direction) -> Result<()> {
        if from.bytes > 0 {
            let mut queue = self.first_device().queue()?;
            // SAFETY: this is the caller's promise.
            unsafe { queue.copy(from, to, direction) }?;
            queue.finish()?;
        }
        Ok(())
    }
}

impl Instance {
    /// Runs a program that was compiled with [`Options::tensors_on_device`](crate::Options::tensors_on_device).
    ///
    /// Every output needs a row-major place at a multiple of 16 bytes. An input must have the layout that
    /// the model declares.
    pub fn run_on_device(
        &mut self,
        inputs: &[(&str, &DeviceTensor)],
        outputs: &mut [(&str, &mut DeviceTensor)],
        options: &RunOptions<'_>,
    ) -> Result<()> {
        self.run_resident(inputs, outputs, None, options)
    }

    /// As [`Instance::run_on_device`], with its intermediate values in the caller's `workspace`, which is
    /// needed only for this run.
    ///
    /// That is a vector of at least [`Instance::workspace_bytes`] bytes, at a multiple of 256.
    pub fn run_in_workspace(
        &mut self,
        inputs: &[(&str, &DeviceTensor)],
        outputs: &mut [(&str, &mut DeviceTensor)],
        workspace: &mut DeviceTensor,
        options: &RunOptions<'_>,
    ) -> Result<()> {
        let (program, ..) = self.general()?;
        let lent = match workspace.on(program.first_device())? {
            Resident { dtype: DType::U8, shape: &[bytes], strides: None | Some([1]), address }
                if bytes == 0 || address.is_multiple_of(tensmith_schedule::ALIGNMENT_BYTES) =>
            {
                DeviceSlice { address, bytes: bytes as u64 }
            }
            _ => {
                let cause = format!(
                    "the workspace is {workspace:?}, but must be a vector of `u8` at a multiple of 256 bytes\nhelp: use `Program::allocate`"
                );
                return Err(Error::new(ErrorKind::Input, cause));
            }
        };
        self.run_resident(inputs, outputs, Some(lent), options)
    }

    /// How much [`Instance::run_in_workspace`] needs for inputs of these shapes. Values whose sizes depend on
    /// data are not counted, and stay in the instance's own memory.
    pub fn workspace_bytes(
        &mut self,
        inputs: &[(&str, &DeviceTensor)],
        options: &RunOptions<'_>,
    ) -> Result<u64> {
        // Asking must not move a seeded sequence on.
        let keys = |program: &Program| program.allocate(DType::U64, &[2]);
        self.with_inputs(inputs, keys, |instance, inputs, _| {
            Ok(instance.workspace_bytes(inputs, &options.lowered())?)
        })
    }

    fn run_resident(
        &mut self,
        inputs: &[(&str, &DeviceTensor)],
        outputs: &mut [(&str, &mut DeviceTensor)],
        workspace: Option<DeviceSlice>,
        options: &RunOptions<'_>,
    ) -> Result<()> {
        let stream = options.stream.map(|stream| stream.0);
        let keys = |program: &Program| program.upload(program.0.keys.for_run().tensor());
        self.with_inputs(inputs, keys, |instance, inputs, device| {
            let outputs = outputs.iter().map(|(name, tensor)| Ok((*name, tensor.on(device)?)));
            let outputs = outputs.collect::<Result<Vec<_>>>()?;
            // SAFETY: a tensor owns memory of this device, and outputs and the workspace are borrowed
            // exclusively; or else the caller vouched for it, as for the stream.
            Ok(unsafe { instance.run_resident(inputs, &outputs, workspace, stream, &options.lowered()) }?)
        })?;
        let (_, version, instance) = self.general()?;
        Ok(version.advance(instance)?)
    }

    /// Calls `work` with the caller's inputs and any random keys.
    fn with_inputs<T>(
        &mut self,
        inputs: &[(&str, &DeviceTensor)],
        keys: impl FnOnce(&Program) -> Result<DeviceTensor>,
        work: impl FnOnce(&mut tensmith_runtime::Instance, &[(&str, Resident<'_>)], &Arc<dyn Device>) -> Result<T>,
    ) -> Result<T> {
        let (program, version, instance) = self.general()?;
        if !program.0.planner.options.tensors_on_device {
            let cause =
                "the program takes tensors of the host's\nhelp: compile it with `Options::tensors_on_device`";
            return Err(Error::new(ErrorKind::Options, cause));
        }
        let device = program.first_device();
        // Freeing these at the end waits for the work that reads them.
        let keys = version.draws.then(|| keys(program)).transpose()?;
        let inputs = inputs
            .iter()
            .copied()
            .chain(keys.iter().map(|keys| (tensmith_onnx::RANDOM_KEYS, keys)))
            .map(|(name, tensor)| Ok((name, tensor.on(device)?)))
            .collect::<Result<Vec<_>>>()?;
        work(instance, &inputs, device)
    }
}
