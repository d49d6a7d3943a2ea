//! Computes the time slots at which a job is due. It does no I/O.

use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// Milliseconds since 1970, or between two moments.
pub(super) type Millis = u64;

/// What becomes of slots that passed while no process was ready, or while a run took too long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Missed {
    /// The latest of them runs at once, and the others never do.
    #[default]
    RunLatest,
    /// Each of them runs, in order.
    RunAll,
    /// None of them runs.
    Skip,
}

#[derive(Clone, Debug)]
pub(super) enum Timetable {
    Every(Millis),
    #[cfg(feature = "cron")]
    Cron(Box<croner::Cron>, jiff::tz::TimeZone),
}

fn invalid(detail: impl Into<String>) -> Error {
    Error::not_sent(ErrorKind::InvalidArgument, detail)
}

impl Timetable {
    pub(super) fn every(interval: Duration) -> Result<Self> {
        let millis = Millis::try_from(interval.as_millis()).ok().filter(|&millis| millis > 0);
        millis.map(Self::Every).ok_or_else(|| invalid("a schedule's interval must be 1 ms or more"))
    }

    #[cfg(feature = "cron")]
    pub(super) fn cron(expression: &str, zone: &str) -> Result<Self> {
        use croner::parser::{CronParser, FixedTimeRule};
        // With this rule `30 2,14 * * *` runs twice on every day, as it does in a crontab.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser
            .parse(expression)
            .map_err(|cause| invalid(format!("the cron expression {expression:?}: {cause}")))?;
        let zone = jiff::tz::TimeZone::get(zone.trim())
            .map_err(|cause| invalid(format!("the time zone {zone:?}: {cause}")))?;
        let timetable = Self::Cron(Box::new(cron), zone);
        match timetable.after(0) {
            Some(_) => Ok(timetable),
            None => Err(invalid(format!("the cron expression {expression:?} is never due"))),
        }
    }

    /// The first slot after `time`.
    fn after(&self, time: Millis) -> Option<Millis> {
        match self {
            Self::Every(interval) => (time / interval + 1).checked_mul(*interval),
            #[cfg(feature = "cron")]
            Self::Cron(cron, zone) => {
                millis(cron.find_next_occurrence(&second(time, zone)?, false).ok()?)
            }
        }
    }

    /// The last slot up to `time`.
    fn up_to(&self, time: Millis) -> Option<Millis> {
        match self {
            Self::Every(interval) => Some(time - time % interval),
            #[cfg(feature = "cron")]
            Self::Cron(cron, zone) => {
                millis(cron.find_previous_occurrence(&second(time, zone)?, true).ok()?)
            }
        }
    }

    /// The slot to run next, given that every slot up to `handled` has been taken or skipped. The
    /// result may lie in the future.
    pub(super) fn choose(&self, handled: Millis, now: Millis, missed: Missed) -> Result<Millis> {
        let slot = match missed {
            Missed::RunAll => self.after(handled),
            Missed::RunLatest => self.after(handled).map(|it| it.max(self.up_to(now).unwrap_or(0))),
            Missed::Skip => self.after(handled.max(now)),
        };
        slot.ok_or_else(|| invalid("the schedule has no further slot"))
    }
}

#[cfg(feature = "cron")]
fn second(time: Millis, zone: &jiff::tz::TimeZone) -> Option<jiff::ZonedDateTime> {
    let second = jiff::Timestamp::from_second((time / 1000).try_into().ok()?).ok()?;
    Some(second.to_zoned_datetime(zone.clone()))
}

#[cfg(feature = "cron")]
fn millis(time: jiff::ZonedDateTime) -> Option<Millis> {
    time.timestamp().as_millisecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missed_slots_are_run_or_skipped_as_chosen() {
        let every = Timetable::every(Duration::from_millis(10)).unwrap();
        let choose = |handled, now| {
            [Missed::RunLatest, Missed::RunAll, Missed::Skip]
                .map(|missed| every.choose(handled, now, missed).unwrap())
        };
        assert_eq!(choose(100, 103), [110, 110, 110]);
        assert_eq!(choose(100, 147), [140, 110, 150]);
        assert_eq!(choose(100, 47), [110, 110, 110], "a clock that goes back repeats no slot");
        assert!(Timetable::every(Duration::from_micros(999)).is_err());
    }

    /// The slots that follow `start`, as UTC.
    #[cfg(feature = "cron")]
    #[track_caller]
    fn check(expression: &str, start: &str, expected: &[&str]) {
        let time = |it: &str| format!("{it}:00Z").parse::<jiff::Timestamp>().unwrap();
        let millis = |it| u64::try_from(time(it).as_millisecond()).unwrap();
        let (cron, mut last) =
            (Timetable::cron(expression, "Europe/Berlin").unwrap(), millis(start));
        for &slot in expected {
            assert_eq!(
                cron.choose(last, last + 1, Missed::RunLatest).unwrap(),
                millis(slot),
                "{slot}"
            );
            // Whenever a late process looks, it finds that slot and no other.
            for late in [0, 1, 29 * 60_000] {
                let chosen = cron.choose(last, millis(slot) + late, Missed::RunLatest);
                assert_eq!(chosen.unwrap(), millis(slot), "{slot} + {late}");
            }
            last = millis(slot);
        }
    }

    #[cfg(feature = "cron")]
    #[test]
    fn a_daily_job_runs_once_on_the_days_when_the_clocks_change() {
        let spring = ["2026-03-28T01:30", "2026-03-29T01:00", "2026-03-30T00:30"];
        check("30 2 * * *", "2026-03-28T00:00", &spring);
        let autumn = ["2026-10-24T00:30", "2026-10-25T00:30", "2026-10-26T01:30"];
        check("30 2 * * *", "2026-10-24T00:00", &autumn);
        check("30 2,14 * * *", "2026-10-25T00:00", &["2026-10-25T00:30", "2026-10-25T13:30"]);
        let daily = Timetable::cron("30 2 * * *", "Europe/Berlin").unwrap();
        let first = 1_792_888_200_000; // 2026-10-25T00:30Z, an hour before 2:30 comes round again.
        let next = daily.choose(first, first + 65 * 60_000, Missed::RunLatest).unwrap();
        assert_eq!(next - first, 25 * 3_600_000);
    }

    #[cfg(feature = "cron")]
    #[test]
    fn an_hourly_job_runs_each_real_hour_when_the_clocks_change() {
        check("0 * * * *", "2026-03-28T23:30", &["2026-03-29T00:00", "2026-03-29T01:00"]);
        let autumn = ["2026-10-25T00:00", "2026-10-25T01:00", "2026-10-25T02:00"];
        check("0 * * * *", "2026-10-24T23:30", &autumn);
    }

    #[cfg(feature = "cron")]
    #[test]
    fn expressions_are_read_as_people_type_them_or_refused_with_the_cause() {
        for expression in ["0 0 * * sun", " 0\t0  * * 7\r\n", "@weekly", "0 0 0 * * 0"] {
            check(expression, "2027-01-01T00:00", &["2027-01-02T23:00"]);
        }
        for (expression, zone, cause) in [
            ("61 * * * *", "UTC", "61 * * * *"),
            ("0 0 30 2 *", "UTC", "never due"),
            ("* * * * *", "Europe/Atlantis", "Europe/Atlantis"),
        ] {
            let error = Timetable::cron(expression, zone).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
