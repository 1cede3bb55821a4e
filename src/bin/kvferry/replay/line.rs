//! One line of a trace: a request's block ids, and when it came.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::block::{Key, digest};
use super::timestamps::Timestamp;

const MAX_IDS: usize = 1 << 16;
/// With this, the most ids come to the most tokens that a prompt may have.
pub(super) const MAX_BLOCK_TOKENS: u32 = 1 << 14;
/// From here on, a float no longer tells neighbouring integers apart.
const EXACT_FLOATS: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
const SHOWN_CHARS: usize = 40;

pub(super) struct Line {
    /// The digest of each id.
    pub(super) ids: Vec<Key>,
    /// Only an open loop needs it, so only an open loop reports the error.
    pub(super) timestamp: Result<Timestamp, LineError>,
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
    #[error("it has no `hash_ids`; list an id for each block of the prompt")]
    NoIds,
    #[error("`hash_ids` is {0}; make it a list, such as [0, 1, 2]")]
    IdsNotAList(String),
    #[error("`hash_ids` has {0} ids, over the limit of {MAX_IDS}; shorten or remove the request")]
    TooManyIds(usize),
    #[error("`hash_ids` holds {0}; write each id as a whole number in digits, or as a string")]
    BadId(String),
    #[error(
        "it has {ids} ids for an `input_length` of {tokens}, which is not one for each {block} \
         tokens; give the trace's block size, as in `--block-tokens {likely}`"
    )]
    OtherBlockSize { ids: u64, tokens: u64, block: u64, likely: String },
    #[error("it has no `timestamp`; add one, or leave out --speed")]
    NoTimestamp,
    #[error("`timestamp` is {0}; make it a number, or leave out --speed")]
    BadTimestamp(String),
}

/// Values stay as text, since ids may be wider than any integer type.
#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    hash_ids: Option<&'a RawValue>,
    #[serde(borrow)]
    timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    input_length: Option<&'a RawValue>,
}

impl Line {
    /// `text` has no white space around it.
    pub(super) fn parse(text: &[u8], block_tokens: u32) -> Result<Self, LineError> {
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
        if let Some(tokens) = fields.input_length.and_then(number) {
            check_block_size(ids.len() as u64, tokens as u64, block_tokens.into())?;
        }
        let ids = ids.into_iter().map(|id| key(id).ok_or_else(|| LineError::BadId(shown(id))));
        let timestamp = fields.timestamp.ok_or(LineError::NoTimestamp).and_then(timestamp);
        Ok(Self { ids: ids.collect::<Result<_, _>>()?, timestamp })
    }
}

/// A prompt's partial last block may have an id or not. A length of 0, or no id, says nothing.
fn check_block_size(ids: u64, tokens: u64, block: u64) -> Result<(), LineError> {
    let fits = |block: &u64| (tokens / block..=tokens.div_ceil(*block)).contains(&ids);
    if ids == 0 || tokens == 0 || fits(&block) {
        return Ok(());
    }
    let usual = || (0..=MAX_BLOCK_TOKENS.ilog2()).map(|power| 1 << power);
    let likely = usual().find(|&it| tokens.div_ceil(it) == ids).or_else(|| usual().find(fits));
    let likely = likely.map_or("N".into(), |tokens| tokens.to_string());
    Err(LineError::OtherBlockSize { ids, tokens, block, likely })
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
    Some(digest(name.as_bytes()))
}

fn timestamp(text: &RawValue) -> Result<Timestamp, LineError> {
    let value = number(text).ok_or_else(|| LineError::BadTimestamp(shown(text)))?;
    Ok(Timestamp { value, has_point: text.get().contains('.') })
}

fn number(text: &RawValue) -> Option<f64> {
    text.get().trim_matches('"').trim().parse().ok().filter(|it: &f64| it.is_finite())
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
