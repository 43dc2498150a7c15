//! A wheel holds one library, which refers to Python's symbols. The loader refuses it in a process that
//! lacks them, unless those references are weak.

#![forbid(unsafe_code)]

const DYNAMIC_SYMBOLS: usize = 11;
const SECTION_BYTES: usize = 64;
const SYMBOL_BYTES: usize = 24;
const WEAK: u8 = 2;

/// An unsigned field of `N` bytes.
fn field<const N: usize>(file: &[u8], offset: usize) -> Option<usize> {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(file.get(offset..)?.first_chunk::<N>()?);
    usize::try_from(u64::from_le_bytes(bytes)).ok()
}

/// Changes the bytes of a little-endian, 64-bit ELF library. Returns nothing for any other file.
pub(super) fn weaken_python_symbols(file: &mut [u8]) -> Option<()> {
    file.starts_with(b"\x7fELF\x02\x01").then_some(())?;
    let (sections, count) = (field::<8>(file, 0x28)?, field::<2>(file, 0x3c)?);
    let section = |index: usize| sections + index * SECTION_BYTES;
    let table = (0..count).map(section).find(|&at| field::<4>(file, at + 4) == Some(DYNAMIC_SYMBOLS))?;
    let (start, bytes) = (field::<8>(file, table + 0x18)?, field::<8>(file, table + 0x20)?);
    let names = field::<8>(file, section(field::<4>(file, table + 0x28)?) + 0x18)?;
    for symbol in (start..start + bytes).step_by(SYMBOL_BYTES) {
        let name = file.get(names + field::<4>(file, symbol)?..)?;
        let is_undefined = field::<2>(file, symbol + 6)? == 0;
        if is_undefined && (name.starts_with(b"Py") || name.starts_with(b"_Py")) {
            file[symbol + 4] = WEAK << 4 | file[symbol + 4] & 0xf;
        }
    }
    Some(())
}
