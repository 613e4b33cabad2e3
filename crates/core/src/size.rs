//! Sizes as people write and read them.

use std::{fmt, str::FromStr};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
const ZERO: &str = "it is zero";

/// An amount of memory, which may depend on the device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl Size {
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a size: {cause}. Write one like 8GiB, 7.5G, 6000MB or 80%")]
pub struct SizeError {
    text: String,
    cause: &'static str,
}

impl SizeError {
    pub fn is_zero(&self) -> bool {
        self.cause == ZERO
    }
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let refuse = |cause| Err(SizeError { text: text.to_owned(), cause });
        let plain = text.split_whitespace().collect::<String>().to_lowercase();
        if plain.starts_with('-') {
            return refuse("it is negative");
        }
        if plain.contains(',') {
            return refuse("a comma could mark decimals or thousands");
        }
        let (digits, unit) =
            plain.split_at(plain.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(plain.len()));
        let Ok(number) = digits.parse::<f64>() else { return refuse("it does not start with a number") };
        if number == 0.0 {
            return refuse(ZERO);
        }
        if unit == "%" {
            return if number > 100.0 { refuse("it is over 100%") } else { Ok(Self::Percent(number)) };
        }
        let Some(scale) = scale(unit) else { return refuse("its unit is unknown") };
        match (number * scale).round() {
            bytes if bytes >= (1u64 << 62) as f64 => refuse("it is too large"),
            bytes if bytes < 1.0 || (scale == 1.0 && number.fract() != 0.0) => refuse("it splits a byte"),
            bytes => Ok(Self::Bytes(bytes as u64)),
        }
    }
}

fn scale(unit: &str) -> Option<f64> {
    if matches!(unit, "" | "b" | "bytes") {
        return Some(1.0);
    }
    let power = "kmgtp".find(unit.chars().next()?)? as i32 + 1;
    match &unit[1..] {
        "" | "i" | "ib" => Some(1024f64.powi(power)),
        "b" => Some(1000f64.powi(power)),
        _ => None,
    }
}

/// Prints exactly, so that parsing gives the same size back.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{bytes}"),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// Prints a byte count for people.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0 {
            bytes if bytes >= GIB => format!("{:.2} GiB", bytes as f64 / GIB as f64),
            bytes if bytes >= MIB / 10 => format!("{:.1} MiB", bytes as f64 / MIB as f64),
            bytes => format!("{bytes} bytes"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        let cases = [
            ("8GB", 8_000_000_000),
            ("8 GiB", 8 * GIB),
            ("8g", 8 * GIB),
            ("7.5G", 15 * GIB / 2),
            (" 6000\u{a0}mb ", 6_000_000_000),
            ("4096", 4096),
            ("80 %", 800),
        ];
        for (text, bytes) in cases {
            let size: Size = text.parse().unwrap();
            assert_eq!(size.of(1000), bytes, "{text}");
            assert_eq!(size.to_string().parse(), Ok(size));
        }
    }

    #[test]
    fn nonsense_is_refused_with_its_cause_and_an_example() {
        let cases = [
            ("", "number"),
            ("lots", "number"),
            ("1.2.3G", "number"),
            ("-1G", "negative"),
            ("0", "zero"),
            ("0.8", "splits a byte"),
            ("7,5G", "comma"),
            ("8 gigs", "unit"),
            ("8é", "unit"),
            ("101%", "over 100%"),
            ("99999999999999T", "too large"),
        ];
        for (text, cause) in cases {
            let message = text.parse::<Size>().unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("8GiB"), "{message}");
        }
    }

    #[test]
    fn bytes_print_in_binary_units() {
        let printed = [512, 3 * MIB / 2, 5 * GIB / 4].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["512 bytes", "1.5 MiB", "1.25 GiB"]);
    }
}
