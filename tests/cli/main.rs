//! The command line, as scripts use it.

mod command;
#[path = "../engine/directory_server.rs"]
mod directory_server;
#[expect(dead_code, reason = "only the engine's tests put two hosts on one kernel")]
#[path = "../engine/hosts.rs"]
mod hosts;
#[path = "../cuda/real_driver.rs"]
mod real_driver;
#[path = "../cuda/stand_in.rs"]
mod stand_in;

mod bench;
mod certificates;
mod collector;
mod completions;
mod doctor;
mod doctor_peer;
mod families;
mod frozen;
mod gpu;
mod group;
mod launch;
mod partial_success;
mod plan;
mod replay;
mod replay_cluster;
mod replay_traces;
mod run;
mod trace;
