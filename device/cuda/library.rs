//! Finds NVIDIA's libraries: by an override, on the system, or in pip's wheels.

use std::env;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::error::{Result, error, list};

/// How to find one library.
pub(crate) struct Wanted {
    pub(crate) title: &'static str,
    /// Names a file to use instead of searching.
    pub(crate) variable: &'static str,
    /// Newest first.
    pub(crate) files: &'static [&'static str],
    pub(crate) wheel: &'static str,
}

/// An open library. It is kept in a static, so its functions stay valid.
pub(crate) struct Found {
    library: Library,
    pub(crate) path: PathBuf,
}

impl Wanted {
    pub(crate) fn open(&self) -> Result<Found> {
        if let Some(path) = env::var_os(self.variable) {
            return Found::at(Path::new(&path)).map_err(|cause| {
                let (title, variable) = (self.title, self.variable);
                error!(Unavailable, "no {title}: {variable} is {path:?}: {}", reason(&cause))
            });
        }
        let folders = folders();
        let in_folders = folders.iter().flat_map(|folder| {
            let matches =
                self.files.iter().filter_map(move |file| glob::glob(&format!("{folder}/{file}")).ok());
            matches.flatten().flatten()
        });
        let mut candidates = self.files.iter().map(PathBuf::from).chain(in_folders);
        candidates.find_map(|path| Found::at(&path).ok()).ok_or_else(|| {
            error!(
                Unavailable,
                "no {}: looked for {} on LD_LIBRARY_PATH, in the system's library folders and in \
                 {}. Run `pip install {}`, or set {} to the file",
                self.title,
                self.files.join(" or "),
                list(&folders),
                self.wheel,
                self.variable
            )
        })
    }
}

impl Found {
    pub(super) fn at(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: these are NVIDIA's libraries, or what the user put in their place.
        Ok(Self { library: unsafe { Library::new(path) }?, path: path.to_owned() })
    }

    /// # Safety
    /// `T` is the function's true type, and is not used after `self` is dropped.
    pub(crate) unsafe fn function<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| {
            error!(Unavailable, "{} lacks {name}: it is too old, or another library", self.path.display())
        })
    }
}

/// Declares a table of C functions, and `load`, which fills it from a [`Found`].
///
/// With `as in`, the tests do not compile unless each function's name, and the sizes of its
/// parameters and result, are those in `$generated`: bindings that were generated from the header.
macro_rules! function_table {
    ($visibility:vis $table:ident as in $generated:path { $($name:ident($($argument:ty),*) -> $output:ty;)+ }) => {
        function_table!($visibility $table { $($name($($argument),*) -> $output;)+ });

        #[cfg(test)]
        #[allow(unnecessary_transmutes, clippy::missing_transmute_annotations, clippy::useless_transmute)]
        // SAFETY: it is never called.
        const _: fn() = || unsafe {
            use std::mem::{transmute, zeroed};
            use $generated as theirs;
            $(let _: $output = transmute(theirs::$name($(transmute(zeroed::<$argument>())),*));)+
        };
    };
    ($visibility:vis $table:ident { $($name:ident($($argument:ty),*) -> $output:ty;)+ }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "C" fn($($argument),*) -> $output,)+
            #[allow(dead_code, reason = "it keeps the functions loaded")]
            found: $crate::device::cuda::library::Found,
        }

        impl $table {
            fn load(found: $crate::device::cuda::library::Found) -> $crate::error::Result<Self> {
                // SAFETY: the types are those of the library's header, and the table owns it.
                unsafe { Ok(Self { $($name: found.function(stringify!($name))?,)+ found }) }
            }
        }
    };
}
pub(crate) use function_table;

/// Declares a C header's constants. The tests do not compile unless each has the value that it has
/// in `$generated`, a part of bindings that were generated from that header.
macro_rules! constants {
    ($($generated:path { $($name:ident = $value:literal),+ })+) => {$(
        $(
            #[allow(non_upper_case_globals)]
            pub(crate) const $name: std::ffi::c_int = $value;
        )+

        #[cfg(test)]
        const _: () = {
            use $generated as theirs;
            $(assert!(theirs::$name as std::ffi::c_int == $name);)+
        };
    )+};
}
pub(crate) use constants;

/// The loader's own words for a failure.
pub(super) fn reason(failure: &libloading::Error) -> String {
    std::error::Error::source(failure).map_or_else(|| failure.to_string(), ToString::to_string)
}

/// Patterns for the folders that the loader does not search: pip's wheels, then the toolkit.
fn folders() -> Vec<String> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    // An environment's interpreter can be run by its path, without activating it.
    let program = env::args_os().next().map(PathBuf::from).filter(|program| program.is_absolute());
    let own_bin = program.and_then(|program| program.parent().map(Path::to_owned));
    let pythons =
        own_bin.into_iter().chain(env::split_paths(&path)).filter(|bin| bin.join("python3").exists());
    let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable))
        .chain(pythons.filter_map(|bin| bin.parent().map(Path::to_owned)))
        .chain(variable("HOME").map(|home| home.join(".local")))
        .chain([PathBuf::from("/usr/local")]);
    let escaped = |path: PathBuf| glob::Pattern::escape(&path.to_string_lossy());
    let wheels = prefixes.map(|prefix| format!("{}/lib/python3*/*-packages/nvidia/*/lib", escaped(prefix)));
    let toolkit = variable("CUDA_HOME").unwrap_or_else(|| "/usr/local/cuda".into());
    let mut folders = Vec::new();
    for folder in wheels.chain([format!("{}/lib64", escaped(toolkit))]) {
        if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}
