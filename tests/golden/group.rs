//! A real rank, against a rank 0 that says the golden bytes.

use std::env;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::{Instant, SystemTime};

use kvferry::Group;

use crate::hex::Golden;

const TEST: &str = "group::a_rank_joins_a_group_of_this_version_or_a_later_one";
const IS_THE_RANK: &str = "KVFERRY_TEST_GOLDEN_RANK";

#[test]
fn a_rank_joins_a_group_of_this_version_or_a_later_one() {
    // A group is configured by the environment, so the rank is this test in another process.
    if env::var_os(IS_THE_RANK).is_some() {
        return be_rank_1();
    }
    let mut golden = Golden::new(include_str!("group-1.hex"));
    for greeting in ["greeting", "later_greeting"] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut rank = Command::new(env::current_exe().unwrap());
        rank.args(["--exact", TEST]).env(IS_THE_RANK, "1").env_remove("KVFERRY_SECRET");
        rank.env("KVFERRY_GROUP_ADDR", address.to_string()).env("KVFERRY_GROUP_TIMEOUT", "20");
        rank.env("KVFERRY_RANK", "1").env("KVFERRY_WORLD_SIZE", "2");
        let rank = thread::spawn(move || {
            let output = rank.output();
            // Ends the wait below, should the rank never have called.
            let _ = TcpStream::connect(address);
            output.unwrap()
        });
        let followed = be_rank_0(listener.accept().unwrap().0, greeting, &mut golden);
        let rank = rank.join().unwrap();
        if !followed {
            break;
        }
        assert!(rank.status.success(), "{rank:?}");
    }
    golden.finish();
}

/// Returns whether the other rank said all that it should.
fn be_rank_0(mut socket: TcpStream, greeting: &str, golden: &mut Golden) -> bool {
    let opening = [("greeting", greeting), ("guest", "admitted")];
    let gathers = [("own_host", "hosts"), ("own_job", "jobs"), ("own_value", "values")];
    [&opening[..], &[("ask_time", "time"); 8], &gathers].concat().into_iter().all(|(hear, say)| {
        let (len, mut heard) = (golden.bytes(hear).len() as u64, Vec::new());
        (&socket).take(len).read_to_end(&mut heard).unwrap();
        golden.compare(hear, &heard) && socket.write_all(&golden.bytes(say)).is_ok()
    })
}

fn be_rank_1() {
    let mut group = Group::join().unwrap();
    let now = group.clock().at(Instant::now()).duration_since(SystemTime::UNIX_EPOCH).unwrap();
    assert!(now.as_secs().abs_diff(1 << 30) < 60);
    assert_eq!(group.host(), Ipv4Addr::LOCALHOST);
    assert_eq!(group.all_gather(&300_u32), Ok(vec![7, 300]));
}
