//! The safetensors format: a length, a JSON header, then each tensor's bytes.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::source::{Content, Source, Wanted};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::{DType, TensorView};

/// Room for about 150,000 tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;

fn stored(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I16 => Dtype::I16,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::Complex64 => Dtype::C64,
        DType::Complex128 => return None,
        DType::F8E4M3FN => Dtype::F8_E4M3,
        DType::F8E4M3FNUZ => Dtype::F8_E4M3FNUZ,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::F8E5M2FNUZ => Dtype::F8_E5M2FNUZ,
    })
}

/// A file's `__metadata__`.
pub(crate) type Annotations = HashMap<String, String>;

/// What a file says of itself.
pub(crate) struct Header {
    /// In the order of their data.
    pub(crate) names: Vec<String>,
    pub(crate) annotations: Annotations,
}

pub(super) fn read_header(source: &mut Source) -> Result<Header> {
    let header = read_metadata(source)?;
    Ok(Header { names: header.offset_keys(), annotations: header.metadata().clone().unwrap_or_default() })
}

fn read_metadata(source: &mut Source) -> Result<Metadata> {
    let header_len = u64::from_le_bytes(source.array()?);
    ensure!(
        header_len <= MAX_HEADER_BYTES,
        "not a safetensors file, or its header of {header_len} bytes is past the limit of {} MiB",
        MAX_HEADER_BYTES >> 20
    );
    // Parsing also checks that the tensors follow each other without gaps, and fit their shapes.
    serde_json::from_slice(&source.bytes(header_len)?)
        .map_err(|cause| error!(Invalid, "bad safetensors header: {cause}"))
}

pub(super) fn read<T: Content>(source: &mut Source, wanted: Wanted<'_>) -> Result<BTreeMap<String, T>> {
    let header = read_metadata(source)?;
    let mut entries = Vec::from_iter(header.tensors());
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let mut tensors = BTreeMap::new();
    for (name, info) in entries {
        let within = |error: Error| error.within(format_args!("tensor `{name}`"));
        if wanted(&name) {
            let tensor = read_tensor(source, info).map_err(within)?;
            tensors.insert(name, tensor);
        } else {
            source.skip((info.data_offsets.1 - info.data_offsets.0) as u64).map_err(within)?;
        }
    }
    source.finish()?;
    Ok(tensors)
}

fn read_tensor<T: Content>(source: &mut Source, info: &TensorInfo) -> Result<T> {
    let dtype = DType::ALL.into_iter().find(|&dtype| stored(dtype) == Some(info.dtype));
    let dtype = dtype.ok_or_else(|| DType::unsupported(&info.dtype.to_string()))?;
    source.tensor(dtype, &info.shape)
}

/// The parts of a file, in order. The data is borrowed, not copied.
pub(super) fn lay_out<'a>(
    mut tensors: Vec<(&str, TensorView<'a>)>,
    annotations: Option<Annotations>,
) -> Result<Vec<Cow<'a, [u8]>>> {
    tensors.sort_by_key(|&(name, _)| name);
    if let Some(pair) = tensors.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return Err(error!(Invalid, "two tensors are named `{}`", pair[0].0));
    }
    // Widest first after a padded header, so that a reader that maps the file finds them aligned.
    tensors.sort_by_key(|(_, view)| Reverse(view.dtype().size()));
    let (mut entries, mut data, mut offset) = (Vec::new(), Vec::new(), 0);
    for (name, view) in tensors {
        ensure!(name != "__metadata__", "safetensors reserves the name `{name}`");
        data.push(view.as_bytes().map_err(|error| error.within(format_args!("tensor `{name}`")))?.into());
        let data_offsets = (offset, offset + view.byte_len());
        offset = data_offsets.1;
        let dtype = stored(view.dtype())
            .ok_or_else(|| error!(Invalid, "tensor `{name}`: safetensors has no dtype {}", view.dtype()))?;
        let info = TensorInfo { dtype, shape: view.dims().to_vec(), data_offsets };
        entries.push((name.to_owned(), info));
    }
    let header = Metadata::new(annotations, entries).map_err(|cause| error!(Invalid, "{cause}"))?;
    let mut header = serde_json::to_vec(&header).map_err(|cause| error!(Invalid, "{cause}"))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let header_len = header.len() as u64;
    ensure!(header_len <= MAX_HEADER_BYTES, "the header is past the limit of {} MiB", MAX_HEADER_BYTES >> 20);
    Ok([header_len.to_le_bytes().to_vec().into(), header.into()].into_iter().chain(data).collect())
}
