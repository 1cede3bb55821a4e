//! The command line, as scripts use it.

mod command;
#[path = "../engine/hosts.rs"]
mod hosts;
#[path = "../cuda/stand_in.rs"]
mod stand_in;

mod bench;
mod collector;
mod completions;
mod doctor;
mod frozen;
mod gpu;
mod group;
mod launch;
mod plan;
mod replay;
mod run;
mod trace;
