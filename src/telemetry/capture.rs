//! Writes a rank's spans as OTLP JSON lines, with no collector.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SpanData;

use crate::Error;

/// The capture format's version. A reader refuses later versions.
pub(super) const FORMAT_VERSION: u32 = 1;

pub(super) struct Capture {
    file: File,
    resource: ResourceAttributesWithSchema,
}

impl Capture {
    /// The file's name includes the incarnation, so an earlier run's file is never overwritten.
    pub(super) fn create(
        folder: &Path,
        (rank, incarnation): (u32, u64),
        resource: &Resource,
    ) -> Result<Self, Error> {
        let path = folder.join(format!("rank_{rank}_{incarnation:016x}.jsonl"));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(path));
        let file = file.map_err(|error| kvferry_actors::errors::output(folder.into(), error))?;
        Ok(Self { file, resource: resource.into() })
    }

    pub(super) fn write(&mut self, spans: Vec<SpanData>) -> io::Result<()> {
        let resource_spans = group_spans_by_resource_and_scope(spans, &self.resource);
        let mut line = serde_json::to_vec(&ExportTraceServiceRequest { resource_spans })?;
        line.push(b'\n');
        self.file.write_all(&line)
    }
}
