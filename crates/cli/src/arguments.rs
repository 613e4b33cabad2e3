//! Parses command-line values, including a `~` that the shell did not expand and a size that it split at a space.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    str::FromStr,
};

use clap::{
    Arg, Command,
    builder::{PathBufValueParser, PossibleValue, StringValueParser, TypedValueParser},
};
use elbowroom_core::Size;
use elbowroom_runtime::settings::expand_home;

pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(expand_home)
}

/// Parses any `T`, and has a shell offer these words for it.
#[derive(Clone)]
pub struct Offering<T>(&'static [&'static str], fn(&str) -> Result<T, String>);

pub fn offering<T: FromStr<Err = String>>(words: &'static [&'static str]) -> Offering<T> {
    Offering(words, str::parse)
}

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Offering<T> {
    type Value = T;

    fn parse_ref(&self, command: &Command, option: Option<&Arg>, value: &OsStr) -> Result<T, clap::Error> {
        let parse = self.1;
        StringValueParser::new().try_map(move |text| parse(&text)).parse_ref(command, option, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().map(|&word| PossibleValue::new(word))))
    }
}

/// Makes one word of the size in `--budget 8 GiB`, which would otherwise be 8 bytes and a script named GiB.
pub fn join_units(top: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let Some(command) = words.first().and_then(|name| top.find_subcommand(name)) else { return words };
    let has_a_program = command.get_arguments().any(Arg::is_trailing_var_arg_set);
    let mut at = 1;
    while let Some(word) = words.get(at).map(|word| word.to_string_lossy().into_owned()) {
        // From the program on, the words are the user's.
        if word == "--" || has_a_program && (word.starts_with("-m") || !word.starts_with('-')) {
            break;
        }
        let name = word.strip_prefix("--").and_then(|rest| rest.split('=').next());
        let option = command.get_arguments().find(|option| name.is_some() && option.get_long() == name);
        if let Some(option) = option.filter(|option| option.get_action().takes_values()) {
            at += usize::from(!word.contains('='));
            let takes_a_size = option.get_value_names().into_iter().flatten().any(|name| name.ends_with("SIZE"));
            if takes_a_size && words.get(at + 1).is_some_and(|next| is_a_unit(next)) {
                let unit = words.remove(at + 1);
                words[at].push(unit);
            }
        }
        at += 1;
    }
    words
}

fn is_a_unit(word: &OsStr) -> bool {
    let letters = word.to_str().filter(|text| text.starts_with(|c: char| c.is_alphabetic() || c == '%'));
    letters.is_some_and(|text| format!("1{text}").parse::<Size>().is_ok()) && !Path::new(word).is_file()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Arguments;

    #[test]
    fn a_unit_joins_its_number_only_in_our_own_options() {
        for (line, expected) in [
            ("run --budget 8 GiB a.py", "run --budget 8GiB a.py"),
            (
                "run -q --record b --spill=6000 MB --budget 80 % -m g",
                "run -q --record b --spill=6000MB --budget 80% -m g",
            ),
            ("replay a.csv --budget 12 GB", "replay a.csv --budget 12GB"),
            ("run --budget 4096 a.py --budget 8 GiB", ""),
            ("run -m a --budget 8 GiB", ""),
            ("run --budget 4096 -- g --budget 8 GiB", ""),
            ("run --record 8 g", ""),
            ("run --budget", ""),
        ] {
            let joined = join_units(&Arguments::command(), line.split(' ').map(Into::into).collect());
            assert_eq!(joined.join(OsStr::new(" ")), if expected.is_empty() { line } else { expected });
        }
    }
}
