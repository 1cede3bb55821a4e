//! The real handshake, against a peer that says the golden bytes.

use std::sync::Arc;

use kvferry_transports::{Invitation, RouteKind};
use tokio::io::join;

use super::hex::{Golden, every_variant};
use super::{check_both_ways, encoded};
use crate::fuzzing::handshake::{attachment, invitation, process, terms};
use crate::peers::handshake::{Greeting, attach, greet, preamble};
use crate::wire::codec::parse;
use crate::wire::handshake::{Hello, PathState, UcxFailure};
use crate::{Authentication, Cause, Component, Dtype, Model, Packing, Parallelism, Part};
use crate::{Prover, Retention, Transport};

const GOLDEN: &str = include_str!("handshake-1.hex");

#[tokio::test]
async fn the_handshake_keeps_its_bytes() {
    let mut golden = Golden::new(GOLDEN);
    let preamble = golden.bytes("preamble");
    let said = meet(&preamble).await.unwrap();
    // The preamble ends with the newest version, which alone may change.
    let (said_first, mut rest) = said.split_at(preamble.len());
    assert_eq!(said_first[..preamble.len() - 2], preamble[..preamble.len() - 2]);
    for name in ["challenge", "hello", "attach"] {
        let len = golden.bytes(name).len().min(rest.len());
        golden.compare(name, rest.split_off(..len).unwrap());
    }
    assert_eq!(rest, b"");

    let authentication = Authentication::Secrets(vec![b"sixteen bytes or more".into()]);
    golden.compare("challenge_with_secret", &authentication.challenge().unwrap());
    let challenges =
        [0xd1, 0x11].map(|byte| std::array::from_fn(|at| if at == 0 { 1 } else { byte }));
    let trial = authentication.trial(&challenges[0], &challenges[1]).unwrap().unwrap();
    golden.compare("dialers_response", &trial.response(Prover::Dialer));
    golden.compare("listeners_response", &trial.response(Prover::Listener));
    golden.finish();
}

#[test]
fn the_steps_of_version_2_keep_their_bytes() {
    let mut golden = Golden::new(include_str!("handshake-2.hex"));
    golden.compare("preamble", &preamble());
    check_both_ways(&mut golden, [("terms", terms())]);
    let failure = UcxFailure { reason: "why".into(), has_remedy: true };
    golden.compare("invitation", &encoded(&invitation()));
    golden.compare("no_invitation", &encoded(&Err::<Invitation, _>(failure.clone())));
    check_both_ways(&mut golden, every_variant!(RouteKind { SharedMemory, Tcp, Rdma }));
    let states =
        every_variant!(PathState { Waiting, Heard(RouteKind::Tcp), Failed(failure), NotRdma });
    check_both_ways(&mut golden, states);
    let (plain, dealt) = (encoded(&hello()), encoded(&with_context()));
    golden.compare("context", dealt.strip_prefix(&plain[..]).unwrap());
    assert_eq!(parse::<Hello>(&dealt).unwrap().shard, with_context().shard);
    golden.finish();
}

#[tokio::test]
async fn what_version_1_lacks_is_refused_by_name() {
    let with_component = |retention, dtype| {
        let parts = [Part::new("part", 4, 8, dtype)];
        let model =
            Model::new("new", 3, [Component::new("new", retention, [0], Packing::Row, parts)]);
        Hello { model: Arc::new(model.unwrap()), ..hello() }
    };
    for (ours, feature) in [
        (with_context(), "context parallelism"),
        (with_component(Retention::Chunk { tokens: 8 }, Dtype::F16), "chunked attention"),
        (with_component(Retention::Compressed { tokens: 4 }, Dtype::F16), "a compressed cache"),
        (with_component(Retention::Paged, Dtype::Nvfp4), "a packed dtype"),
    ] {
        let heard = ["preamble", "challenge"].map(|name| Golden::new(GOLDEN).bytes(name)).concat();
        let (mut socket, address) = (join(&heard[..], Vec::new()), ([127, 0, 0, 1], 1).into());
        let greeted = greet(&mut socket, address, &Authentication::Loopback, &ours, true).await;
        let cause = greeted.err().unwrap().cause.to_string();
        assert!(cause.contains(&format!("version 1, which lacks {feature}")), "{cause}");
    }
}

fn with_context() -> Hello {
    let mut hello = hello();
    hello.shard.parallelism = hello.shard.parallelism.context(4, 16);
    hello
}

#[tokio::test]
async fn a_later_release_is_admitted_for_as_long_as_it_speaks_this_version() {
    assert!(meet(b"kvferry\n\0\x01\0\x09").await.is_ok());
    let refused = meet(b"kvferry\n\0\x08\0\x09").await.unwrap_err().to_string();
    assert!(
        refused.contains("`wire version` is `1 to 2` here and `8 to 9` at the peer"),
        "{refused}"
    );
}

/// Returns all that this end said.
async fn meet(preamble: &[u8]) -> Result<Vec<u8>, Cause> {
    let mut golden = Golden::new(GOLDEN);
    let steps = ["challenge", "hello", "attach"].map(|name| golden.bytes(name));
    let (heard, mut said) = ([preamble, &steps.concat()].concat(), Vec::new());
    let (mut socket, address) = (join(&heard[..], &mut said), ([127, 0, 0, 1], 1).into());
    let Greeting { version, theirs, transport } =
        greet(&mut socket, address, &Authentication::Loopback, &hello(), true)
            .await
            .map_err(|it| it.cause)?;
    assert_eq!(version, u16::from(preamble[11]).min(2));
    assert_eq!((encoded(&theirs), transport), (encoded(&hello()), Transport::Ucx));
    let theirs = attach(&mut socket, attachment(true)).await?.unwrap();
    assert_eq!(encoded(&theirs), encoded(&attachment(true)));
    Ok(said)
}

fn hello() -> Hello {
    let state = [Part::new("conv", 4, 6, Dtype::F32)];
    let components = [
        Component::attention(0..3, 4, 8, Dtype::Bf16),
        Component::new("state", Retention::State { rows: 5 }, [1], Packing::Row, state),
    ];
    let model = Model::new("golden", 3, components).unwrap().with_revision("r1");
    let parallelism = Parallelism::new(4, 3).attention_dp(2).stage_layers([1, 1, 1]);
    Hello {
        incarnation: 0x0102_0304_0506_0708,
        port: 7000,
        shard: parallelism.shard(&model, 5).unwrap(),
        model: Arc::new(model),
        process: Some(process()),
        checksums: true,
        transports: vec![Transport::Ucx, Transport::Tcp],
    }
}
