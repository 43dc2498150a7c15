//! Prints the public items in a file of rustdoc's JSON, one on each line.

use std::collections::BTreeSet;

/// Implementations that are unstable, or follow from private details.
const UNPROMISED: [&str; 7] = [
    "::Drop for ",
    "::Freeze for ",
    "::StructuralPartialEq for ",
    "Unpin for ",
    "UnwindSafe for ",
    "::drop(&mut self)",
    " !core::marker::",
];

fn main() -> Result<(), public_api::Error> {
    let path = std::env::args().nth(1).expect("the path of a JSON file");
    let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
    let lines = BTreeSet::from_iter(api.items().map(ToString::to_string));
    lines
        .iter()
        .filter(|line| !UNPROMISED.iter().any(|part| line.contains(part)))
        .for_each(|line| println!("{line}"));
    Ok(())
}
