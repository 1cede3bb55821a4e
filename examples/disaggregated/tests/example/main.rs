//! Runs the example as a user would, on the real model.

mod answers;
mod bad_input;
mod command;
mod download;
mod reference;
