//! One line of a trace: a request's block keys, and when it came.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

/// 33 million tokens.
const MAX_IDS: usize = 1 << 16;
/// From here on, a float no longer tells neighbouring integers apart.
const EXACT_FLOATS: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
const SHOWN_CHARS: usize = 40;

/// A digest of a hash id. It depends on nothing else, so a disk tier serves any later replay.
pub(super) type Key = [u8; 16];

pub(super) struct Line {
    pub(super) keys: Vec<Key>,
    /// The timestamp. Only an open loop needs it, so only an open loop reports the error.
    pub(super) milliseconds: Result<f64, LineError>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum LineError {
    #[error("it is not valid JSON: {0}; write each request as one whole object on one line")]
    Json(String),
    #[error("lines end in CR alone; save the file with LF or CRLF line endings")]
    CarriageReturns,
    #[error("it is a JSON array; write one object a line, as `jq -c '.[]'` does")]
    Array,
    #[error(
        "it is not a JSON object; a request looks like {{\"timestamp\": 0, \"hash_ids\": [0, 1]}}"
    )]
    NotAnObject,
    #[error("it has no `hash_ids`; list an id for each 512 tokens of the prompt")]
    NoIds,
    #[error("`hash_ids` is {0}; make it a list, such as [0, 1, 2]")]
    IdsNotAList(String),
    #[error("`hash_ids` has {0} ids, over the limit of {MAX_IDS}; shorten or remove the request")]
    TooManyIds(usize),
    #[error("`hash_ids` holds {0}; write each id as a whole number in digits, or as a string")]
    BadId(String),
    #[error("`hash_ids` holds {0} twice; an id names a whole prefix, so each must differ")]
    RepeatedId(String),
    #[error("it has no `timestamp`; add one in milliseconds, or leave out --speed")]
    NoTimestamp,
    #[error("`timestamp` is {0}; make it a number of milliseconds, or leave out --speed")]
    BadTimestamp(String),
}

/// Values stay as text, since ids may be wider than any integer type.
#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    hash_ids: Option<&'a RawValue>,
    #[serde(borrow)]
    timestamp: Option<&'a RawValue>,
}

impl Line {
    /// `text` has no white space around it.
    pub(super) fn parse(text: &[u8]) -> Result<Self, LineError> {
        let fields: Fields<'_> = match text.first() {
            _ if text.windows(3).any(|bytes| bytes == b"}\r{") => {
                return Err(LineError::CarriageReturns);
            }
            Some(b'{') => serde_json::from_slice(text).map_err(bad_json)?,
            Some(b'[') => return Err(LineError::Array),
            _ => return Err(LineError::NotAnObject),
        };
        let list = fields.hash_ids.ok_or(LineError::NoIds)?;
        let ids: Vec<&RawValue> =
            serde_json::from_str(list.get()).map_err(|_| LineError::IdsNotAList(shown(list)))?;
        if ids.len() > MAX_IDS {
            return Err(LineError::TooManyIds(ids.len()));
        }
        let mut seen = HashSet::with_capacity(ids.len());
        let keys = ids.into_iter().map(|id| {
            let key = key(id).ok_or_else(|| LineError::BadId(shown(id)))?;
            seen.insert(key).then_some(key).ok_or_else(|| LineError::RepeatedId(shown(id)))
        });
        let milliseconds = fields.timestamp.ok_or(LineError::NoTimestamp).and_then(milliseconds);
        Ok(Self { keys: keys.collect::<Result<_, _>>()?, milliseconds })
    }
}

/// `7`, `7.0` and `"7"` are one id.
fn key(id: &RawValue) -> Option<Key> {
    let text = id.get();
    let name = if text.starts_with('"') {
        serde_json::from_str(text).ok()?
    } else if text.bytes().all(|byte| byte == b'-' || byte.is_ascii_digit()) {
        text.to_owned()
    } else {
        let is_exact = |number: &f64| number.fract() == 0.0 && number.abs() < EXACT_FLOATS;
        (text.parse().ok().filter(is_exact)? as i64).to_string()
    };
    Sha256::digest(name).first_chunk().copied()
}

fn milliseconds(timestamp: &RawValue) -> Result<f64, LineError> {
    let number = timestamp.get().trim_matches('"').trim().parse::<f64>().ok();
    number.filter(|it| it.is_finite()).ok_or_else(|| LineError::BadTimestamp(shown(timestamp)))
}

/// The parser sees one line at a time, so its own line number would mislead.
fn bad_json(error: serde_json::Error) -> LineError {
    LineError::Json(error.to_string().replace(" at line 1 column ", " at column "))
}

fn shown(value: &RawValue) -> String {
    match value.get().char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{}…", &value.get()[..end]),
        None => value.get().into(),
    }
}
