//! The values that ranks send in version 1. `tests/golden/group.rs` has the order of them.

#[path = "../../tests/golden/hex.rs"]
mod hex;

use std::fmt::Debug;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::GroupError;
use super::channel::{decode, encode};
// Each golden line is labelled with the name that its type had in version 1.
use super::rendezvous::{GroupAddress as Venue, Member};
use hex::{Golden, every_variant};

#[test]
fn values_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("golden-1.hex"));
    let why = || "why".to_owned();
    let errors = every_variant!(GroupError {
        Environment(why()),
        Rendezvous(why()),
        Refused(why()),
        Late(1),
        Lost(2),
        OutOfStep,
        Value(why()),
    });
    check_both_ways(&mut golden, errors.map(|(name, error)| (name, Err::<(), _>(error))));
    let group_addresses =
        every_variant!(Venue { Local("name".into()), Network("192.0.2.1:7000".into()) });
    check_both_ways(&mut golden, group_addresses);
    check_both_ways(&mut golden, [("Guest", Member { job: "job".into(), rank: 1, size: 300 })]);
    check_both_ways(&mut golden, [("time", SystemTime::UNIX_EPOCH + Duration::new(1 << 30, 500))]);
    let hosts = [("ipv4", "192.0.2.1"), ("ipv6", "2001:db8::1")];
    check_both_ways(&mut golden, hosts.map(|(name, ip)| (name, ip.parse::<IpAddr>().ok())));
    golden.finish();
}

fn check_both_ways<T: Serialize + DeserializeOwned + PartialEq + Debug, const N: usize>(
    golden: &mut Golden,
    values: [(&str, T); N],
) {
    for (name, value) in values {
        if golden.compare(name, &encode(&value).unwrap()) {
            assert_eq!(decode(&golden.bytes(name)), Ok(value), "{name}");
        }
    }
}
