//! The bytes of each wire version, which every later release must still send and understand.

mod handshake;
mod hex;
mod messages;

use crate::fuzzing::{encoded, from_fields};
use crate::wire::codec::{Wire, parse};

fn check_both_ways<'a, T: Wire + PartialEq + std::fmt::Debug>(
    golden: &mut hex::Golden,
    values: impl IntoIterator<Item = (&'a str, T)>,
) {
    for (name, value) in values {
        if golden.compare(name, &encoded(&value)) {
            assert_eq!(parse(&golden.bytes(name)), Some(value), "{name}");
        }
    }
}
