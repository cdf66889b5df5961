//! Protobuf's JSON mapping: 64-bit numbers are strings, bytes are base64, and enums are names.
//!
//! Input is as lenient as etcd's: a number may be a string, and `null` means the default.

use base64::Engine;
use base64::alphabet::{STANDARD, URL_SAFE};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// A field whose JSON is not serde's own.
pub trait Field: Sized + Default {
    fn write(&self) -> impl Serialize;
    fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error>;
}

pub fn serialize<S: Serializer>(value: &impl Field, output: S) -> Result<S::Ok, S::Error> {
    value.write().serialize(output)
}

pub fn deserialize<'de, D: Deserializer<'de>, T: Field>(input: D) -> Result<T, D::Error> {
    Ok(or_default::<_, Wrapped<T>>(input)?.0)
}

#[derive(Default)]
struct Wrapped<T>(T);

impl<'de, T: Field> Deserialize<'de> for Wrapped<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        T::read(input).map(Self)
    }
}

/// A string or a whole number, as text.
struct Scalar;

impl serde::de::Visitor<'_> for Scalar {
    type Value = String;

    fn expecting(&self, output: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        output.write_str("a string or a whole number")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    /// Lua and JavaScript have no other numbers.
    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

macro_rules! number {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn write(&self) -> impl Serialize {
                self.to_string()
            }

            fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                input.deserialize_any(Scalar)?.parse().map_err(D::Error::custom)
            }
        }
    )*};
}
number!(i64, u64);

impl Field for Bytes {
    fn write(&self) -> impl Serialize {
        base64::prelude::BASE64_STANDARD.encode(self)
    }

    fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true);
        const ENGINES: [GeneralPurpose; 2] =
            [GeneralPurpose::new(&STANDARD, LENIENT), GeneralPurpose::new(&URL_SAFE, LENIENT)];
        let mut text = String::deserialize(input)?;
        // The `base64` command wraps its lines.
        text.retain(|it| it != '\n' && it != '\r');
        let engine = &ENGINES[usize::from(text.contains(['-', '_']))];
        engine.decode(text).map(Self::from).map_err(|_| D::Error::custom("invalid base64"))
    }
}

impl<T: Field> Field for Vec<T> {
    fn write(&self) -> impl Serialize {
        self.iter().map(Field::write).collect::<Vec<_>>()
    }

    fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Vec::<Wrapped<T>>::deserialize(input)?.into_iter().map(|it| it.0).collect())
    }
}

/// Names the values of an enum, from 0 on.
pub trait Names: Default {
    const NAMES: &[&str];
}

#[derive(Default)]
pub struct Named<N>(i32, N);

impl<N: Names> Field for Named<N> {
    fn write(&self) -> impl Serialize {
        let name = usize::try_from(self.0).ok().and_then(|index| N::NAMES.get(index));
        name.map_or(self.0.into(), |name| serde_json::Value::from(*name))
    }

    fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = input.deserialize_any(Scalar)?;
        let named = N::NAMES.iter().position(|name| *name == text).map(|index| index as i32);
        let value = named.or_else(|| text.parse().ok());
        Ok(Self(value.ok_or_else(|| D::Error::custom("unknown enum value"))?, N::default()))
    }
}

impl<N: Names> Named<N> {
    pub fn serialize<S: Serializer>(value: &i32, output: S) -> Result<S::Ok, S::Error> {
        serialize(&Self(*value, N::default()), output)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
        Ok(deserialize::<_, Self>(input)?.0)
    }

    pub fn serialize_all<S: Serializer>(values: &[i32], output: S) -> Result<S::Ok, S::Error> {
        serialize(&Vec::from_iter(values.iter().map(|it| Self(*it, N::default()))), output)
    }

    pub fn deserialize_all<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i32>, D::Error> {
        Ok(deserialize::<_, Vec<Self>>(input)?.into_iter().map(|it| it.0).collect())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::wire::*;

    #[test]
    fn every_spelling_that_etcd_takes_means_the_same() {
        let read = |value| serde_json::from_value::<RangeRequest>(value).unwrap();
        let clean =
            json!({"key": "+/8=", "range_end": "AA==", "limit": "5", "sort_order": "DESCEND"});
        let loose = json!({"key": "-_\n8", "rangeEnd": "AA", "limit": 5.0, "sortOrder": 2, "revision": null, "more": 1});
        assert_eq!(read(loose), read(clean.clone()));
        assert_eq!(json!(read(clean.clone())), clean);
        for bad in [json!({"key": "a b"}), json!({"limit": 1.5}), json!({"sort_order": "UP"})] {
            assert!(serde_json::from_value::<RangeRequest>(bad).is_err());
        }
    }
}
