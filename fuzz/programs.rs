//! No bytes make a program loader panic, and whatever loads can be shown and loaded again.

#![no_main]

use ringops::internal::testing::parse_program;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for extension in ["pdmodel", "json", "toml", "txt"] {
        if let Ok(program) = parse_program(extension, bytes) {
            let shown = program.to_toml();
            if let Err(error) = parse_program("toml", shown.as_bytes()) {
                panic!("{error} in:\n{shown}");
            }
        }
    }
});
