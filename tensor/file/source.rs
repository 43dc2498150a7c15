//! Reading files whose headers may claim more than they hold.

use std::fs::{File, Metadata};
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use crate::device::Allocator;
use crate::error::{Error, Result, ensure};
use crate::tensor::{DType, Tensor, TensorSpec};

/// Says by its name whether to read a tensor. The others may have any dtype, and take no memory.
pub(crate) type Wanted<'a> = &'a dyn Fn(&str) -> bool;

/// What is taken from a stored tensor: all of it, or its spec alone, which leaves the data unread.
pub(crate) trait Content: Sized {
    fn take(spec: TensorSpec, read: impl FnOnce() -> Result<Tensor>) -> Result<Self>;
}

impl Content for Tensor {
    fn take(_: TensorSpec, read: impl FnOnce() -> Result<Tensor>) -> Result<Self> {
        read()
    }
}

impl Content for TensorSpec {
    fn take(spec: TensorSpec, _: impl FnOnce() -> Result<Tensor>) -> Result<Self> {
        Ok(spec)
    }
}

/// A path's extension in lower case; empty if it has none.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Hands a regular file to `read`. Errors name the file.
pub(crate) fn read_file<T>(path: &Path, read: impl FnOnce(&mut Source) -> Result<T>) -> Result<T> {
    open(path).and_then(|mut source| read(&mut source)).map_err(|error| error.within(path.display()))
}

fn open(path: &Path) -> Result<Source> {
    let failed = |cause| Error::io("open it", cause);
    // Looked at first, because opening a pipe waits for a writer.
    let metadata = path.metadata().map_err(failed)?;
    expect_regular(&metadata)?;
    ensure!(metadata.len() > 0, "the file is empty");
    Ok(Source::new(BufReader::new(File::open(path).map_err(failed)?), metadata.len()))
}

pub(super) fn expect_regular(metadata: &Metadata) -> Result<()> {
    ensure!(!metadata.is_dir(), "it is a directory, not a file");
    ensure!(metadata.is_file(), "it is a pipe, socket or device, not a regular file");
    Ok(())
}

/// Bytes of a known number, which bounds what is allocated for them.
pub(crate) struct Source<R = BufReader<File>> {
    reader: R,
    left: u64,
}

impl<R: Read> Source<R> {
    pub(super) fn new(reader: R, len: u64) -> Self {
        Self { reader, left: len }
    }

    /// How many bytes have yet to be read.
    pub(crate) fn left(&self) -> u64 {
        self.left
    }

    fn expect(&self, len: u64) -> Result<()> {
        ensure!(
            len <= self.left,
            "the file is truncated: {len} more bytes are due, and {} are left",
            self.left
        );
        Ok(())
    }

    /// Checks that `len` bytes are left, and no more.
    pub(super) fn expect_last(&self, len: u64) -> Result<()> {
        self.expect(len)?;
        ensure!(len == self.left, "{} bytes follow the data", self.left - len);
        Ok(())
    }

    pub(super) fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.expect(buffer.len() as u64)?;
        self.left -= buffer.len() as u64;
        self.reader.read_exact(buffer).map_err(|cause| Error::io("read it", cause))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        self.expect(len)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len as usize).map_err(|cause| Error::io("read it", cause))?;
        bytes.resize(len as usize, 0);
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// Makes a tensor whose bytes `fill` reads from this source.
    pub(super) fn tensor_with(
        &mut self,
        spec: TensorSpec,
        fill: impl FnOnce(&mut Self, &mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        self.expect(spec.bytes() as u64)?;
        let mut tensor = Tensor::allocate(&Allocator::HOST, spec)?;
        let bytes = tensor.view_mut().into_bytes()?;
        fill(self, bytes)?;
        ensure!(
            spec.dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1),
            "a bool is neither 0 nor 1"
        );
        Ok(tensor)
    }

    /// Checks that nothing is left. Reaching the end is also what makes an archive compare checksums.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.expect_last(0)?;
        let extra = self.reader.read(&mut [0]).map_err(|cause| Error::io("read it", cause))?;
        ensure!(extra == 0, "it is longer than its stated size");
        Ok(())
    }
}

impl Source {
    /// The file, for a format that is not read in order.
    pub(super) fn file(&mut self) -> &mut (impl Read + Seek) {
        &mut self.reader
    }

    pub(super) fn skip(&mut self, len: u64) -> Result<()> {
        self.expect(len)?;
        self.left -= len;
        self.reader.seek_relative(len as i64).map_err(|cause| Error::io("read it", cause))
    }

    /// Moves past little-endian elements in row-major order.
    pub(crate) fn tensor<T: Content>(&mut self, dtype: DType, dims: &[usize]) -> Result<T> {
        let (spec, start) = (TensorSpec::sized(dtype, dims)?, self.left);
        let content = T::take(spec, || self.tensor_with(spec, Self::fill))?;
        let read = start - self.left;
        self.skip(spec.bytes() as u64 - read).map(|()| content)
    }
}
