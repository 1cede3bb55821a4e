//! The timestamps of one session.

use std::ops::Range;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{Outcome, Phases, Role};
use crate::{Cause, Status};

/// The moments between a session's start and its end, in order.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Point {
    RequestInfo,
    FormatterStart,
    FormatterEnd,
    Ready,
    Transmitted,
}

#[derive(Debug)]
pub(crate) struct Record {
    started: Instant,
    points: [Option<Instant>; 5],
    /// The intervals in which bytes moved. They are disjoint and in order.
    moving: SmallVec<[Range<Instant>; 1]>,
}

impl Record {
    pub(crate) fn new(started: Instant) -> Self {
        Self { started, points: [None; 5], moving: SmallVec::new() }
    }

    pub(crate) fn started(&self) -> Instant {
        self.started
    }

    /// Moves the session's start back to the arrival of a request that waited for its offer.
    pub(crate) fn started_by(&mut self, arrival: Instant) {
        self.started = self.started.min(arrival);
    }

    /// With several peers, the first to reach a point sets it.
    pub(crate) fn stamp(&mut self, point: Point) -> Instant {
        *self.points[point as usize].get_or_insert_with(Instant::now)
    }

    pub(crate) fn stamp_at(&mut self, point: Point, at: Instant) {
        self.points[point as usize] = Some(at);
    }

    /// Ends the transmission phase if it began, and returns when it did.
    pub(crate) fn end_transmission(&mut self) -> Option<Instant> {
        let ready = self.at(Point::Ready)?;
        self.stamp(Point::Transmitted);
        Some(ready)
    }

    pub(crate) fn formatter(&self) -> Option<Range<Instant>> {
        Some(self.at(Point::FormatterStart)?..self.at(Point::FormatterEnd)?)
    }

    pub(crate) fn at(&self, point: Point) -> Option<Instant> {
        self.points[point as usize]
    }

    /// Notes that bytes were moving in `interval`.
    pub(crate) fn moved(&mut self, mut interval: Range<Instant>) {
        let first = self.moving.partition_point(|known| known.end < interval.start);
        let end = self.moving.partition_point(|known| known.start <= interval.end);
        for overlapped in self.moving.drain(first..end) {
            interval = interval.start.min(overlapped.start)..interval.end.max(overlapped.end);
        }
        self.moving.insert(first, interval);
    }

    pub(crate) fn moving_time(&self) -> Duration {
        self.moving.iter().map(|span| span.end - span.start).sum()
    }

    /// Stamps the end. The caller fills in the amounts.
    pub(crate) fn conclude(
        &self,
        request_id: String,
        role: Role,
        blocks: u32,
        cause: Option<Cause>,
    ) -> Outcome {
        let (ended, mut reference) = (Instant::now(), self.started);
        let mut since_last = |point: Option<Instant>| {
            point.map(|point| point - std::mem::replace(&mut reference, point))
        };

        let phases = Phases {
            request_info: since_last(self.at(Point::RequestInfo)),
            preparation: since_last(self.at(Point::FormatterStart)),
            preprocess: since_last(self.at(Point::Ready)),
            transmission: since_last(self.at(Point::Transmitted)),
            postprocess: since_last(Some(ended)),
            formatter: self.formatter().map(|during| during.end - during.start),
        };
        Outcome {
            request_id,
            role,
            status: Status::of(blocks, cause.as_ref()),
            cause,
            requested_blocks: 0,
            committed_blocks: blocks,
            usable_tokens: 0,
            bytes: 0,
            discarded_bytes: 0,
            payload: Vec::new(),
            quarantine: None,
            started: self.started,
            duration: ended - self.started,
            phases,
            moving_time: self.moving_time(),
            transmissions: Vec::new(),
            store: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_time_counts_overlaps_once_and_gaps_never() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut record = Record::new(start);
        for (from, to) in [(0, 10), (30, 40), (45, 50), (100, 101), (35, 60)] {
            record.moved(at(from)..at(to));
        }
        let outcome = record.conclude(String::new(), Role::Source, 0, None);
        assert_eq!(outcome.moving_time, Duration::from_millis(10 + 30 + 1));
    }

    #[test]
    fn phases_add_up_when_some_never_happened() {
        let mut record = Record::new(Instant::now());
        record.stamp(Point::RequestInfo);
        let outcome = record.conclude(String::new(), Role::Source, 0, Some(Cause::Cancelled));
        assert_eq!(outcome.phases.transmission, None);
        let sum: Duration = outcome.phases.intervals().into_iter().flatten().sum();
        assert_eq!(sum, outcome.duration);
    }
}
