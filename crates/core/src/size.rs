//! Sizes as people write and read them.

use std::{fmt, str::FromStr};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// Smaller blocks are not worth streaming.
pub const SMALLEST_WEIGHT: u64 = MIB / 4;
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
        // A magic, and a file of environment variables, pass quotes on.
        let bare = text.trim().trim_matches(['"', '\'']);
        let plain = bare.split_whitespace().collect::<String>().to_lowercase();
        if plain.starts_with(['-', '−']) {
            return refuse("it is negative");
        }
        if plain.contains(',') {
            return refuse("a comma could mark decimals or thousands");
        }
        if has_two_numbers(bare) {
            return refuse("it has two numbers");
        }
        // No unit has a digit, so an exponent stays with the number.
        let (digits, unit) = plain.split_at(plain.trim_end_matches(|c: char| !c.is_ascii_digit() && c != '.').len());
        let Ok(number) = digits.parse::<f64>() else { return refuse("it is not a number and a unit") };
        if number == 0.0 {
            return refuse(ZERO);
        }
        if unit == "%" {
            return if number > 100.0 { refuse("it is over 100%") } else { Ok(Self::Percent(number)) };
        }
        let Some(scale) = scale(unit) else { return refuse("its unit is unknown") };
        // A computed size such as `0.8 * total` has a fraction too, but 7.5 or 0.8 lacks its unit.
        let lacks_unit = scale == 1.0 && number.fract() != 0.0 && number < MIB as f64;
        match (number * scale).round() {
            bytes if bytes >= (1u64 << 62) as f64 => refuse("it is too large"),
            bytes if bytes < 1.0 || lacks_unit => refuse("it splits a byte"),
            bytes => Ok(Self::Bytes(bytes as u64)),
        }
    }
}

/// A size that has room for at least one page.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget(pub Size);

impl Budget {
    /// The smallest page of any device.
    const SMALLEST: u64 = 2 * MIB;

    /// Refuses a percentage that comes to less than a page of a device with `total` bytes.
    pub fn check_share(self, total: u64) -> Result<(), String> {
        match self.0.of(total) {
            Self::SMALLEST.. => Ok(()),
            bytes => Err(Self::too_small(&self.0.to_string(), bytes, "Write a larger share, such as 80%")),
        }
    }

    fn too_small(text: &str, bytes: u64, remedy: &str) -> String {
        format!("{text:?} is {bytes} bytes, which is less than one page of {}. {remedy}", Bytes(Self::SMALLEST))
    }
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Size>().map_err(|error| error.to_string())? {
            Size::Bytes(bytes @ ..Self::SMALLEST) => {
                let remedy = match bytes {
                    _ if text.trim_end_matches(['"', '\'', ' ']).ends_with(char::is_alphabetic) => {
                        "Write a larger size or unit, such as 8GiB".into()
                    }
                    ..1000 => format!("Add a unit, as in {bytes}GiB"),
                    _ => format!("Add a unit, as in {bytes}MiB"),
                };
                Err(Self::too_small(text, bytes, &remedy))
            }
            size => Ok(Self(size)),
        }
    }
}

/// Within a number, a space may only set thousands apart.
fn has_two_numbers(text: &str) -> bool {
    let digits = |word: &str| word.bytes().take_while(u8::is_ascii_digit).count();
    text.split_whitespace().skip(1).any(|word| ![0, 3].contains(&digits(word)))
}

fn scale(unit: &str) -> Option<f64> {
    if matches!(unit, "" | "b" | "byte" | "bytes") {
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
            ("6 000 MB", 6_000_000_000),
            ("'8 GiB'", 8 * GIB),
            ("4096", 4096),
            ("8e9", 8_000_000_000),
            ("1e+16", 10_000_000_000_000_000),
            ("8000000000.0", 8_000_000_000),
            ("6871947673.6", 6_871_947_674),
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
            ("inf", "number"),
            ("nan", "number"),
            ("8G 4G", "two numbers"),
            ("1 2G", "two numbers"),
            ("-1G", "negative"),
            ("7.5", "splits a byte"),
            ("1e999", "too large"),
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
    fn noise_is_refused_or_gives_a_size_that_prints_back() {
        let pieces: Vec<_> = "0|1|75|000|99999999999|.|e|-|+| |\u{a0}|'|%|,|k|G|i|B|é|İ".split('|').collect();
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..50_000 {
            let text: String = (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let Ok(size) = text.parse::<Size>() else { continue };
            assert_eq!(size.to_string().parse(), Ok(size), "{text}");
            assert!(size != Size::Bytes(0) && size.of(1 << 40) < 1 << 62, "{text}");
            accepted += 1;
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn a_budget_needs_room_for_one_page() {
        let cases = [("8", "unit, as in 8GiB"), ("8.0", "8GiB"), ("6000", "as in 6000MiB"), ("2MB", "larger size")];
        for (text, remedy) in cases {
            let message = text.parse::<Budget>().unwrap_err();
            assert!(message.contains("one page of 2.0 MiB") && message.contains(remedy), "{message}");
        }
        assert_eq!("2MiB".parse(), Ok(Budget(Size::Bytes(2 * MIB))));
        let share: Budget = "0.1%".parse().unwrap();
        assert!(share.check_share(GIB).is_err() && share.check_share(2 * GIB).is_ok());
    }

    #[test]
    fn bytes_print_in_binary_units() {
        let printed = [512, 3 * MIB / 2, 5 * GIB / 4].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(printed, ["512 bytes", "1.5 MiB", "1.25 GiB"]);
    }
}
