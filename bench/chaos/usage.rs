//! A process's memory and descriptors, and the rule for when they count as flat.

use std::{fmt, fs};

use crate::Result;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Usage {
    anonymous_kib: u64,
    /// Shared mappings show peers' pools and UCX's queues, which `RssAnon` leaves out.
    shared_mappings: u64,
    shared_kib: u64,
    descriptors: u64,
}

impl Usage {
    /// How far a flat process may go past its warm usage. UCX's buffer pools grow by megabytes at
    /// a new peak of load and never shrink, and each live peer may hold a few sockets and queues.
    pub(crate) const CHAOS_SLACK: Self =
        Self { anonymous_kib: 16 << 10, shared_mappings: 6, shared_kib: 20 << 10, descriptors: 4 };
    /// The same for a run that repeats one small step, and so has no new peaks.
    pub(crate) const CHURN_SLACK: Self =
        Self { anonymous_kib: 4 << 10, shared_mappings: 2, shared_kib: 10 << 10, descriptors: 2 };

    pub(crate) fn of(pid: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let anonymous =
            status.split_once("RssAnon:").and_then(|(_, kib)| kib.split_whitespace().next());
        let mut usage = Self {
            anonymous_kib: anonymous.ok_or("a process ended while it was measured")?.parse()?,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64,
            ..Self::default()
        };
        for line in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
            if let [start, end, ..] = line.splitn(3, ['-', ' ']).collect::<Vec<_>>()[..]
                && line.split(' ').nth(1).is_some_and(|access| access.ends_with('s'))
            {
                let bytes = u64::from_str_radix(end, 16)? - u64::from_str_radix(start, 16)?;
                usage.shared_mappings += 1;
                usage.shared_kib += bytes >> 10;
            }
        }
        Ok(usage)
    }

    /// The greater of each figure.
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            anonymous_kib: self.anonymous_kib.max(other.anonymous_kib),
            shared_mappings: self.shared_mappings.max(other.shared_mappings),
            shared_kib: self.shared_kib.max(other.shared_kib),
            descriptors: self.descriptors.max(other.descriptors),
        }
    }

    pub(crate) fn is_within(self, warm: Self, slack: Self) -> bool {
        self.anonymous_kib <= warm.anonymous_kib + slack.anonymous_kib
            && self.shared_mappings <= warm.shared_mappings + slack.shared_mappings
            && self.shared_kib <= warm.shared_kib + slack.shared_kib
            && self.descriptors <= warm.descriptors + slack.descriptors
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { anonymous_kib, shared_mappings, shared_kib, descriptors } = self;
        write!(
            f,
            "{anonymous_kib} KiB anonymous, {shared_kib} KiB in {shared_mappings} shared mappings, \
             {descriptors} descriptors"
        )
    }
}
