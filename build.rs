//! Embeds the CUDA sources with their digests, for NVRTC to compile at run time, digests the code
//! that ranks must agree on, builds the libraries of `ringops exec`, and the bridge to Gloo if that is asked for.

use std::error::Error;
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const FOLDER: &str = "kernels/cuda";
/// These define shared memory, and all that ranks send each other.
const SHARED_LAYOUT: [&str; 6] = ["shmem", "monitor", "bootstrap", "engine", "comm", "runtime"];

/// Adds the Rust code under `path` to an FNV-1a digest, which is the same with any compiler.
fn digest_code(digest: u64, path: &Path) -> std::io::Result<u64> {
    if path.is_dir() {
        let mut paths =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
        paths.sort();
        return paths.iter().try_fold(digest, |digest, path| digest_code(digest, path));
    } else if path.extension() != Some("rs".as_ref()) {
        return Ok(digest);
    }
    let text = fs::read_to_string(path)?;
    let code = text.lines().map(str::trim).filter(|line| !line.starts_with("//")).flat_map(str::bytes);
    Ok(code.fold(digest, |digest, byte| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
}

/// The stem and text of each file with this extension, in order of name.
fn files(extension: &str) -> std::io::Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(FOLDER)? {
        let path = entry?.path();
        if let Some(stem) = path.file_stem().filter(|_| path.extension() == Some(extension.as_ref())) {
            files.push((stem.to_string_lossy().into_owned(), fs::read_to_string(&path)?));
        }
    }
    files.sort();
    Ok(files)
}

#[cfg(feature = "gloo")]
fn build_gloo_bridge() -> Result<(), String> {
    const BRIDGE: &str = "engine/gloo/bridge.cc";
    println!("cargo::rerun-if-changed={BRIDGE}");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").flag("-idirafterengine/gloo/include").file(BRIDGE);
    let built = build.try_compile("gloo_bridge");
    println!("cargo::rustc-link-lib=gloo");
    built.map_err(|cause| format!("the feature `gloo` needs a C++ compiler and libgloo-dev: {cause}"))
}

/// Compiles the auditors for the command to carry, and has nccl/library.rs linked as a shared library.
/// Only glibc takes an auditor, so elsewhere their files are empty.
fn build_for_exec(out: &Path) -> Result<(), Box<dyn Error>> {
    let auditors = [("main.rs", out.join("auditor.so")), ("share_gpu.rs", out.join("share_gpu.so"))];
    if env::var("CARGO_CFG_TARGET_ENV")? != "gnu"
        || env::var("CARGO_CFG_TARGET_FEATURE")?.contains("crt-static")
    {
        return Ok(auditors.iter().try_for_each(|(_, library)| fs::write(library, []))?);
    }
    println!("cargo::rerun-if-changed=nccl/auditor\ncargo::rerun-if-changed=nccl/functions.rs");
    for (source, library) in auditors {
        let mut rustc = Command::new(env::var("RUSTC")?);
        rustc.args(["--edition=2024", "--crate-type=cdylib", "--crate-name=auditor", "--cap-lints=allow"]);
        rustc.args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
        rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        rustc.arg(Path::new("nccl/auditor").join(source)).arg("--target").arg(env::var("TARGET")?);
        if !rustc.arg("-o").arg(library).status()?.success() {
            return Err(format!("cannot compile nccl/auditor/{source}").into());
        }
    }
    let exports = out.join("exports.map");
    fs::write(&exports, "{ global: ringops_check_nccl; local: *; };")?;
    let exports = format!("-Wl,--version-script={}", exports.display());
    for argument in ["-shared", "-Wl,--defsym=ringops_check_nccl=main", &exports] {
        println!("cargo::rustc-link-arg-bin=libringops-nccl={argument}");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    #[cfg(feature = "gloo")]
    build_gloo_bridge()?;
    if cfg!(feature = "cli") {
        build_for_exec(env::var("OUT_DIR")?.as_ref())?;
    }
    let mut layout = 0xcbf2_9ce4_8422_2325;
    for folder in SHARED_LAYOUT {
        println!("cargo::rerun-if-changed={folder}");
        layout = digest_code(layout, folder.as_ref())?;
    }
    println!("cargo::rustc-env=RINGOPS_SHARED_LAYOUT={layout:016x}");
    println!("cargo::rerun-if-changed={FOLDER}");
    let headers = files("cuh")?;
    let mut code = String::from("const HEADERS: &[(&std::ffi::CStr, &std::ffi::CStr)] = &[");
    for (name, text) in &headers {
        write!(code, "(c\"{name}.cuh\", c{text:?}),")?;
    }
    code.push_str("];\n");
    let mut all = String::new();
    for (name, text) in files("cu")? {
        let mut hasher = DefaultHasher::new();
        (&text, &headers).hash(&mut hasher);
        let (item, digest) = (name.to_uppercase(), hasher.finish());
        writeln!(
            code,
            "pub(crate) static {item}: Source = \
             Source {{ name: {name:?}, text: c{text:?}, headers: HEADERS, digest: {digest} }};"
        )?;
        write!(all, "&{item},")?;
    }
    writeln!(code, "pub(crate) static ALL: &[&Source] = &[{all}];")?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("cuda_sources.rs"), code)?;
    Ok(())
}
