//! The fuzzers' entry points on seeded input, so that every test run covers them.

use std::collections::HashSet;
use std::panic::{RefUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::{handshake, wire};
use crate::wire::{Message, WIRE_VERSIONS};

#[test]
fn every_kind_of_message_has_a_seed() {
    for version in WIRE_VERSIONS {
        let decode = |bytes: &Vec<u8>| Message::decode(version, bytes).ok().flatten();
        let kinds: HashSet<_> =
            wire::seeds().iter().filter(|it| decode(it).is_some()).map(|it| it[0]).collect();
        // Kinds are numbered from 0, so one past the last seed's must not exist.
        let next = |len| [vec![kinds.len() as u8], vec![0; len]].concat();
        assert!((0..64).all(|len| decode(&next(len)).is_none()), "a kind has no seed");
    }
}

#[test]
fn a_message_of_version_1_decodes_whole_or_not_at_all() {
    for bytes in wire::seeds() {
        let Ok(Some(message)) = Message::decode(1, &bytes) else { continue };
        for version in WIRE_VERSIONS {
            let mut again = Vec::new();
            assert!(message.encode(version, &mut again));
            assert_eq!(again, bytes);
            again.push(0);
            assert!(Message::decode(version, &again).is_err());
            assert!((0..bytes.len()).all(|len| Message::decode(version, &bytes[..len]).is_err()));
        }
    }
}

#[test]
fn damaged_messages_do_no_harm() {
    let accepted = survivors(&wire::seeds(), 30_000, |input| wire::run(input) > 0);
    assert!(accepted > 500, "only {accepted} inputs reached the planner");
}

#[test]
fn a_handshake_admits_the_honest_and_nobody_who_stops_short() {
    for seed in handshake::seeds() {
        let stranger = seed[0] & (handshake::SECRET | handshake::INSIDER) == handshake::SECRET;
        assert_eq!(handshake::run(&seed), !stranger, "flags {}", seed[0]);
        assert!((0..seed.len()).all(|len| !handshake::run(&seed[..len])));
    }
}

#[test]
fn damaged_handshakes_do_no_harm() {
    let admitted = survivors(&handshake::seeds(), 20_000, handshake::run);
    assert!(admitted > 200, "only {admitted} inputs got through");
}

/// How many damaged inputs `run` accepts.
fn survivors(seeds: &[Vec<u8>], cases: u64, run: impl Fn(&[u8]) -> bool + RefUnwindSafe) -> usize {
    let accepts = |&case: &u64| {
        let input = damaged(&mut Rng::with_seed(case), seeds);
        catch_unwind(|| run(&input)).unwrap_or_else(|_| panic!("case {case} fails: {input:?}"))
    };
    (0..cases).filter(accepts).count()
}

fn damaged(rng: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = seeds[rng.usize(..seeds.len())].clone();
    for _ in 0..rng.u32(1..=3) {
        let at = rng.usize(..bytes.len());
        match rng.u32(..12) {
            0 => bytes.truncate(at + 1),
            1 => rng.fill(&mut bytes[at..]),
            2 => bytes.insert(at, rng.u8(..)),
            // The largest integers of 32 and 64 bits, as bincode writes them.
            3 | 4 => drop(bytes.splice(at..=at, [252].into_iter().chain([255; 4]))),
            5 => drop(bytes.splice(at..=at, [253].into_iter().chain([255; 8]))),
            6..9 => bytes[at] = rng.u8(..8),
            _ => bytes[at] ^= 1 << rng.u32(..8),
        }
    }
    bytes
}
