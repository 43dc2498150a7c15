//! The table in docs/operators.md comes from the registry.

use std::{env, fs};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/operators.md");
const TABLE_HEAD: &str = "| Operator | Result | Inputs | Outputs | Attributes |\n|---|---|---|---|---|\n";

#[test]
fn the_manual_lists_the_registry() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (introduction, rows) = page.split_once(TABLE_HEAD).unwrap();
    let current = ringops::internal::testing::operator_rows();
    if env::var_os("REWRITE_DOCS").is_some() {
        fs::write(PAGE, [introduction, TABLE_HEAD, &current].concat()).unwrap();
    } else {
        assert!(
            rows == current,
            "{PAGE} is stale; run `REWRITE_DOCS=1 cargo test --test operators reference`"
        );
    }
}
