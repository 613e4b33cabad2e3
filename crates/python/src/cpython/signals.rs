//! The command's signals. They are set here because importing `signal` adds a tenth to its start.

/// Python's handlers cannot interrupt Rust, and what Python ignores would stay ignored in the user's program.
pub fn undo_pythons_handling() {
    // SAFETY: no handler of ours is installed.
    unsafe {
        // A shell's background job starts with Ctrl-C ignored, which Python leaves alone.
        if libc::signal(libc::SIGINT, libc::SIG_DFL) == libc::SIG_IGN {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
        libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
    }
}
