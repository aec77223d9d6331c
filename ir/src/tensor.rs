//! Tensors in host memory: owned, shared, borrowed from the caller, or still in a file.
//!
//! Invariant: a tensor's bytes cover every element that its shape and strides reach.

#[cfg(any(test, feature = "ndarray"))]
mod arrays;
mod identity;
mod recycler;
mod stored;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{CheckedBitPattern, NoUninit};
pub use identity::BytesIdentity;
use recycler::Owned;
pub use recycler::Recycler;
use stored::Stored;
pub use stored::StoredBytes;

use crate::{DType, Scalar};

/// Owned tensors start on a cache line, so that no full-width vector load straddles two.
const ALIGNMENT: usize = 64;

/// Why a tensor could not be made or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum TensorError {
    #[error("a tensor of {dtype}{shape:?} takes {needed} bytes, but {given} were given")]
    WrongLength { dtype: DType, shape: Vec<usize>, needed: usize, given: usize },
    #[error("a tensor of {dtype}{shape:?} is too large for this machine's memory")]
    TooLarge { dtype: DType, shape: Vec<usize> },
    #[error("the strides {strides:?} do not fit the shape {shape:?}, or reach past the data")]
    BadStrides { shape: Vec<usize>, strides: Vec<usize> },
    #[error("the tensor holds {holds}, not {asked}")]
    WrongDType { holds: DType, asked: DType },
    #[error("the tensor's bytes are not aligned or not valid as {0}\nhelp: copy the elements with `to_vec`")]
    NotASlice(DType),
    #[error("the array's elements have gaps, or run backwards\nhelp: copy them with `Tensor::from_ndarray`")]
    NotContiguous,
    #[error("cannot read {file}: {cause}")]
    Unreadable { file: String, cause: String },
}

/// A Rust type that can be a tensor's element.
pub trait Element: NoUninit + CheckedBitPattern + Send + Sync {
    /// The matching dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => { $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })* };
}
elements!(f32 => F32, f64 => F64, half::f16 => F16, half::bf16 => BF16, bool => Bool);
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);

/// Bytes that tensors can share without copying, such as a mapped file.
pub trait SharedBytes: Send + Sync {
    /// All of the bytes. They must not change.
    fn bytes(&self) -> &[u8];

    /// A hint that `range` will not be read for a while, so its pages need not stay resident.
    fn release(&self, _range: Range<usize>) {}
}

impl SharedBytes for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }
}

#[derive(Clone)]
enum Storage {
    Owned(Arc<Owned>),
    Shared(Arc<dyn SharedBytes>),
    Stored(Arc<Stored>),
}

/// A row-major tensor. Cloning shares the elements, and writing to a shared tensor copies them first.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
    range: Range<usize>,
}

fn size_bytes(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
    // Zeros are left out, so that the strides of an empty tensor cannot overflow either.
    let full = shape.iter().try_fold(dtype.size_bytes(), |bytes, &size| bytes.checked_mul(size.max(1)));
    let full = full.filter(|&bytes| bytes < isize::MAX as usize - ALIGNMENT);
    let full = full.ok_or_else(|| TensorError::TooLarge { dtype, shape: shape.to_vec() })?;
    Ok(if shape.contains(&0) { 0 } else { full })
}

fn check_length(dtype: DType, shape: &[usize], given: usize) -> Result<(), TensorError> {
    match size_bytes(dtype, shape)? {
        needed if needed == given => Ok(()),
        needed => Err(TensorError::WrongLength { dtype, shape: shape.to_vec(), needed, given }),
    }
}

impl Tensor {
    /// A tensor with a copy of `elements`, which are in row-major order.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Tensor, TensorError> {
        let len = size_bytes(dtype, shape)?;
        let bytes: Vec<u8> = bytemuck::try_zeroed_vec(len + ALIGNMENT)
            .map_err(|()| TensorError::TooLarge { dtype, shape: shape.to_vec() })?;
        let start = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Tensor {
            dtype,
            shape: shape.to_vec(),
            storage: Storage::Owned(Arc::new(Owned::new(bytes))),
            range: start..start + len,
        })
    }

    /// The bytes that a tensor of this type takes, if one can exist.
    pub fn bytes_for(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
        size_bytes(dtype, shape)
    }

    /// A tensor with a copy of little-endian `bytes`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor, TensorError> {
        check_length(dtype, shape, bytes.len())?;
        let mut tensor = Tensor::zeros(dtype, shape)?;
        tensor.bytes_mut().copy_from_slice(bytes);
        Ok(tensor)
    }

    /// A tensor over `range` of `owner`, with no copy. The range need not be aligned.
    pub fn shared(
        dtype: DType,
        shape: &[usize],
        owner: Arc<dyn SharedBytes>,
        range: Range<usize>,
    ) -> Result<Tensor, TensorError> {
        let range = range.start.min(owner.bytes().len())..range.end.min(owner.bytes().len());
        check_length(dtype, shape, range.len())?;
        Ok(Tensor {
            dtype,
            shape: shape.to_vec(),
            range: range.start..range.start + range.len(),
            storage: Storage::Shared(owner),
        })
    }

    /// A tensor whose element at each row-major position is `element(position)`, cast to `dtype`.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Scalar,
    ) -> Result<Tensor, TensorError> {
        let mut tensor = Tensor::zeros(dtype, shape)?;
        for (position, bytes) in tensor.bytes_mut().chunks_exact_mut(dtype.size_bytes()).enumerate() {
            let value = element(position);
            let value = if value.dtype() == dtype { value } else { value.cast(dtype) };
            bytes.copy_from_slice(&value.bits().to_le_bytes()[..dtype.size_bytes()]);
        }
        Ok(tensor)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len() / self.dtype.size_bytes()
    }

    /// The number of bytes that the elements take.
    pub fn size_bytes(&self) -> usize {
        self.range.len()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The same elements under another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Tensor, TensorError> {
        check_length(self.dtype, shape, self.range.len())?;
        Ok(Tensor { shape: shape.to_vec(), ..self.clone() })
    }

    /// These positions of the first axis, with no copy, if it has them.
    pub fn slice(&self, positions: Range<usize>) -> Option<Tensor> {
        let (&count, rest) = self.shape.split_first()?;
        let offset = |position: usize| self.range.start + position * (self.range.len() / count.max(1));
        (positions.start <= positions.end && positions.end <= count).then(|| Tensor {
            dtype: self.dtype,
            shape: [&[positions.len()], rest].concat(),
            range: offset(positions.start)..offset(positions.end),
            storage: match &self.storage {
                Storage::Stored(stored) => Storage::stored(stored.file.clone()),
                in_memory => in_memory.clone(),
            },
        })
    }

    /// The elements as little-endian bytes. Those of a [shared](Tensor::shared) tensor may be unaligned.
    ///
    /// # Panics
    /// If the tensor [is in a file](Tensor::is_in_file) that cannot be read. [`Tensor::keep`] returns that error.
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Owned(owned) => &owned.bytes[self.range.clone()],
            Storage::Shared(owner) => &owner.bytes()[self.range.clone()],
            Storage::Stored(stored) => {
                stored.keep(&self.range).unwrap_or_else(|error| panic!("{error}")).bytes()
            }
        }
    }

    /// The elements as aligned bytes that this tensor alone holds.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.as_mut().bytes
    }

    /// Tells a mapped file that these elements need not stay resident. They remain readable.
    pub fn release(&self) {
        match &self.storage {
            Storage::Owned(_) => {}
            Storage::Shared(owner) => owner.release(self.range.clone()),
            Storage::Stored(stored) => stored.kept.get().into_iter().for_each(Tensor::release),
        }
    }

    /// The elements, without a copy.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        self.check_dtype(T::DTYPE)?;
        if self.is_empty() {
            return Ok(&[]);
        }
        self.keep()?;
        bytemuck::checked::try_cast_slice(self.bytes()).map_err(|_| TensorError::NotASlice(self.dtype))
    }

    /// A copy of the elements.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        self.check_dtype(T::DTYPE)?;
        let read = |value: Scalar| {
            bytemuck::checked::pod_read_unaligned::<T>(&value.bits().to_le_bytes()[..size_of::<T>()])
        };
        let mut elements = Vec::<T>::new();
        let too_large = |_| TensorError::TooLarge { dtype: self.dtype, shape: self.shape.clone() };
        elements.try_reserve_exact(self.len()).map_err(too_large)?;
        elements.extend(self.loaded()?.iter().map(read));
        Ok(elements)
    }

    fn check_dtype(&self, asked: DType) -> Result<(), TensorError> {
        if asked == self.dtype { Ok(()) } else { Err(TensorError::WrongDType { holds: self.dtype, asked }) }
    }

    /// The element at a row-major position.
    ///
    /// # Panics
    /// If `position` is not less than [`Tensor::len`].
    pub fn at(&self, position: usize) -> Scalar {
        let size = self.dtype.size_bytes();
        let mut image = [0; 8];
        image[..size].copy_from_slice(&self.bytes()[position * size..][..size]);
        Scalar::from_bits(self.dtype, u64::from_le_bytes(image))
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        (0..self.len()).map(|position| self.at(position))
    }

    /// The elements converted as the `cast` op converts them.
    pub fn cast(&self, dtype: DType) -> Result<Tensor, TensorError> {
        let source = self.loaded()?;
        Tensor::from_fn(dtype, &self.shape, |position| source.at(position))
    }

    /// Borrows the tensor as an input.
    pub fn as_ref(&self) -> TensorRef<'_> {
        TensorRef { dtype: self.dtype, shape: &self.shape, strides: None, bytes: self.bytes() }
    }

    /// Borrows the tensor as a place for an output.
    pub fn as_mut(&mut self) -> TensorMut<'_> {
        if !matches!(&self.storage, Storage::Owned(bytes) if Arc::strong_count(bytes) == 1) {
            *self = self.as_ref().to_tensor().expect("memory for a copy of the tensor");
        }
        let Storage::Owned(bytes) = &mut self.storage else { unreachable!("made owned above") };
        TensorMut {
            dtype: self.dtype,
            shape: &self.shape,
            bytes: &mut Arc::make_mut(bytes).bytes[self.range.clone()],
        }
    }
}

impl From<Scalar> for Tensor {
    fn from(value: Scalar) -> Tensor {
        Tensor::from_fn(value.dtype(), &[], |_| value).expect("memory for one element")
    }
}

/// Equal dtypes, shapes and bits.
impl PartialEq for Tensor {
    fn eq(&self, other: &Tensor) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 32;
        if self.is_in_file() {
            return write!(f, "{}{:?} in a file", self.dtype, self.shape);
        }
        let shown: Vec<String> = self.iter().take(SHOWN).map(|value| value.to_string()).collect();
        write!(
            f,
            "{}{:?} [{}{}]",
            self.dtype,
            self.shape,
            shown.join(", "),
            if self.len() > SHOWN { ", ..." } else { "" }
        )
    }
}

/// A borrowed tensor, row-major unless it has strides.
#[derive(Clone, Copy)]
pub struct TensorRef<'a> {
    dtype: DType,
    shape: &'a [usize],
    strides: Option<&'a [usize]>,
    bytes: &'a [u8],
}

impl<'a> TensorRef<'a> {
    /// Borrows row-major `elements`.
    pub fn new<T: Element>(shape: &'a [usize], elements: &'a [T]) -> Result<Self, TensorError> {
        TensorRef::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Borrows row-major, little-endian `bytes`.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self, TensorError> {
        check_length(dtype, shape, bytes.len())?;
        Ok(TensorRef { dtype, shape, strides: None, bytes })
    }

    /// Borrows `bytes` laid out by `strides`, which count elements and may be 0.
    pub fn strided(
        dtype: DType,
        shape: &'a [usize],
        strides: &'a [usize],
        bytes: &'a [u8],
    ) -> Result<Self, TensorError> {
        let reach = |last: usize, (&size, &stride): (&usize, &usize)| {
            last.checked_add((size - 1).checked_mul(stride)?)
        };
        let fits = size_bytes(dtype, shape)? == 0
            || shape
                .iter()
                .zip(strides)
                .try_fold(0, reach)
                .is_some_and(|last| last < bytes.len() / dtype.size_bytes());
        if !fits || shape.len() != strides.len() {
            return Err(TensorError::BadStrides { shape: shape.to_vec(), strides: strides.to_vec() });
        }
        Ok(TensorRef { dtype, shape, strides: Some(strides), bytes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The strides in elements, unless the tensor was given as row-major.
    pub fn strides(&self) -> Option<&'a [usize]> {
        self.strides
    }

    /// The borrowed memory.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// A row-major copy.
    pub fn to_tensor(&self) -> Result<Tensor, TensorError> {
        let Some(strides) = self.strides else {
            return Tensor::from_bytes(self.dtype, self.shape, self.bytes);
        };
        let (mut tensor, size) = (Tensor::zeros(self.dtype, self.shape)?, self.dtype.size_bytes());
        for (position, element) in tensor.bytes_mut().chunks_exact_mut(size).enumerate() {
            let axes = self.shape.iter().zip(strides).rev();
            let (_, source) =
                axes.fold((position, 0), |(rest, at), (len, stride)| (rest / len, at + rest % len * stride));
            element.copy_from_slice(&self.bytes[source * size..][..size]);
        }
        Ok(tensor)
    }
}

impl<'a> From<&'a Tensor> for TensorRef<'a> {
    fn from(tensor: &'a Tensor) -> TensorRef<'a> {
        tensor.as_ref()
    }
}

/// Row-major memory of the caller's that a run writes into.
pub struct TensorMut<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a mut [u8],
}

impl<'a> TensorMut<'a> {
    /// Borrows row-major `elements`. For `bool`, use [`TensorMut::from_bytes`].
    pub fn new<T: Element + bytemuck::Pod>(
        shape: &'a [usize],
        elements: &'a mut [T],
    ) -> Result<Self, TensorError> {
        TensorMut::from_bytes(T::DTYPE, shape, bytemuck::cast_slice_mut(elements))
    }

    /// Borrows row-major `bytes`.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a mut [u8]) -> Result<Self, TensorError> {
        check_length(dtype, shape, bytes.len())?;
        Ok(TensorMut { dtype, shape, bytes })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The borrowed memory.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}
