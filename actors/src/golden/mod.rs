//! The bytes of each wire version, which every later release must still send and understand.

mod handshake;
mod hex;
mod messages;

use serde::de::DeserializeOwned;

use crate::fuzzing::encoded;
use crate::wire::codec::{Wire, parse};

/// Makes a type with private fields, which otherwise only UCX, CUDA or the system could.
fn from_fields<T: DeserializeOwned>(fields: serde_json::Value) -> T {
    // By name, so that a change in their order shows on the wire.
    serde_json::from_value(fields).unwrap()
}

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
