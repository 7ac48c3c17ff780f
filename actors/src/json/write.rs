//! Writes JSON as `serde_json` does, except where `jsonb` would give something else back.

use std::io::{self, Write};

use serde::ser::{self, Serialize, Serializer};
use serde_json::Error;
use serde_json::ser::Formatter;

use super::{MOST_LEVELS, too_deep};

/// Writes a value so that [`from_str`](super::from_str) gets it back from a `jsonb` column.
pub fn to_string<T: Serialize + ?Sized>(value: &T) -> Result<String, Error> {
    let mut json = Vec::with_capacity(128);
    let mut output = serde_json::Serializer::with_formatter(&mut json, ForJsonb { levels: 0 });
    KeepNan(value).serialize(&mut output)?;
    String::from_utf8(json).map_err(ser::Error::custom)
}

struct ForJsonb {
    levels: u8,
}

impl ForJsonb {
    fn open<W: Write + ?Sized>(&mut self, output: &mut W, bracket: &[u8]) -> io::Result<()> {
        if self.levels == MOST_LEVELS {
            return Err(io::Error::other(too_deep()));
        }
        self.levels += 1;
        output.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, output: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.levels -= 1;
        output.write_all(bracket)
    }
}

/// `jsonb` would make an integer of `1e16`, but keeps the point in `10000000000000000.0`. It has no
/// negative zero, which the callers drop by adding zero.
fn write_float<W: Write + ?Sized>(output: &mut W, float: impl Serialize) -> io::Result<()> {
    let text = serde_json::to_string(&float)?;
    let large =
        text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse().ok()?)));
    let Some((digits, power)) = large else { return output.write_all(text.as_bytes()) };
    let (first, rest) = digits.split_once('.').unwrap_or((digits, ""));
    let (whole, fraction) = rest.split_at(rest.len().min(power));
    write!(output, "{first}{whole:0<power$}.{fraction:0<1}")
}

impl Formatter for ForJsonb {
    fn write_f32<W: Write + ?Sized>(&mut self, output: &mut W, float: f32) -> io::Result<()> {
        write_float(output, float + 0.0)
    }

    fn write_f64<W: Write + ?Sized>(&mut self, output: &mut W, float: f64) -> io::Result<()> {
        write_float(output, float + 0.0)
    }

    fn begin_array<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.open(output, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.close(output, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.open(output, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, output: &mut W) -> io::Result<()> {
        self.close(output, b"}")
    }
}

/// Writes NaN and the infinities as the strings that Postgres does, where `serde_json` writes `null`.
/// It wraps each of serde's go-betweens on the way down to the floats.
struct KeepNan<T>(T);

fn name_of_non_finite(float: f64) -> Option<&'static str> {
    match float {
        f64::INFINITY => Some("Infinity"),
        f64::NEG_INFINITY => Some("-Infinity"),
        _ => float.is_nan().then_some("NaN"),
    }
}

impl<T: Serialize + ?Sized> Serialize for KeepNan<&T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(KeepNan(output))
    }
}

/// Passes on the methods that are given no further value.
macro_rules! leaves {
    ($($method:ident($($argument:ident: $of_type:ty),*))*) => {$(
        fn $method(self, $($argument: $of_type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

/// Passes on the methods that are given one value, after these arguments.
macro_rules! wrappers {
    ($($method:ident($($argument:ident: $of_type:ty),*))*) => {$(
        fn $method<T: Serialize + ?Sized>(self, $($argument: $of_type,)* value: &T) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument,)* &KeepNan(value))
        }
    )*};
}

/// Passes on the methods that begin a list or an object.
macro_rules! containers {
    ($($method:ident($($argument:ident: $of_type:ty),*) -> $container:ident)*) => {$(
        type $container = KeepNan<S::$container>;

        fn $method(self, $($argument: $of_type),*) -> Result<Self::$container, S::Error> {
            self.0.$method($($argument),*).map(KeepNan)
        }
    )*};
}

type Name = &'static str;

impl<S: Serializer> Serializer for KeepNan<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_f32(self, float: f32) -> Result<S::Ok, S::Error> {
        match name_of_non_finite(float.into()) {
            Some(name) => self.0.serialize_str(name),
            None => self.0.serialize_f32(float),
        }
    }

    fn serialize_f64(self, float: f64) -> Result<S::Ok, S::Error> {
        match name_of_non_finite(float) {
            Some(name) => self.0.serialize_str(name),
            None => self.0.serialize_f64(float),
        }
    }

    leaves! {
        serialize_i8(n: i8) serialize_i16(n: i16) serialize_i32(n: i32) serialize_i64(n: i64)
        serialize_u8(n: u8) serialize_u16(n: u16) serialize_u32(n: u32) serialize_u64(n: u64)
        serialize_i128(n: i128) serialize_u128(n: u128) serialize_bool(flag: bool)
        serialize_char(letter: char) serialize_str(text: &str) serialize_bytes(bytes: &[u8])
        serialize_none() serialize_unit() serialize_unit_struct(name: Name)
        serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    wrappers! {
        serialize_some()
        serialize_newtype_struct(name: Name)
        serialize_newtype_variant(name: Name, index: u32, variant: Name)
    }

    containers! {
        serialize_seq(len: Option<usize>) -> SerializeSeq
        serialize_tuple(len: usize) -> SerializeTuple
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant
        serialize_map(len: Option<usize>) -> SerializeMap
        serialize_struct(name: Name, len: usize) -> SerializeStruct
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant
    }
}

/// Passes on the items of a list or an object.
macro_rules! items {
    ($($container:ident { $($method:ident($($key:ident)?))* })*) => {$(
        impl<S: ser::$container> ser::$container for KeepNan<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), S::Error> {
                self.0.$method($($key,)? &KeepNan(value))
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

items! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(key) }
    SerializeStructVariant { serialize_field(key) }
}
