//! Reading files whose headers may claim more than they hold.

use std::fs::{File, Metadata};
use std::io::{BufReader, Read};
use std::path::Path;

use crate::device::Allocator;
use crate::error::{Error, Result, ensure};
use crate::tensor::{DType, Tensor, TensorSpec};

/// Says by its name whether to read a tensor. The others may have any dtype, and take no memory.
pub(crate) type Wanted<'a> = &'a dyn Fn(&str) -> bool;

/// A path's extension in lower case; empty if it has none.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Hands a regular file and its length to `read`. Errors name the file.
pub(crate) fn read_file<T>(
    path: &Path,
    read: impl FnOnce(&mut BufReader<File>, u64) -> Result<T>,
) -> Result<T> {
    let opened = open(path).and_then(|(file, len)| read(&mut BufReader::new(file), len));
    opened.map_err(|error| error.within(path.display()))
}

fn open(path: &Path) -> Result<(File, u64)> {
    let failed = |cause| Error::io("open it", cause);
    // Looked at first, because opening a pipe waits for a writer.
    let metadata = path.metadata().map_err(failed)?;
    expect_regular(&metadata)?;
    ensure!(metadata.len() > 0, "the file is empty");
    Ok((File::open(path).map_err(failed)?, metadata.len()))
}

pub(super) fn expect_regular(metadata: &Metadata) -> Result<()> {
    ensure!(!metadata.is_dir(), "it is a directory, not a file");
    ensure!(metadata.is_file(), "it is a pipe, socket or device, not a regular file");
    Ok(())
}

/// Bytes of a known number, which bounds what is allocated for them.
pub(crate) struct Source<'a> {
    reader: &'a mut dyn Read,
    left: u64,
}

impl<'a> Source<'a> {
    pub(crate) fn new(reader: &'a mut dyn Read, len: u64) -> Self {
        Self { reader, left: len }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.left == 0
    }

    pub(super) fn expect(&self, len: u64) -> Result<()> {
        ensure!(
            len <= self.left,
            "the file is truncated: {len} more bytes are due, and {} are left",
            self.left
        );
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

    /// Reads little-endian elements in row-major order.
    pub(crate) fn tensor(&mut self, spec: TensorSpec) -> Result<Tensor> {
        self.tensor_with(spec, Self::fill)
    }

    /// Makes a tensor whose bytes `fill` reads from this source.
    pub(super) fn tensor_with(
        &mut self,
        spec: TensorSpec,
        fill: impl FnOnce(&mut Self, &mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        let spec = TensorSpec::sized(spec.dtype, spec.shape.dims())?;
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
        ensure!(self.is_empty(), "{} bytes follow the data", self.left);
        let extra = self.reader.read(&mut [0]).map_err(|cause| Error::io("read it", cause))?;
        ensure!(extra == 0, "it is longer than its stated size");
        Ok(())
    }
}
