//! Why a command failed.

pub struct CommandError {
    /// The exit code.
    pub code: i32,
    pub message: String,
}

impl CommandError {
    pub fn bad_input(message: String) -> Self {
        Self { code: 2, message }
    }
}
