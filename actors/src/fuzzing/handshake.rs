//! The real handshake, against a peer that says the input and then hangs up.
//!
//! The input's first byte holds the flags below.

use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use kvferry_transports::{Invitation, ProcessIdentity, RouteKind};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::{MODEL, from_fields, shards};
use crate::formatter::{Share, counterparts, turns};
use crate::peers::handshake::{Greeting, attach, framed, greet, preamble, prove_secret, swap};
use crate::wire::handshake::{Attach, Hello, PathState, StreamOf, Terms, UcxFailure};
use crate::{Authentication, Shard, Transport};

const WE_DIAL: u8 = 1;
pub(super) const SECRET: u8 = 2;
/// The peer gets through the preamble and any secret honestly, and the input follows that.
pub(super) const INSIDER: u8 = 4;
const UCX: u8 = 8;
/// The peer speaks only wire version 1.
const OLD: u8 = 16;

/// A challenge and a response.
const PROOF_BYTES: usize = 33 + 32;

/// Returns whether the peer was admitted.
pub fn run(input: &[u8]) -> bool {
    let Some((&flags, said)) = input.split_first() else { return false };
    let [dialed, secret, insider, ucx] = [WE_DIAL, SECRET, INSIDER, UCX].map(|f| flags & f != 0);
    let authentication =
        &if secret { Authentication::Secrets(vec![vec![7; 16]]) } else { Authentication::Loopback };
    let [_, own, ..] = shards();
    let ours = hello(own, ucx);
    let (mut near, mut far) = duplex(said.len() + 4096);
    let engine = async move {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        let Greeting { version, theirs, transport } =
            greet(&mut near, address, authentication, &ours, dialed).await.ok()?;
        assert!(ours.transports.contains(&transport) && theirs.transports.contains(&transport));
        assert_eq!(theirs.model.bytes_per_token(), MODEL.bytes_per_token());
        route(&ours.shard, &theirs.shard);
        if version == 1 {
            return attach(&mut near, attachment(transport == Transport::Ucx))
                .await
                .ok()?
                .map(drop);
        }
        swap(&mut near, &terms()).await.ok()?;
        swap(&mut near, &invitation()).await.ok()?.ok()?;
        swap(&mut near, &PathState::Heard(RouteKind::Tcp)).await.ok().map(drop)
    };
    let peer = async move {
        if insider {
            far.write_all(&peers_preamble(flags)).await.expect("the engine waits for this");
            far.read_exact(&mut preamble()).await.expect("the engine speaks first");
            prove_secret(&mut far, authentication, !dialed)
                .await
                .expect("the secrets are the same");
        }
        // The engine may have hung up already.
        let _ = far.write_all(said).await;
        let _ = far.shutdown().await;
        let mut heard = Vec::new();
        far.read_to_end(&mut heard).await.expect("memory is readable");
        heard
    };
    let (admitted, heard) = finish(async { tokio::join!(engine, peer) });
    if secret && !insider {
        assert!(admitted.is_none(), "a stranger was admitted");
        assert!(heard.len() <= preamble().len() + PROOF_BYTES, "a stranger was told too much");
    }
    admitted.is_some()
}

/// What honest peers say. With a secret, only insiders can be honest.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |(flags, shard): (u8, Shard)| {
        let (secret, ucx) = (flags & SECRET != 0, flags & UCX != 0);
        let mut bytes = vec![flags];
        if flags & INSIDER == 0 {
            bytes.extend(peers_preamble(flags));
            bytes.extend(vec![u8::from(secret); if secret { PROOF_BYTES } else { 33 }]);
        }
        let link = match flags & OLD {
            0 => {
                [framed(&terms()), framed(&invitation()), framed(&PathState::Heard(RouteKind::Tcp))]
                    .concat()
            }
            _ => framed(&attachment(ucx)),
        };
        [bytes, framed(&hello(shard, ucx)), link].concat()
    };
    (0..32).zip(shards().into_iter().cycle()).map(seed).collect()
}

/// What an engine works out from any shard that it has admitted.
fn route(own: &Shard, peer: &Shard) {
    for [source, target] in [[own, peer], [peer, own]] {
        let feeding = counterparts(target, source.parallelism()).contains(&source.position());
        let fed = counterparts(source, target.parallelism()).contains(&target.position());
        assert_eq!(feeding, fed);
        Share::new(&MODEL, source, target, turns(target, source.parallelism()) - 1);
    }
}

fn hello(shard: Shard, ucx: bool) -> Hello {
    Hello {
        incarnation: 1,
        port: 1,
        model: Arc::clone(&MODEL),
        shard,
        process: Some(process()),
        checksums: false,
        transports: ucx.then_some(Transport::Ucx).into_iter().chain([Transport::Tcp]).collect(),
    }
}

fn peers_preamble(flags: u8) -> Vec<u8> {
    let mut preamble = preamble();
    preamble.last_mut().into_iter().filter(|_| flags & OLD != 0).for_each(|newest| *newest = 1);
    preamble
}

pub(crate) fn attachment(ucx: bool) -> Attach {
    Attach { duplicate: false, ucx: invitation().ok().filter(|_| ucx) }
}

pub(crate) fn terms() -> Terms {
    Terms {
        duplicate: false,
        may_fall_back: true,
        has_rdma: false,
        network_namespace: Some(7),
        streams: 4,
        stream_of: Some(StreamOf { token: 9, index: 2 }),
    }
}

pub(crate) fn invitation() -> Result<Invitation, UcxFailure> {
    let address = json!({ "bytes": b"key", "checksum": 0x8a90_aba9_u32 });
    let ucx = json!({ "address": address, "token": 6, "tcp_chunk": 65_536, "shared_chunk": 8192 });
    Ok(from_fields(ucx))
}

pub(crate) fn process() -> ProcessIdentity {
    from_fields(json!({ "boot_id": "boot", "pid_namespace": 7, "pid": 8, "start_ticks": 9 }))
}

/// Each poll lets both sides speak, and a handshake has only a few exchanges.
fn finish<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut context) = (pin!(future), Context::from_waker(Waker::noop()));
    for _ in 0..32 {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return output;
        }
    }
    panic!("the handshake hangs");
}
