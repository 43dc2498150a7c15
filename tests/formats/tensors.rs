//! safetensors and numpy files.

use std::io::{Cursor, Write};

use ringops::{Complex, DType, Program, Result, Tensor, f16, load_tensors, save_tensors};
use safetensors::SafeTensors;

use crate::*;

fn npy(path: &Path) -> Result<Tensor> {
    Ok(Program::new().load_inputs(format!("x={}", path.display()))?.remove("x").unwrap())
}

fn npy_file(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x02\0", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn load_safetensors(header: &str, data: &[u8]) -> Result<usize> {
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    with_file("t.safetensors", bytes, |path| Ok(load_tensors(path)?.len()))
}

#[test]
fn saved_tensors_come_back_here_and_in_the_safetensors_crate() {
    use DType::*;
    let mut tensors = Vec::new();
    for dtype in
        [Bool, I8, U8, I32, I64, F16, BF16, F32, F64, I16, U16, U32, U64, Complex64, F8E4M3FN, F8E5M2FNUZ]
    {
        for dims in [&[][..], &[0, 2], &[3, 1]] {
            let len = dims.iter().product::<usize>() * dtype.size();
            let range = if dtype == Bool { 2 } else { 251 };
            let bytes: Vec<_> = (0..len).map(|index| ((index + tensors.len()) % range) as u8).collect();
            tensors
                .push((format!("\"{dtype}\" × {dims:?}"), Tensor::from_bytes(dtype, dims, &bytes).unwrap()));
        }
    }
    with_file("t.safetensors", "replaced", |path| {
        save_tensors(path, tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.view()))).unwrap();
        let (loaded, file) = (load_tensors(path).unwrap(), std::fs::read(path).unwrap());
        let reference = SafeTensors::deserialize(&file).unwrap();
        assert_eq!(loaded.len(), tensors.len());
        for (name, tensor) in &tensors {
            let bytes = tensor.view().as_bytes().unwrap();
            assert_eq!(
                (loaded[name].spec(), loaded[name].view().as_bytes().unwrap()),
                (tensor.spec(), bytes)
            );
            let theirs = reference.tensor(name).unwrap();
            assert_eq!((theirs.shape(), theirs.data()), (tensor.dims(), bytes));
        }
    });
}

#[test]
fn a_save_that_cannot_work_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let save = |file: &str, names: &[&str]| {
        save_tensors(folder.path().join(file), names.iter().map(|&name| (name, [1i32][..].into())))
    };
    assert_refused(save(".", &["x"]), &["directory"]);
    assert_refused(save("new/", &["x"]), &["directory"]);
    assert_refused(save("absent/t.safetensors", &["x"]), &["absent/t.safetensors", "No such file"]);
    assert_refused(save("t.npz", &["x"]), &["t.npz", "safetensors only"]);
    assert_refused(save("t.safetensors", &["x", "y", "x"]), &["two tensors are named `x`"]);
    assert_refused(save("t.safetensors", &["__metadata__"]), &["__metadata__"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_safetensors_header_is_checked_against_the_data() {
    let header = |dtype: &str, len: u64, bytes: u64| {
        format!(
            r#"{{"__metadata__":{{"a":"b"}},"w":{{"dtype":"{dtype}","shape":[{len}],"data_offsets":[0,{bytes}]}}}}"#
        )
    };
    assert_eq!(load_safetensors(&header("F32", 2, 8), &[0; 8]).unwrap(), 1);
    assert_refused(load_safetensors(&header("F32", 2, 8), &[0; 7]), &["t.safetensors", "`w`", "truncated"]);
    assert_refused(load_safetensors(&header("F32", 2, 8), &[0; 9]), &["1 bytes follow"]);
    assert_refused(load_safetensors(&header("F32", 2, 4), &[0; 4]), &["bad safetensors header"]);
    assert_refused(load_safetensors(&header("U8", 1 << 46, 1 << 46), &[0]), &["`w`", "truncated"]);
    assert_refused(load_safetensors(&header("F8_E8M0", 2, 2), &[0; 2]), &["`w`", "dtype F8_E8M0"]);
    assert_refused(load_safetensors(&header("BOOL", 2, 2), &[1, 2]), &["`w`", "neither 0 nor 1"]);
}

#[test]
fn every_layout_of_an_array_gives_the_same_tensor() {
    let counting: Vec<_> = (0..24u8).map(f32::from).collect();
    for name in ["plain", "fortran", "big_endian"] {
        let tensor = npy(&fixture(&format!("arrays/{name}.npy"))).unwrap();
        assert_eq!((tensor.dims(), tensor.as_slice().unwrap()), (&[2, 3, 4][..], &counting[..]), "{name}");
    }
    let columns = &load_tensors(fixture("arrays/columns.npz")).unwrap()["columns"];
    assert_eq!(columns.dims(), [300, 70]);
    assert_eq!(columns.as_slice::<i64>().unwrap(), Vec::from_iter((0..300 * 70).map(|index| index % 11)));
}

#[test]
fn archives_are_read_stored_or_compressed() {
    for name in ["arrays/stored.npz", "arrays/compressed.npz"] {
        let arrays = load_tensors(fixture(name)).unwrap();
        assert_eq!(arrays.iter().filter(|(name, array)| array.dtype().name() == *name).count(), 8);
        assert_eq!(arrays["bool"].as_slice::<u8>().unwrap(), [0, 1, 1]);
        assert_eq!(arrays["int32"].as_slice::<i32>().unwrap(), [0, 1, 100]);
        assert_eq!(arrays["float16"].as_slice::<f16>().unwrap(), [0.0, 1.0, 100.0].map(f16::from_f32));
        assert_eq!((arrays["scalar"].dims(), arrays["scalar"].as_slice().unwrap()), (&[][..], &[2.5][..]));
        assert_eq!(arrays["empty"].dims(), [0, 3]);
    }
}

#[test]
fn complex_and_short_arrays_are_read() {
    let counting = Vec::from_iter((0..24_u8).map(|real| Complex::new(f32::from(real), 0.0)));
    assert_eq!(npy(&fixture("arrays/complex.npy")).unwrap().as_slice::<Complex<f32>>().unwrap(), counting);
    let data = [1.5_f64, -2.0].map(f64::to_be_bytes).concat();
    let swapped = npy_file("{'descr': '>c16', 'fortran_order': False, 'shape': (1,), }", &data);
    let tensor = with_file("swapped.npy", swapped, npy).unwrap();
    assert_eq!(tensor.as_slice::<Complex<f64>>().unwrap(), [Complex::new(1.5, -2.0)]);
    let path = tempfile::tempdir().unwrap().path().join("t.safetensors");
    assert_refused(save_tensors(path, [("z", tensor.view())]), &["`z`", "no dtype complex128"]);
    assert_eq!(load_tensors(fixture("arrays/int16.npz")).unwrap()["short"].as_slice::<i16>().unwrap(), [0]);
}

#[test]
fn numpy_files_that_cannot_be_read_are_refused_by_name() {
    let long = npy_file("{'descr': '<f16', 'fortran_order': False, 'shape': (1,), }", &[0; 16]);
    assert_refused(with_file("long.npy", long, npy), &["long.npy", "float128"]);
    assert_refused(npy(&fixture("arrays/fields.npy")), &["named fields"]);
    assert_refused(Program::new().load_inputs(fixture("arrays/plain.npy")), &["NAME="]);
    let huge = npy_file("{'descr': '<f8', 'fortran_order': True, 'shape': (1048576, 1048576), }", &[0; 8]);
    assert_refused(with_file("huge.npy", huge, npy), &["huge.npy", "truncated"]);
}

#[test]
fn a_damaged_archive_is_refused() {
    let array = npy_file("{'descr': '|u1', 'fortran_order': False, 'shape': (4,), }", b"data");
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    writer.start_file("x.npy", stored).unwrap();
    writer.write_all(&array).unwrap();
    let archive = writer.finish().unwrap().into_inner();
    let with_change = |landmark: &[u8], offset: usize| {
        let mut archive = archive.clone();
        let start = archive.windows(landmark.len()).position(|window| window == landmark).unwrap();
        archive[start + offset] ^= 0x40;
        with_file("x.npz", archive, |path| load_tensors(path))
    };
    assert_refused(with_change(b"data", 0), &["`x`", "checksum"]);
    // The top byte of the size in the central directory.
    assert_refused(with_change(b"PK\x01\x02", 27), &["`x`", "more than the archive can hold"]);
}
