//! The unit of a trace's timestamps, and the signs that it is wrong.

use clap::ValueEnum;

/// Seconds since 1970 lie in this range from 2001 to 2286.
const UNIX_SECONDS: std::ops::Range<f64> = 1e9..1e10;
/// No clock has run for this many seconds.
const MOST_SECONDS: f64 = 1e11;
/// Few services see requests so close together, on average over a whole trace.
const SHORTEST_GAP_MS: f64 = 10.0;
/// Gaps below this are plausible in seconds too.
const DOUBTFUL_GAP_MS: f64 = 100.0;

#[derive(ValueEnum, Debug, Clone, Copy)]
pub(super) enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Timestamp {
    pub(super) value: f64,
    /// Milliseconds are seldom written with one.
    pub(super) has_point: bool,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum UnitError {
    #[error(
        "its timestamps count seconds since 1970; pass `--time-unit s`, or `ms` if they do not"
    )]
    UnixSeconds,
    #[error(
        "its timestamps start at {0}, which is too late a date; pass a smaller --time-unit, such as `us` or `ns`"
    )]
    TooLarge(f64),
    #[error(
        "its timestamps have decimals and lie {0:.3} apart on average, so they look like seconds; \
         pass `--time-unit s`, or `ms` if they are milliseconds"
    )]
    LooksLikeSeconds(f64),
}

/// How many of the timestamps' units make a second, and a warning if that is only a guess.
pub(super) fn units_a_second(
    timestamps: &[Timestamp],
    given: Option<TimeUnit>,
) -> Result<(f64, Option<&'static str>), UnitError> {
    let units = match given.unwrap_or(TimeUnit::Ms) {
        TimeUnit::S => 1.0,
        TimeUnit::Ms => 1e3,
        TimeUnit::Us => 1e6,
        TimeUnit::Ns => 1e9,
    };
    let values = || timestamps.iter().map(|it| it.value);
    let Some((first, last)) = values().reduce(f64::min).zip(values().reduce(f64::max)) else {
        return Ok((units, None));
    };
    if first / units > MOST_SECONDS {
        return Err(UnitError::TooLarge(first));
    }
    if given.is_some() || first == last {
        return Ok((units, None));
    }
    if UNIX_SECONDS.contains(&first) {
        return Err(UnitError::UnixSeconds);
    }
    let gap = (last - first) / (timestamps.len() - 1) as f64;
    let warning =
        "the timestamps are read as milliseconds; if they are seconds, pass `--time-unit s`";
    match (timestamps.iter().any(|it| it.has_point), gap < SHORTEST_GAP_MS) {
        (true, true) => Err(UnitError::LooksLikeSeconds(gap)),
        (false, _) if gap >= DOUBTFUL_GAP_MS => Ok((units, None)),
        _ => Ok((units, Some(warning))),
    }
}
