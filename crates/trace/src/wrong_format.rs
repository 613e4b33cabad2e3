//! Names the kinds of file that are given by mistake.

use crate::TraceError;

/// The number that `torch.save` pickled first, before it wrote zip archives.
const OLD_CHECKPOINT: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const EXPECTED: &str = "Give a recording, a CSV trace, or a pickle from torch.cuda.memory._dump_snapshot()";
const UNPACK: &str = "Unpack it first; only gzip is read directly";

/// Why a file that starts with `head` cannot be read, if its kind is known.
pub fn refusal(head: &[u8]) -> Option<TraceError> {
    let (kind, remedy) = match head {
        [] => ("empty", EXPECTED),
        [b'P', b'K', 3 | 5, 4 | 6, ..] => {
            ("a zip archive, such as a model checkpoint from torch.save or a workbook", EXPECTED)
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => ("UTF-16 text", "Save it as CSV in UTF-8"),
        [0x80, _, rest @ ..] if rest.starts_with(OLD_CHECKPOINT) => ("a model checkpoint from torch.save", EXPECTED),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => ("a safetensors checkpoint", EXPECTED),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => ("compressed with zstd", UNPACK),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => ("compressed with xz", UNPACK),
        [b'B', b'Z', b'h', ..] => ("compressed with bzip2", UNPACK),
        [0x1f, 0x8b, ..] => ("gzipped twice", UNPACK),
        [b'(', b'd' | b'l', b'p', ..] | [b'}' | b']', b'q', ..] => {
            ("a pickle of protocol 0 or 1", "Write it with protocol 2 or later, as pickle.dump does by default")
        }
        _ => match head.trim_ascii_start() {
            [b'{' | b'[', ..] => ("JSON", EXPECTED),
            [b'<', ..] => ("HTML or XML", EXPECTED),
            _ => return None,
        },
    };
    Some(TraceError::Refused(format!("it is {kind}. {remedy}")))
}
