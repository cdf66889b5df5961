//! Prints figures as they come, and holds them against their targets.

use std::{fmt, time::Duration};

const MISSED: &str = "\nMISSED:\n";

/// Repeated measurements of one thing.
#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|other| *other < value), value);
    }

    pub fn add_seconds(&mut self, time: Duration) {
        self.add(time.as_secs_f64());
    }

    pub fn add_milliseconds(&mut self, time: Duration) {
        self.add(time.as_secs_f64() * 1000.0);
    }

    /// Not a number if there is no sample, which meets no target.
    pub fn median(&self) -> f64 {
        let at = |index| self.0.get(index).copied().unwrap_or(f64::NAN);
        (at(self.0.len() / 2) + at(self.0.len().saturating_sub(1) / 2)) / 2.0
    }

    /// The sample that this fraction of all is not above.
    pub fn quantile(&self, fraction: f64) -> f64 {
        let rank = (self.0.len() as f64 * fraction).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn max(&self) -> f64 {
        self.0.last().copied().unwrap_or(f64::NAN)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    fn is_met_by(self, value: f64) -> bool {
        match self {
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(limit) => write!(f, "at most {limit}"),
            Self::AtLeast(limit) => write!(f, "at least {limit}"),
        }
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub benchmark: String,
    missed: Vec<String>,
}

impl Report {
    pub fn begin(&mut self, benchmark: &str) {
        println!("\n{benchmark}");
        self.benchmark = benchmark.to_owned();
    }

    /// Prints the median with its spread, and returns it.
    pub fn figure(&self, what: &str, samples: &Samples, unit: &str) -> f64 {
        let spread = match samples.0.as_slice() {
            [least, .., most] => format!("median of {}: {least:.2} to {most:.2}", samples.0.len()),
            _ => "measured once".to_owned(),
        };
        println!("  {what:<58}{:>10.2} {unit:<6} {spread}", samples.median());
        samples.median()
    }

    pub fn target(&mut self, what: &str, value: f64, unit: &str, target: Target) {
        let is_met = target.is_met_by(value);
        let verdict = if is_met { "met" } else { "MISSED" };
        println!("  {what:<58}{value:>10.2} {unit:<6} {target}: {verdict}");
        if !is_met {
            self.missed
                .push(format!("{}: {what}: {value:.2} {unit}, not {target}", self.benchmark));
        }
    }

    /// Takes in what another process has printed about this benchmark.
    pub fn take_over(&mut self, printed: &str) {
        let (figures, missed) = printed.split_once(MISSED).unwrap_or((printed, ""));
        figures.lines().filter(|line| line.starts_with(' ')).for_each(|line| println!("{line}"));
        self.missed.extend(missed.lines().map(|line| line.trim().to_owned()));
    }

    pub fn end(self) {
        match self.missed.as_slice() {
            [] => println!("\nEvery target was met."),
            missed => println!("{MISSED}  {}", missed.join("\n  ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn median_of(values: &[f64]) -> f64 {
        let mut samples = Samples::default();
        values.iter().for_each(|value| samples.add(*value));
        samples.median()
    }

    #[test]
    fn the_median_is_the_middle_in_any_order() {
        assert_eq!(median_of(&[9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median_of(&[4.0, 9.0, 1.0, 2.0]), 3.0);
    }

    #[test]
    fn what_was_not_measured_meets_no_target() {
        assert!(!Target::AtMost(1.0).is_met_by(median_of(&[])));
        assert!(!Target::AtLeast(1.0).is_met_by(median_of(&[])));
    }
}
