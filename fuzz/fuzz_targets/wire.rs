#![no_main]

use kvferry_actors::fuzzing::{wire, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&wire::seeds()), |input: &[u8]| {
    wire::run(input);
});
