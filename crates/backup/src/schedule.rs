//! When the next base is due. Pure.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};

use crate::clock::now;
use crate::format::Digest;
use crate::{ClusterName, Error, Result};

/// A cron schedule, in UTC.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Cron);

impl Schedule {
    /// Reads five fields, as a CronJob has them, or a name such as `@daily`.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |fault: &dyn std::fmt::Display| {
            Error::Invalid(format!("{fault}; write five fields, in UTC, like \"0 3 * * *\""))
        };
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let text = text.trim().replace("@midnight", "@daily");
        let cron = parser.sloppy_ranges(true).build().parse(&text);
        let schedule =
            Self(cron.map_err(|error| invalid(&error.to_string().trim_end_matches('.')))?);
        schedule
            .next_after(now())
            .map(|_| schedule)
            .ok_or_else(|| invalid(&"that time never comes"))
    }

    /// Once a day, at a minute that depends on the name, so that clusters do not all start together.
    pub fn daily(cluster: &ClusterName) -> Result<Self> {
        let [high, low, ..] = Digest::of(&[cluster.to_string().as_bytes()]).0;
        let minute = u16::from_be_bytes([high, low]) % (24 * 60);
        Self::parse(&format!("{} {} * * *", minute % 60, minute / 60))
    }

    pub(crate) fn next_after(&self, second: i64) -> Option<i64> {
        let start = chrono::DateTime::from_timestamp(second, 0)?;
        Some(self.0.find_next_occurrence(&start, false).ok()?.timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_is_read_as_a_cron_job_would_be() {
        for (text, next) in
            [("0 3 * * *", 3 * 3600), (" 0  3 * * * \n", 3 * 3600), ("@hourly", 3600)]
        {
            assert_eq!(Schedule::parse(text).unwrap().next_after(0), Some(next), "{text}");
        }
        assert_eq!(Schedule::parse("0/15 * * * *").unwrap().next_after(0), Some(900));
        for text in ["", "daily", "0 0 3 * * *", "61 * * * *", "0 0 30 2 *", "*/0 * * * *"] {
            assert!(Schedule::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_default_is_daily_and_differs_by_name() {
        let daily =
            |name: &str| Schedule::daily(&ClusterName { namespace: "n".into(), name: name.into() });
        let (one, other) = (daily("a").unwrap(), daily("b").unwrap());
        let first = one.next_after(0).unwrap();
        assert_eq!(one.next_after(first), Some(first + 24 * 3600));
        assert_ne!(other.next_after(0), Some(first));
    }
}
