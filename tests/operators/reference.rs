//! The lists in docs/operators.md come from the registry, and so does registry.md, which guards every
//! operator's slots, attributes and defaults.

use std::path::Path;
use std::{env, fs};

use ringops::internal::testing::operator_rows;

const TABLE_HEAD: &str = "| Operator | Result | Inputs | Outputs | Attributes |\n|---|---|---|---|---|\n";

/// Compares what follows the table's head in a file.
fn assert_ends_with(file: &str, current: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
    let page = fs::read_to_string(&path).unwrap();
    let (introduction, rest) = page.split_once(TABLE_HEAD).unwrap();
    if env::var_os("REWRITE_DOCS").is_some() {
        fs::write(&path, [introduction, TABLE_HEAD, current].concat()).unwrap();
    } else {
        assert!(
            rest == current,
            "{file} is stale; run `REWRITE_DOCS=1 cargo test --test operators reference`"
        );
    }
}

#[test]
fn the_registry_is_as_recorded() {
    assert_ends_with("tests/operators/registry.md", &operator_rows());
}

#[test]
fn the_manual_lists_the_registry() {
    let rows = operator_rows();
    let (mut table, mut others) = (String::new(), Vec::new());
    for row in rows.split_inclusive('\n') {
        match row.split('`').nth(1).unwrap() {
            name if name.ends_with("_grad") => {}
            name if name.starts_with("c_") || row.contains("ring_id") => table += row,
            name => others.push(format!("`{name}`")),
        }
    }
    let lines = Vec::from_iter(others.chunks(8).map(|names| names.join(", ")));
    assert_ends_with("docs/operators.md", &format!("{table}\nThe others are:\n\n{}\n", lines.join(",\n")));
}
