#![no_main]

use kvferry_actors::fuzzing::{handshake, write_corpus};

libfuzzer_sys::fuzz_target!(init: write_corpus(&handshake::seeds()), |input: &[u8]| {
    handshake::run(input);
});
