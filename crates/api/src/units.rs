//! Durations, times and sizes as Kubernetes writes them.
//!
//! All keep the user's text and parse it later. A value out of range then becomes a condition,
//! and the object still deserializes.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// 100 years, so that adding a duration to a time cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// A duration as the user wrote it, such as `90s` or `1h30m`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(!transparent, inline, schema_with = "duration_schema")]
pub struct DurationText(String);

impl DurationText {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn parse(&self) -> Result<Duration, String> {
        parse_duration(&self.0)
    }
}

/// Reads a duration such as `90s` or `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Zero needs no unit in Kubernetes.
    let signed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    let duration = signed.and_then(|signed| Duration::try_from(signed).ok());
    duration.filter(|duration| *duration <= MAX_DURATION).ok_or_else(|| {
        format!("{text:?} is not a duration of up to 100 years; write it like 90s or 1h30m")
    })
}

fn duration_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 32,
        "x-kubernetes-validations": [{
            "rule": "self.matches('^(0|([0-9]+([.][0-9]+)?(ns|us|ms|s|m|h))+)$')",
            "message": "must be a duration such as 90s, 1h30m or 2160h; the largest unit is h",
        }],
    })
}

/// A time as the user wrote it, such as `2027-01-05T10:00:00Z`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(!transparent, inline, schema_with = "time_schema")]
pub struct TimeText(String);

impl TimeText {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn parse(&self) -> Result<Timestamp, String> {
        let text = &self.0;
        text.trim().parse().map_err(|_| {
            format!("{text:?} is not a time with a zone; write it like 2027-01-05T10:00:00Z")
        })
    }
}

fn time_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 64,
        "x-kubernetes-validations": [{
            "rule": "self.matches('^ *[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]{1,9})?)?([Zz]|[-+][0-9]{2}(:?[0-9]{2})?)[[:space:]]*$')",
            "message": "must be a time with a zone, such as 2027-01-05T10:00:00Z or 2027-01-05T11:00:00+01:00",
        }],
    })
}

/// A size as the user wrote it: a number of bytes, or a quantity such as `10Gi`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(inline, schema_with = "size_schema")]
pub enum Size {
    Bytes(i64),
    Quantity(String),
}

const SUFFIXES: [(&str, f64); 12] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

impl Size {
    pub fn bytes(&self) -> Result<u64, String> {
        let text = match self {
            Self::Bytes(bytes) => &bytes.to_string(),
            Self::Quantity(text) => text,
        };
        let (number, unit) = SUFFIXES
            .iter()
            .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, *unit)))
            .unwrap_or((text, 1.0));
        match number.parse::<f64>().map(|number| (number * unit).round()) {
            Ok(bytes) if (1.0..=i64::MAX as f64).contains(&bytes) => Ok(bytes as u64),
            _ => Err(format!(
                "{text:?} is not a size from 1 byte to 8Ei; write it like 512Mi or 10Gi"
            )),
        }
    }
}

pub(super) const NO_SIZE: &str = "must be a size above zero, such as 512Mi, 10Gi or 10G: a number and a unit, with no space and no B";

const SIZE_PATTERN: &str =
    "^(0*[1-9][0-9]*([.][0-9]+)?|0+[.]0*[1-9][0-9]*)([KMGTPE]i|[kMGTPE]|e[0-9]+)?$";

/// `test` is the CEL test for a string. A rule has an error message, which a `pattern` lacks.
fn size_schema_with(test: &str) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "maxLength": 32,
        "x-kubernetes-validations": [{
            // Kubernetes 1.30 estimates the cost of `==` between types as that of long strings.
            "rule": format!("type(self) in [int] ? self >= 1 : {test}"),
            "message": NO_SIZE,
        }],
    })
}

fn size_schema(_: &mut SchemaGenerator) -> Schema {
    size_schema_with(&format!("self.matches('{SIZE_PATTERN}')"))
}

/// The schema of a size in a long list, where Kubernetes 1.30 finds `matches` too costly because it
/// cannot bound an int-or-string. The pattern validates, and the rule explains the usual mistakes.
pub(super) fn listed_size_schema(_: &mut SchemaGenerator) -> Schema {
    let endings = ["B", "b", "K", "m", "g", "ki", "mi", "gi", " Ki", " Mi", " Gi", " M", " G"];
    let mut schema =
        size_schema_with(&endings.map(|end| format!("!self.endsWith('{end}')")).join(" && "));
    schema.insert("pattern".to_owned(), SIZE_PATTERN.into());
    schema.insert("nullable".to_owned(), true.into());
    schema
}

/// Formats a size coarsely, so that a status which shows it seldom changes.
pub fn rounded_size(bytes: u64) -> String {
    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;
    match bytes {
        ..MIB => format!("{} KiB", bytes.div_ceil(1024)),
        MIB..GIB => format!("{} MiB", (bytes + MIB / 2) / MIB),
        GIB.. => format!("{:.1} GiB", bytes as f64 / GIB as f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations() {
        for (text, millis) in
            [("90s", 90_000), ("1h30m", 5_400_000), ("1.5s", 1500), ("250ms", 250), ("0", 0)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "5", "-1s", "1d", "99999999999999999999h", "9000000h"] {
            assert!(parse_duration(text).unwrap_err().contains("1h30m"), "{text}");
        }
    }

    #[test]
    fn reads_sizes() {
        let bytes = |text: &str| Size::Quantity(text.into()).bytes();
        assert_eq!(bytes("10Gi"), Ok(10 << 30));
        assert_eq!(bytes("1.5Ki"), Ok(1536));
        assert_eq!(bytes("2k"), Ok(2000));
        assert_eq!(bytes("1e3"), Ok(1000));
        assert_eq!(Size::Bytes(7).bytes(), Ok(7));
        for text in ["", "0", "-1", "1GB", "NaN", "inf", "99Ei"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rounds_sizes() {
        assert_eq!(rounded_size(20_480), "20 KiB");
        assert_eq!(rounded_size(25_000_000), "24 MiB");
        assert_eq!(rounded_size(3 << 29), "1.5 GiB");
    }
}
