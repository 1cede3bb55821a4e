//! Reads a folder of OTLP JSON lines, one file a rank.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::Failure;

const FORMAT_VERSION: i64 = 1;
const MAX_LINE_BYTES: u64 = 256 << 20;

pub(super) struct Capture {
    pub(super) streams: Vec<Stream>,
    /// Lines that could not be used, as a crash leaves them.
    pub(super) damage: Vec<String>,
}

pub(super) struct Stream {
    pub(super) file: String,
    pub(super) resource: Attributes,
    pub(super) spans: Vec<Span>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Span {
    pub(super) trace_id: String,
    pub(super) span_id: String,
    #[serde(default)]
    pub(super) parent_span_id: String,
    pub(super) name: String,
    #[serde(rename = "startTimeUnixNano", deserialize_with = "nanoseconds")]
    pub(super) start: i64,
    #[serde(rename = "endTimeUnixNano", deserialize_with = "nanoseconds")]
    pub(super) end: i64,
    #[serde(default)]
    pub(super) attributes: Attributes,
    #[serde(default)]
    pub(super) events: Vec<Event>,
}

#[derive(Deserialize)]
pub(super) struct Event {
    pub(super) name: String,
    #[serde(rename = "timeUnixNano", deserialize_with = "nanoseconds")]
    pub(super) time: i64,
    #[serde(default)]
    pub(super) attributes: Attributes,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(from = "Vec<Attribute>")]
pub(super) struct Attributes(pub(super) BTreeMap<String, Value>);

#[derive(Deserialize)]
struct Attribute {
    key: String,
    /// One entry, named for its type.
    value: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ResourceSpans {
    resource: Resource,
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Deserialize)]
struct Resource {
    attributes: Attributes,
}

#[derive(Deserialize)]
struct ScopeSpans {
    spans: Vec<Span>,
}

pub(super) fn is_stream(path: &Path) -> bool {
    // macOS leaves a hidden `._` twin beside each file that it copies.
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"))
}

impl Capture {
    pub(super) fn read(folder: &Path) -> Result<Self, Failure> {
        let unusable = |reason: String| {
            let remedy =
                "name a folder that `kvferry run --capture` wrote, at a level other than off";
            Failure::Input(format!("cannot read {}: {reason}; {remedy}", folder.display()))
        };
        let entries = fs::read_dir(folder).map_err(|error| unusable(error.to_string()))?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| is_stream(path) && path.is_file());
        paths.sort();
        if paths.is_empty() {
            return Err(unusable("it holds no .jsonl file".into()));
        }
        let mut capture = Self { streams: Vec::new(), damage: Vec::new() };
        paths.iter().try_for_each(|path| capture.add(path))?;
        capture.streams.sort_by_key(|stream| (stream.job().to_owned(), stream.world_rank()));
        Ok(capture)
    }

    fn add(&mut self, path: &Path) -> Result<(), Failure> {
        let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let refuse = |reason: &dyn std::fmt::Display| {
            Failure::Input(format!("cannot read {file}: {reason}"))
        };
        let mut reader = BufReader::new(File::open(path).map_err(|error| refuse(&error))?);
        let (mut resource, mut spans, mut line) = (None, Vec::new(), Vec::new());
        let earlier_damage = self.damage.len();
        for number in 1.. {
            line.clear();
            let read = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
            match read.map_err(|error| refuse(&error))? as u64 {
                0 => break,
                MAX_LINE_BYTES => {
                    return Err(refuse(&format_args!("line {number} is over 256 MiB")));
                }
                _ if matches!(line[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) => {
                    return Err(refuse(&"it is UTF-16; save it as UTF-8"));
                }
                _ => {}
            }
            let text = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&line).trim_ascii();
            let parts = match serde_json::from_slice::<Line>(text) {
                Ok(line) => line.resource_spans,
                Err(_) if text.is_empty() => continue,
                Err(error) => {
                    let remedy = "each line must be one whole export";
                    let damage =
                        format!("{file}: line {number} is not OTLP JSON: {error}; {remedy}");
                    // Only a file's first damaged line is reported, since a reformatted file would
                    // report every line.
                    self.damage.extend((self.damage.len() == earlier_damage).then_some(damage));
                    continue;
                }
            };
            for ResourceSpans { resource: Resource { attributes }, scope_spans } in parts {
                if let Some(version) =
                    attributes.number("kvferry.format").filter(|&it| it > FORMAT_VERSION)
                {
                    return Err(refuse(&format_args!(
                        "it is in format {version}; use a newer kvferry"
                    )));
                }
                if resource.as_ref().is_some_and(|first| *first != attributes) {
                    self.damage.push(format!("{file}: line {number} belongs to another stream"));
                    continue;
                }
                resource = Some(attributes);
                spans.extend(scope_spans.into_iter().flat_map(|scope| scope.spans));
            }
        }
        self.streams.push(Stream { file, resource: resource.unwrap_or_default(), spans });
        Ok(())
    }
}

impl Stream {
    pub(super) fn job(&self) -> &str {
        self.resource.text("kvferry.job").unwrap_or_default()
    }

    pub(super) fn engine(&self) -> &str {
        self.resource.text("service.instance.id").unwrap_or_default()
    }

    pub(super) fn world_rank(&self) -> Option<i64> {
        self.resource.number("kvferry.world.rank")
    }

    /// The span that an engine writes last, as it shuts down.
    pub(super) fn summary_span(&self) -> Option<&Span> {
        self.spans.iter().rfind(|span| span.name == "kvferry.engine")
    }
}

impl Span {
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.attributes.text(key)
    }

    pub(super) fn number(&self, key: &str) -> Option<i64> {
        self.attributes.number(key)
    }

    pub(super) fn duration(&self) -> i64 {
        self.end - self.start
    }

    /// When the last event of this name happened.
    pub(super) fn time_of(&self, event: &str) -> Option<i64> {
        self.events.iter().rfind(|found| found.name == event).map(|found| found.time)
    }
}

impl Attributes {
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    pub(super) fn number(&self, key: &str) -> Option<i64> {
        self.0.get(key)?.as_i64().filter(|number| *number >= 0)
    }
}

impl From<Vec<Attribute>> for Attributes {
    fn from(attributes: Vec<Attribute>) -> Self {
        let plain = |Attribute { key, value }| {
            let (kind, value) = value.into_iter().next()?;
            Some((key, if kind == "intValue" { integer(&value)?.into() } else { value }))
        };
        Self(attributes.into_iter().filter_map(plain).collect())
    }
}

/// OTLP writes 64-bit integers as strings, and accepts them as numbers.
fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

/// Bounded, so that sums and differences of times cannot overflow.
fn nanoseconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let time =
        integer(&Value::deserialize(deserializer)?).filter(|time| (0..1 << 62).contains(time));
    time.ok_or_else(|| serde::de::Error::custom("a time must be whole nanoseconds since 1970"))
}
