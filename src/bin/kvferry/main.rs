//! The command line.

mod spec;

fn main() {}
