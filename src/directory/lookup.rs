//! Asks a directory's server who holds some keys.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use redis::{Connection, RedisResult, from_redis_value};
use sha2::{Digest, Sha256};

use super::config::DirectoryConfig;
use super::holders::{Entries, Holder, holders};
use super::schema::{Field, Namespace, Rank, RankId, field};
use super::server::Server;
use crate::{Error, Model};

/// A lookup leaves out the keys after these, so that it cannot hold up the server.
const MOST_KEYS: usize = 16_384;

/// A router's way to ask which groups hold a prompt's prefix. Threads may share it.
pub struct Directory {
    server: Server,
    namespace: Namespace,
    has_state: bool,
    timeout: Duration,
    idle: Mutex<Vec<Connection>>,
    ranks: Mutex<Arc<KnownRanks>>,
}

/// The server sends the list of ranks only when its version has changed.
#[derive(Default)]
struct KnownRanks {
    version: String,
    by_id: HashMap<RankId, Rank>,
}

type RanksReply = (String, HashMap<String, String>, HashSet<RankId>);

impl Directory {
    /// A directory of the stores of `model` whose blocks have `block_tokens`. It connects when it is
    /// first used.
    pub fn new(config: &DirectoryConfig, model: &Model, block_tokens: u32) -> Result<Self, Error> {
        let (server, (idle, ranks)) = (config.server()?, Default::default());
        let namespace = Namespace::new(&config.tenant, model, block_tokens);
        let has_state = model.components().iter().any(|it| !it.retention().is_paged());
        Ok(Self { server, namespace, has_state, timeout: config.timeout, idle, ranks })
    }

    /// The groups that hold at least the first of `keys`, with the longest usable prefix first.
    /// Only the first 16,384 keys count.
    ///
    /// It blocks for one round trip.
    ///
    /// # Errors
    /// [`Error::Directory`] if the server refuses or does not answer in time. The next call tries again.
    pub fn lookup(
        &self,
        keys: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Holder>, Error> {
        let digests: Vec<[u8; 32]> =
            keys.into_iter().take(MOST_KEYS).map(|key| Sha256::digest(key).into()).collect();
        let of_kind = |is_checkpoint| digests.iter().map(move |it| field(it, is_checkpoint));
        let fields: Vec<_> =
            of_kind(false).chain(of_kind(true).filter(|_| self.has_state)).collect();
        if fields.is_empty() {
            return Ok(Vec::new());
        }
        let known = Arc::clone(&self.ranks.lock().unwrap_or_else(PoisonError::into_inner));
        let ((version, list, expired), entries) =
            self.ask(&known.version, &fields).map_err(|error| self.server.failure(&error))?;
        let known = if version == known.version { known } else { self.learn(version, list) };
        let (blocks, checkpoints) = entries.split_at(digests.len().min(entries.len()));
        let living = |id| known.by_id.get(&id).filter(|_| !expired.contains(&id));
        Ok(holders(&Entries { blocks, checkpoints }, living))
    }

    fn ask(
        &self,
        version: &str,
        fields: &[Field],
    ) -> RedisResult<(RanksReply, Vec<Option<Vec<u8>>>)> {
        let ([entries, ranks, leases], mut question) = (&self.namespace.0, redis::pipe());
        question
            .cmd("EVAL")
            .arg(include_str!("ranks.lua"))
            .arg(2)
            .arg(ranks)
            .arg(leases)
            .arg(version);
        question.cmd("HMGET").arg(entries);
        fields.iter().for_each(|field| _ = question.arg(&field[..]));
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let ask = |mut connection: Connection| {
            // The client's own `query` would wait out the timeout for each reply.
            connection.send_packed_command(&question.get_packed_pipeline())?;
            let mut reply = || connection.recv_response()?.extract_error();
            let replies = (from_redis_value(reply()?)?, from_redis_value(reply()?)?);
            idle().push(connection);
            RedisResult::Ok(replies)
        };
        let used = idle().pop();
        match used.map(ask) {
            // The server has closed the connection since, perhaps in a restart.
            Some(Err(error)) if error.is_io_error() && !error.is_timeout() => idle().clear(),
            Some(answer) => return answer,
            None => {}
        }
        self.server.connect(self.timeout).and_then(ask)
    }

    /// Skips what is not a rank, or is one of a later release that this one cannot read.
    fn learn(&self, version: String, list: HashMap<String, String>) -> Arc<KnownRanks> {
        let read = |(id, rank): (String, String)| {
            Some((id.parse().ok()?, serde_json::from_str(&rank).ok()?))
        };
        let known =
            Arc::new(KnownRanks { version, by_id: list.into_iter().filter_map(read).collect() });
        *self.ranks.lock().unwrap_or_else(PoisonError::into_inner) = Arc::clone(&known);
        known
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Directory").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}
