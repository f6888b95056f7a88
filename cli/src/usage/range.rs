//! The span of time that a report covers.

use crate::advise::parse_duration;
use anyhow::{Context, Result, ensure};
use jiff::civil::{Date, DateTime};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use serde::Serialize;
use std::str::FromStr;
use std::time::Duration;

/// A value of `--since` or `--until`.
#[derive(Clone, Copy)]
pub enum When {
    Instant(Timestamp),
    Local(DateTime),
    Day(Date),
    Ago(Duration),
}

impl FromStr for When {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let iso = || {
            let pieces =
                Pieces::parse(text).ok().filter(|it| it.time_zone_annotation().is_none())?;
            let date = pieces.date();
            Some(pieces.time().map_or(Self::Day(date), |time| Self::Local(date.to_datetime(time))))
        };
        (text.parse().ok().map(Self::Instant).or_else(iso))
            // ISO 8601 wants leading zeros, which people leave out.
            .or_else(|| DateTime::strptime("%F %H:%M", text).ok().map(Self::Local))
            .or_else(|| Date::strptime("%F", text).ok().map(Self::Day))
            .or_else(|| parse_duration(text).ok().map(Self::Ago))
            .ok_or(
                "expected a date that exists, as in 2026-12-01 or '2026-12-01 14:00', or a time \
                 ago, as in 12h or 7d",
            )
    }
}

impl When {
    fn start(self, now: &Zoned) -> Result<Timestamp, jiff::Error> {
        let zone = now.time_zone();
        match self {
            Self::Instant(instant) => Ok(instant),
            Self::Local(time) => zone.to_timestamp(time),
            Self::Day(date) => zone.to_timestamp(date.into()),
            Self::Ago(ago) => Ok(now.timestamp().checked_sub(ago).unwrap_or(Timestamp::MIN)),
        }
    }

    fn end(self, now: &Zoned) -> Result<Timestamp, jiff::Error> {
        match self {
            Self::Day(date) => Self::Day(date.tomorrow()?).start(now),
            _ => self.start(now),
        }
    }
}

/// In milliseconds since the Unix epoch. It includes its start, and not its end.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Range {
    pub since_ms: Option<u64>,
    pub until_ms: Option<u64>,
}

impl Range {
    pub fn new(since: Option<When>, until: Option<When>, now: &Zoned) -> Result<Self> {
        let since = since.map(|when| when.start(now)).transpose().context("--since")?;
        let until = until.map(|when| when.end(now)).transpose().context("--until")?;
        let local = |time: Timestamp| time.to_zoned(now.time_zone().clone()).strftime("%F %R");
        if let Some(since) = since {
            ensure!(since <= now.timestamp(), "--since is in the future: {}", local(since));
        }
        if let Some((since, until)) = since.zip(until) {
            ensure!(
                since < until,
                "--since has to be earlier than --until, but they ask for the time from {} to {}",
                local(since),
                local(until)
            );
        }
        let unix_ms = |time: Timestamp| time.as_millisecond().try_into().unwrap_or(0);
        Ok(Self { since_ms: since.map(unix_ms), until_ms: until.map(unix_ms) })
    }

    /// The part of a span that lies inside. A span may be a single moment.
    pub fn clip(self, first_ms: u64, last_ms: u64) -> Option<(u64, u64)> {
        let (since, until) = (self.since_ms.unwrap_or(0), self.until_ms.unwrap_or(u64::MAX));
        let (from, to) = (first_ms.max(since), last_ms.min(until));
        let is_inside = from < to || first_ms >= last_ms && (since..until).contains(&first_ms);
        is_inside.then_some((from, to.max(from)))
    }
}

/// A time of the record, in this machine's zone.
pub fn local(unix_ms: u64) -> Zoned {
    let time = i64::try_from(unix_ms).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    time.unwrap_or(Timestamp::MAX).to_zoned(TimeZone::system())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In UTC, for someone in central Europe at noon on the last day of 2026.
    fn range(since: &str, until: &str) -> Result<[String; 2]> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3")?;
        let now = jiff::civil::date(2026, 12, 31).at(12, 0, 0, 0).to_zoned(zone)?;
        let when = |text: &str| text.parse().map(Some).map_err(anyhow::Error::msg);
        let Range { since_ms, until_ms } = Range::new(when(since)?, when(until)?, &now)?;
        let utc = |ms: Option<u64>| local(ms.unwrap()).timestamp().strftime("%m-%d %R").to_string();
        Ok([since_ms, until_ms].map(utc))
    }

    #[test]
    fn dates_are_local_and_until_includes_its_day() {
        for (since, until, wanted) in [
            ("2026-12-01", "2026-12-01", ["11-30 23:00", "12-01 23:00"]),
            ("2026-12-1", "20261231", ["11-30 23:00", "12-31 23:00"]),
            ("2026-12-01 9:05", "2026-12-01T14:00:00", ["12-01 08:05", "12-01 13:00"]),
            ("2026-12-01 14:00", "2026-12-02 00:00", ["12-01 13:00", "12-01 23:00"]),
            ("2026-12-01T14:00:00Z", "2026-12-01 14:00:00-05:00", ["12-01 14:00", "12-01 19:00"]),
            ("4weeks", "12h", ["12-03 11:00", "12-30 23:00"]),
            // The clocks go back, so this day has 25 hours.
            ("2026-10-25", "2026-10-25", ["10-24 22:00", "10-25 23:00"]),
        ] {
            assert_eq!(range(since, until).unwrap(), wanted, "{since} to {until}");
        }
    }

    #[test]
    fn bad_and_reversed_ranges_are_refused() {
        for (since, until, wanted) in [
            ("01/12/2026", "1h", "as in 2026-12-01"),
            ("2026-11-31", "1h", "a date that exists"),
            ("2026-12", "1h", "as in 2026-12-01"),
            ("2026-12-01 25:00", "1h", "as in 2026-12-01"),
            ("2026-12-01T10:00[Asia/Tokyo]", "1h", "as in 2026-12-01"),
            ("1d", "7d", "from 2026-12-30 12:00 to 2026-12-24 12:00"),
            ("2026-12-02", "2026-12-01", "has to be earlier than --until"),
            ("2027-12-01", "2027-12-31", "in the future: 2027-12-01 00:00"),
            ("1d", "9999-12-31", "--until"),
        ] {
            let said = range(since, until).unwrap_err().to_string();
            assert!(said.contains(wanted), "{since} to {until}: {said}");
        }
    }
}
