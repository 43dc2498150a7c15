//! The `ringops` command.

fn main() {}
