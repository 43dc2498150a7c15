//! numpy's `.npy` arrays, and `.npz` archives of them.

use std::collections::BTreeMap;
use std::io::Read;

use zip::ZipArchive;

use super::source::{Content, Source, Wanted};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Shape, TensorSpec};

/// numpy's own limit.
const MAX_HEADER_BYTES: u64 = 10_000;
/// The most bytes that one byte of a deflate stream can stand for.
const MAX_DEFLATE_RATIO: u64 = 1032;

#[derive(serde::Deserialize)]
struct Header {
    /// A string such as `<f4`, or a list of fields.
    descr: serde_json::Value,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl Header {
    fn read(source: &mut Source<impl Read>) -> Result<Self> {
        let [magic @ .., major, _minor] = source.array::<8>()?;
        ensure!(&magic == b"\x93NUMPY", "not a .npy file");
        let len = match major {
            1 => u64::from(u16::from_le_bytes(source.array()?)),
            2 | 3 => u64::from(u32::from_le_bytes(source.array()?)),
            _ => return Err(error!(Invalid, ".npy version {major} is not one of 1, 2, 3")),
        };
        ensure!(len <= MAX_HEADER_BYTES, "a header of {len} bytes is past the limit of {MAX_HEADER_BYTES}");
        // The header is a Python dict, which differs from JSON only in spelling.
        const SPELLINGS: [(&str, &str); 8] = [
            (" ", ""),
            ("'", "\""),
            ("(", "["),
            (")", "]"),
            (",]", "]"),
            (",}", "}"),
            ("True", "true"),
            ("False", "false"),
        ];
        let python = String::from_utf8_lossy(&source.bytes(len)?).into_owned();
        let json = SPELLINGS.iter().fold(python, |text, (from, to)| text.replace(from, to));
        serde_json::from_str(&json).map_err(|cause| error!(Invalid, "bad .npy header: {cause}"))
    }

    /// The dtype, and whether it is stored big-endian.
    fn dtype(&self) -> Result<(DType, bool)> {
        let descr = self.descr.as_str().ok_or_else(|| DType::unsupported("with named fields"))?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        let bits = code.get(1..).and_then(|size| size.parse::<u8>().ok()).map(|size| u32::from(size) * 8);
        let name = match (code.chars().next(), bits) {
            (Some('b'), Some(8)) => "bool".to_owned(),
            (Some('i'), Some(bits)) => format!("int{bits}"),
            (Some('u'), Some(bits)) => format!("uint{bits}"),
            (Some('f'), Some(bits)) => format!("float{bits}"),
            (Some('c'), Some(bits)) => format!("complex{bits}"),
            (Some('O'), _) => "object".to_owned(),
            _ => descr.to_owned(),
        };
        Ok((name.parse()?, descr.starts_with('>')))
    }
}

pub(super) fn read_array<T: Content, R: Read>(source: &mut Source<R>) -> Result<T> {
    let header = Header::read(source)?;
    let (dtype, big_endian) = header.dtype()?;
    let spec = TensorSpec::sized(dtype, &header.shape)?;
    source.expect_last(spec.bytes() as u64)?;
    let fill = |source: &mut Source<R>, bytes: &mut [u8]| {
        if header.fortran_order {
            fill_from_columns(source, bytes, &header.shape, dtype.size())?;
        } else {
            source.fill(bytes)?;
        }
        if big_endian {
            bytes.chunks_exact_mut(dtype.real_part().size()).for_each(<[u8]>::reverse);
        }
        source.finish()
    };
    T::take(spec, || source.tensor_with(spec, fill))
}

/// Reads elements whose first index varies fastest into their row-major places.
fn fill_from_columns(
    source: &mut Source<impl Read>,
    bytes: &mut [u8],
    dims: &[usize],
    width: usize,
) -> Result<()> {
    const CHUNK_BYTES: usize = 64 << 10;
    let stride = |axis: usize| dims[axis + 1..].iter().product::<usize>() * width;
    let strides: Vec<_> = (0..dims.len()).map(stride).collect();
    let (mut index, mut place) = ([0; Shape::MAX_DIMS], 0);
    let mut chunk = Vec::new();
    for done in (0..bytes.len()).step_by(CHUNK_BYTES) {
        chunk.resize(CHUNK_BYTES.min(bytes.len() - done), 0);
        source.fill(&mut chunk)?;
        for element in chunk.chunks_exact(width) {
            bytes[place..place + width].copy_from_slice(element);
            for (axis, &dim) in dims.iter().enumerate() {
                index[axis] += 1;
                place += strides[axis];
                if index[axis] < dim {
                    break;
                }
                index[axis] = 0;
                place -= dim * strides[axis];
            }
        }
    }
    Ok(())
}

pub(super) fn read_archive<T: Content>(
    source: &mut Source,
    wanted: Wanted<'_>,
) -> Result<BTreeMap<String, T>> {
    let damaged = |cause| error!(Invalid, "not a readable .npz archive: {cause}");
    let mut unclaimed = source.left();
    let mut archive = ZipArchive::new(source.file()).map_err(damaged)?;
    let mut tensors = BTreeMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(damaged)?;
        let name = entry.name().map_err(damaged)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        if !wanted(&name) {
            continue;
        }
        let (packed, size) = (entry.compressed_size(), entry.size());
        ensure!(
            packed <= unclaimed && size <= packed.saturating_mul(MAX_DEFLATE_RATIO),
            "array `{name}` claims {size} bytes, more than the archive can hold"
        );
        unclaimed -= packed;
        ensure!(!tensors.contains_key(&name), "two arrays are named `{name}`");
        let tensor = read_array(&mut Source::new(entry, size))
            .map_err(|error| error.within(format_args!("array `{name}`")))?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}
