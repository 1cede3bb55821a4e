//! How many requests are done: a bar on a terminal, and otherwise a line now and then.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::failure::say;

/// Without a terminal, progress is a line this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Progress {
    bar: ProgressBar,
    /// When the next line is due, on the reporting rank.
    next_line: Option<Duration>,
}

impl Progress {
    pub(crate) fn new(requests: u32, is_reporter: bool) -> Self {
        let bar =
            if is_reporter { ProgressBar::new(requests.into()) } else { ProgressBar::hidden() };
        let template = "{spinner} {pos} of {len} requests {bar:30} {elapsed}";
        bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style()));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self { next_line: (is_reporter && bar.is_hidden()).then_some(PROGRESS_INTERVAL), bar }
    }

    pub(crate) fn reach(&mut self, done: u32) {
        self.bar.set_position(done.into());
        if let Some(due) = self.next_line.as_mut().filter(|due| **due < self.bar.elapsed()) {
            *due = self.bar.elapsed() + PROGRESS_INTERVAL;
            say(format_args!("{done} of {} requests", self.bar.length().unwrap_or(0)));
        }
    }

    pub(crate) fn finish(self) {
        self.bar.finish_and_clear();
    }
}
