//! The command line, as scripts use it.

mod command;
#[path = "../engine/hosts.rs"]
mod hosts;

mod bench;
mod collector;
mod gpu;
mod group;
mod launch;
mod plan;
mod replay;
mod run;
mod trace;
