//! Reads JSON as `serde_json` does, except that no number changes.
//!
//! `serde_json` turns every fraction into an `f64`. Its feature that avoids this would change how the
//! app parses its own JSON. So this hands `serde_json` one value at a time, and reads the numbers
//! itself from their text.

use std::fmt;

use serde::de::{
    self, Deserialize, DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};
use serde_json::de::StrRead;
use serde_json::value::RawValue;
use serde_json::{Error, Number, Value};

use super::{MOST_LEVELS, misfit, too_deep};

/// The most numbers that one value is read again for; see [`Context::floats`].
const MOST_RETRIES: usize = 100;

/// Reads one valid JSON value, with no space around it. An error names the field and the types.
pub fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    T::deserialize(Exact::new(text, &[])).or_else(|_| read_again(text))
}

/// The slow way, which keeps track of the field that it is in.
#[cold]
fn read_again<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let mut floats = Vec::new();
    loop {
        let error = match serde_path_to_error::deserialize(Exact::new(text, &floats)) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let message = misfit::message(error.inner());
        match misfit::string_for_float(&message).map(str::to_owned) {
            Some(found) if floats.len() < MOST_RETRIES && !floats.contains(&found) => {
                floats.push(found);
            }
            _ => {
                let whole = Value::deserialize(Exact::new(text, &[]));
                let why = match whole {
                    Ok(_) if is_ours::<T>() => {
                        misfit::explain(&message, error.path(), &Value::Null)
                    }
                    Ok(whole) => misfit::explain(&message, error.path(), &whole),
                    Err(unreadable) => misfit::message(&unreadable),
                };
                return Err(de::Error::custom(why));
            }
        }
    }
}

/// The library's own types quote only what is no secret, such as a cron expression.
fn is_ours<T>() -> bool {
    std::any::type_name::<T>().trim_start_matches("core::option::Option<").starts_with("pgfleet::")
}

/// As [`from_str`], for text that may not be UTF-8, as from a database in `SQL_ASCII`.
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    from_str(str::from_utf8(bytes).map_err(de::Error::custom)?)
}

/// One JSON value.
#[derive(Clone, Copy)]
struct Exact<'de> {
    text: &'de str,
    context: Context<'de>,
}

#[derive(Clone, Copy)]
struct Context<'de> {
    levels_left: u8,
    /// The values to give as floats where they would be strings. serde reads the fields of a tagged
    /// enum or a flattened struct before it knows their types, so only its error shows that a long
    /// number or a NaN was meant for a float.
    floats: &'de [String],
}

impl<'de> Exact<'de> {
    fn new(text: &'de str, floats: &'de [String]) -> Self {
        Self { text, context: Context { levels_left: MOST_LEVELS, floats } }
    }

    fn is_wanted_as_float(self) -> bool {
        self.context.floats.iter().any(|float| float == self.text.trim_matches('"'))
    }

    fn is_number(self) -> bool {
        self.text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
    }

    fn plain(self) -> serde_json::Deserializer<StrRead<'de>> {
        serde_json::Deserializer::from_str(self.text)
    }

    /// Makes a visitor get the values inside this one as `Exact` too.
    fn nest<V>(self, visitor: V) -> Result<Nested<'de, V>, Error> {
        let levels_left = self.context.levels_left.checked_sub(1);
        let levels_left = levels_left.ok_or_else(|| de::Error::custom(too_deep()))?;
        Ok(Nested { inner: visitor, context: Context { levels_left, ..self.context } })
    }

    /// The nearest float. Postgres writes those that JSON lacks as strings.
    fn float<F: std::str::FromStr + Into<f64> + Copy>(self) -> Result<Option<F>, Error> {
        if matches!(self.text, r#""NaN""# | r#""Infinity""# | r#""-Infinity""#) {
            return Ok(self.text.trim_matches('"').parse().ok());
        }
        match self.text.parse::<F>() {
            Ok(nearest) if nearest.into().is_infinite() => {
                Err(de::Error::custom("a number is too large for a float; read it into a String"))
            }
            parsed => Ok(parsed.ok()),
        }
    }
}

/// The `f64` that a `Value` would write as this same number, if there is one.
fn unchanged_as_f64(text: &str) -> Option<f64> {
    let nearest = text.parse().ok()?;
    let written = Number::from_f64(nearest)?.to_string();
    (written == text || significant(&written)? == significant(text)?).then_some(nearest)
}

/// A number's digits without the zeros at either end, and the power of ten of the first.
fn significant(text: &str) -> Option<(String, i64)> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let mantissa = mantissa.trim_start_matches('-');
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let Some(first) = digits.find(|digit| digit != '0') else { return Some((String::new(), 0)) };
    let power = exponent.parse::<i64>().ok()?.checked_add(whole.len() as i64 - first as i64)?;
    Some((digits.trim_matches('0').to_owned(), power))
}

/// Decimal types ask for "any value", just as `Value` does, so only their name tells them apart.
/// Given an `f64`, they would lose trailing zeros or gain the digits of its binary fraction.
fn is_decimal<T>() -> bool {
    std::any::type_name::<T>().ends_with("Decimal")
}

/// Leaves these methods to `serde_json`, which reads them exactly.
macro_rules! plain {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.plain().$method(visitor)
        }
    )*};
}

/// Leaves these methods to `serde_json`, except for the values inside.
macro_rules! nested {
    ($($method:ident($($argument:ident: $of_type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $of_type,)* visitor: V) -> Result<V::Value, Error> {
            self.plain().$method($($argument,)* self.nest(visitor)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Exact<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.text.starts_with(['[', '{']) {
            self.plain().deserialize_any(self.nest(visitor)?)
        } else if self.is_wanted_as_float()
            && let Some(float) = self.float()?
        {
            visitor.visit_f64(float)
        } else if !self.is_number() {
            self.plain().deserialize_any(visitor)
        } else if let Ok(integer) = self.text.parse() {
            visitor.visit_u64(integer)
        } else if let Ok(integer @ ..0) = self.text.parse() {
            visitor.visit_i64(integer)
        } else {
            match unchanged_as_f64(self.text) {
                Some(float) if !is_decimal::<V::Value>() => visitor.visit_f64(float),
                _ => visitor.visit_borrowed_str(self.text),
            }
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.float()? {
            Some(float) => visitor.visit_f32(float),
            None => self.plain().deserialize_f32(visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.float()? {
            Some(float) => visitor.visit_f64(float),
            None => self.plain().deserialize_f64(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_number() {
            return visitor.visit_borrowed_str(self.text);
        }
        self.plain().deserialize_str(visitor)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.text == "null" { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // This is how a `RawValue` asks for its text.
        if name.starts_with("$serde_json") {
            return self.plain().deserialize_newtype_struct(name, visitor);
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    plain! {
        deserialize_bool deserialize_char deserialize_unit deserialize_identifier
        deserialize_bytes deserialize_byte_buf
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    }

    nested! {
        deserialize_seq()
        deserialize_map()
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

/// Wraps each of serde's go-betweens on the way down to the next value, which is then `Exact`.
struct Nested<'de, T> {
    inner: T,
    context: Context<'de>,
}

impl<'de, T> Nested<'de, T> {
    fn wrap<U>(&self, inner: U) -> Nested<'de, U> {
        Nested { inner, context: self.context }
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Nested<'de, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, plain: D) -> Result<S::Value, D::Error> {
        let text = <&RawValue>::deserialize(plain)?.get();
        self.inner
            .deserialize(Exact { text, context: self.context })
            .map_err(|error| de::Error::custom(misfit::message(&error)))
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Nested<'de, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        let items = self.wrap(items);
        self.inner.visit_seq(items)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        let entries = self.wrap(entries);
        self.inner.visit_map(entries)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, variant: A) -> Result<V::Value, A::Error> {
        let variant = self.wrap(variant);
        self.inner.visit_enum(variant)
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Nested<'de, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.wrap(seed))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Nested<'de, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.wrap(seed))
    }
}

impl<'de, A: EnumAccess<'de>> EnumAccess<'de> for Nested<'de, A> {
    type Error = A::Error;
    type Variant = Nested<'de, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, inner) = self.inner.variant_seed(seed)?;
        Ok((name, Nested { inner, context: self.context }))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Nested<'de, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        let seed = self.wrap(seed);
        self.inner.newtype_variant_seed(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, A::Error> {
        let visitor = self.wrap(visitor);
        self.inner.tuple_variant(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        let visitor = self.wrap(visitor);
        self.inner.struct_variant(fields, visitor)
    }
}
