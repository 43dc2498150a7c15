//! Finds the line of the user's code that a call comes from.
//!
//! That is the innermost frame outside the frameworks. Programs often make all their calls through a
//! helper, so one more frame goes with it: the user's line that has called the helper.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::{ffi, intern};
use ringops::internal::{Frame, Site, SiteScope};

type Object<'py> = Bound<'py, PyAny>;

/// A call passes through these packages on its way here.
const FRAMEWORKS: [&str; 3] = ["ringops", "torch", "paddle"];
/// Parts of the paths of code that Python and torch generate.
const GENERATED: [&str; 3] = ["<frozen ", "<eval_with_key>", "/torchinductor_"];
/// A thread's cache starts again past this many functions.
const MAX_CODES: usize = 4096;

static FOLDERS: OnceLock<Folders> = OnceLock::new();

thread_local! {
    static CACHE: RefCell<Cache> = RefCell::default();
}

/// Whose code a file holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// One of [`FRAMEWORKS`], or the standard library.
    Framework,
    /// Any other installed package.
    Package,
    User,
}

#[derive(Default)]
struct Folders {
    frameworks: Vec<PathBuf>,
    standard_library: Option<PathBuf>,
    /// Holds the installed packages' commands.
    scripts: Option<PathBuf>,
}

/// Finds out where code is installed, for [`Owner::of`].
pub fn find_folders(py: Python<'_>) {
    if FOLDERS.get().is_none() {
        let parent =
            |path: PyResult<Object<'_>>| Some(path.ok()?.extract::<PathBuf>().ok()?.parent()?.to_owned());
        let sys = |name| py.import("sys")?.getattr(name);
        let folder = |name| parent(sys("modules").and_then(|all| all.get_item(name)?.getattr("__file__")));
        let frameworks = FRAMEWORKS.into_iter().filter_map(folder).collect();
        let _ = FOLDERS.set(Folders {
            frameworks,
            standard_library: folder("os"),
            scripts: parent(sys("executable")),
        });
    }
}

impl Owner {
    pub fn of(file: &str) -> Self {
        let (unknown, path) = (Folders::default(), Path::new(file));
        let Folders { frameworks, standard_library, scripts } = FOLDERS.get().unwrap_or(&unknown);
        let installed =
            ["/site-packages/", "/dist-packages/"].into_iter().find_map(|folder| file.rsplit_once(folder));
        let is_within = |folder: &PathBuf| path.starts_with(folder);
        match installed.map(|(_, rest)| rest.split('/').next().unwrap_or_default()) {
            Some(package) if FRAMEWORKS.contains(&package) => Self::Framework,
            Some(_) => Self::Package,
            None if frameworks.iter().chain(standard_library).any(is_within) => Self::Framework,
            None if GENERATED.iter().any(|part| file.contains(part)) => Self::Framework,
            None if path.parent() == scripts.as_deref() => Self::Package,
            None => Self::User,
        }
    }
}

/// Makes the user's line the site of this thread's calls, until the result is dropped. Every method
/// that issues a call starts with this.
#[inline]
pub fn enter(py: Python<'_>) -> SiteScope {
    site(py).enter()
}

/// The user's line that this thread is in.
#[inline]
pub fn site(py: Python<'_>) -> Site {
    // A finalizer that runs during the search may make a call of its own.
    let found = CACHE.try_with(|cache| cache.try_borrow_mut().ok()?.find(py).ok());
    found.ok().flatten().unwrap_or_default()
}

#[derive(Default)]
struct Cache {
    /// By the address of a code object, which is held so that no other gets that address.
    owners: BTreeMap<usize, (Owner, Py<PyAny>)>,
    /// By each frame's code object and instruction. A line's number takes longer to find.
    sites: BTreeMap<[(usize, isize); 2], Site>,
}

/// A frame, with its code object.
struct Found<'py> {
    frame: Object<'py>,
    code: Object<'py>,
    owner: Owner,
}

impl Cache {
    fn find(&mut self, py: Python<'_>) -> PyResult<Site> {
        if self.owners.len() > MAX_CODES {
            *self = Self::default();
        }
        // SAFETY: the thread is attached, and the result is a borrowed frame or null.
        let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
        let mut inner = self.search(innermost, |owner| owner != Owner::Framework)?;
        if inner.is_none() {
            inner = self.search(served_frame(py)?, |owner| owner != Owner::Framework)?;
        }
        let Some(inner) = inner else { return Ok(Site::Unknown) };
        let is_helper = inner.owner == Owner::User;
        let outer = self.search(caller_of(&inner.frame)?, |owner| is_helper || owner == Owner::User)?;
        let outer = outer.filter(|outer| outer.owner == Owner::User);
        let key = [inner.key()?, outer.as_ref().map_or(Ok((0, 0)), Found::key)?];
        if let Some(&site) = self.sites.get(&key) {
            return Ok(site);
        }
        let frames = [inner].iter().chain(&outer).map(Found::describe).collect::<PyResult<_>>()?;
        Ok(*self.sites.entry(key).or_insert(Site::interpreted(frames)))
    }

    /// The first frame from `next` outwards whose owner `is_wanted`.
    fn search<'py>(
        &mut self,
        mut next: Option<Object<'py>>,
        is_wanted: impl Fn(Owner) -> bool,
    ) -> PyResult<Option<Found<'py>>> {
        while let Some(frame) = next {
            // SAFETY: it is a frame, whose code object is returned as a new reference.
            let code = unsafe {
                Bound::from_owned_ptr(frame.py(), ffi::PyFrame_GetCode(frame.as_ptr().cast()).cast())
            };
            let owner = match self.owners.get(&code.as_ptr().addr()) {
                Some(&(owner, _)) => owner,
                None => self.learn(&code)?,
            };
            if is_wanted(owner) {
                return Ok(Some(Found { frame, code, owner }));
            }
            next = caller_of(&frame)?;
        }
        Ok(None)
    }

    #[cold]
    fn learn(&mut self, code: &Object<'_>) -> PyResult<Owner> {
        let owner = Owner::of(&text_of(code, "co_filename")?);
        self.owners.insert(code.as_ptr().addr(), (owner, code.clone().unbind()));
        Ok(owner)
    }
}

impl Found<'_> {
    fn key(&self) -> PyResult<(usize, isize)> {
        Ok((self.code.as_ptr().addr(), self.frame.getattr(intern!(self.frame.py(), "f_lasti"))?.extract()?))
    }

    fn describe(&self) -> PyResult<Frame> {
        Ok(Frame {
            file: text_of(&self.code, "co_filename")?,
            line: self.frame.getattr("f_lineno")?.extract().unwrap_or_default(),
            function: text_of(&self.code, "co_name")?,
            is_library: self.owner != Owner::User,
        })
    }
}

fn text_of(object: &Object<'_>, attribute: &str) -> PyResult<String> {
    Ok(object.getattr(attribute)?.str()?.to_string_lossy().into_owned())
}

fn caller_of<'py>(frame: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    Ok(Some(frame.getattr(intern!(frame.py(), "f_back"))?).filter(|caller| !caller.is_none()))
}

/// A framework's own threads make the calls of a thread that waits for them: torch's in a backward pass
/// on a GPU, and those of Paddle's executor.
#[cold]
fn served_frame(py: Python<'_>) -> PyResult<Option<Object<'_>>> {
    let frame = py.import(intern!(py, "ringops._threads"))?.call_method0(intern!(py, "served_frame"))?;
    Ok(Some(frame).filter(|frame| !frame.is_none()))
}
