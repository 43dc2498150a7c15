//! What the auditors know of the loader: the dynamic symbols of a 64-bit library that it has mapped.

use core::ffi::{CStr, c_char, c_int, c_long, c_uint};
use core::slice;

pub const MAIN_NAMESPACE: c_long = 0;

const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const PT_LOAD: u32 = 1;
const PROT_READ_WRITE: c_int = 3;
const PROT_EXEC: c_int = 4;
/// For a page whose segment is unknown. ARM's linkers put code in the same segment as the symbols.
const PROT_FALLBACK: c_int =
    if cfg!(target_arch = "aarch64") { PROT_READ_WRITE | PROT_EXEC } else { PROT_READ_WRITE };

unsafe extern "C" {
    safe fn getpagesize() -> c_int;
    fn mprotect(page: usize, bytes: usize, protection: c_int) -> c_int;
}

/// The first version of the loader's interface has all that is used here. On ARM, glibc takes only its newest.
pub fn audit_version(newest: c_uint) -> c_uint {
    if cfg!(target_arch = "aarch64") { newest } else { 1 }
}

/// The public start of the loader's `struct link_map`. Only the loader makes one.
#[repr(C)]
pub struct LinkMap {
    base: usize,
    path: *const c_char,
    /// Tags with their values, up to [`DT_NULL`].
    dynamic: *const [usize; 2],
}

#[repr(C)]
struct Symbol {
    name: u32,
    kind: u16,
    section: u16,
    /// Added to the library's base, with wrap-around.
    value: usize,
    size: usize,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    _physical_address_and_file_size: [usize; 2],
    size: usize,
    _alignment: usize,
}

impl LinkMap {
    pub fn file_name(&self) -> &[u8] {
        // SAFETY: every library has a path, if only an empty one.
        let path = unsafe { CStr::from_ptr(self.path) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
    }

    /// The address of the table with this tag.
    fn table(&self, tag: usize) -> Option<usize> {
        // SAFETY: it reads no further than the entry that ends the list.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, value] = entries.take_while(|entry| entry[0] != DT_NULL).find(|entry| entry[0] == tag)?;
        // The loader adds the base itself where the list is writable.
        Some(if value < self.base { self.base + value } else { value })
    }

    /// How `address` is mapped. Absent if a tool has moved the list of segments away from the header.
    fn protection(&self, address: usize) -> Option<c_int> {
        // SAFETY: a library's first page starts with its header, which has these two fields.
        let (start, count) =
            unsafe { (*((self.base + 32) as *const usize), usize::from(*((self.base + 56) as *const u16))) };
        let is_in_page = start + count * size_of::<Segment>() <= getpagesize() as usize;
        // SAFETY: the list lies in that page.
        let segments =
            is_in_page.then(|| unsafe { slice::from_raw_parts((self.base + start) as _, count) })?;
        let holds = |segment: &&Segment| {
            segment.kind == PT_LOAD && (address - self.base).wrapping_sub(segment.address) < segment.size
        };
        // A segment's three bits are in the opposite order.
        segments.iter().find(holds).map(|segment| (segment.flags.reverse_bits() >> 29) as c_int)
    }
}

pub struct Symbols<'a> {
    library: &'a LinkMap,
    hashes: *const u32,
    symbols: *mut Symbol,
    names: *const c_char,
}

impl<'a> Symbols<'a> {
    pub fn of(library: &'a LinkMap) -> Option<Self> {
        Some(Self {
            library,
            hashes: library.table(DT_GNU_HASH)? as _,
            symbols: library.table(DT_SYMTAB)? as _,
            names: library.table(DT_STRTAB)? as _,
        })
    }

    #[allow(dead_code, reason = "only one of the auditors asks")]
    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// A symbol that the library defines.
    fn find(&self, name: &str) -> Option<*mut Symbol> {
        let hash = name.bytes().fold(5381_u32, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: this follows the layout of a GNU hash table, as the loader will.
        unsafe {
            let [bucket_count, first_symbol, filter_words, _] = *self.hashes.cast::<[u32; 4]>();
            let buckets = self.hashes.add(4 + 2 * filter_words as usize);
            let chains = buckets.add(bucket_count as usize);
            let mut index = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            loop {
                let is_last = *chains.add(index.checked_sub(first_symbol)? as usize) & 1 == 1;
                let symbol = self.symbols.add(index as usize);
                let found = CStr::from_ptr(self.names.add((*symbol).name as usize)).to_bytes();
                if found == name.as_bytes() && (*symbol).section != 0 {
                    return Some(symbol);
                } else if is_last {
                    return None;
                }
                index += 1;
            }
        }
    }

    /// Makes all later bindings of a function lead to `target`, and returns the function's address.
    ///
    /// # Safety
    /// `target` has the function's type, and no other thread uses the library.
    pub unsafe fn redirect(&self, name: &str, target: usize) -> Option<usize> {
        let (symbol, base, page_size) = (self.find(name)?, self.library.base, getpagesize() as usize);
        // SAFETY: the value is aligned, so it lies in one page, which is private to this process.
        unsafe {
            let value = &raw mut (*symbol).value;
            let (page, original) = (value.addr() & !(page_size - 1), base + *value);
            if mprotect(page, page_size, PROT_READ_WRITE) == 0 {
                value.write_volatile(target.wrapping_sub(base));
                mprotect(page, page_size, self.library.protection(value.addr()).unwrap_or(PROT_FALLBACK));
            }
            Some(original)
        }
    }
}
