//! Users' names. They come from the C library, since a cluster's users are seldom in `/etc/passwd`.

use std::{ffi::CStr, mem::MaybeUninit, ptr};

pub fn user_name(uid: u32) -> Option<String> {
    let (mut entry, mut strings, mut found) = (MaybeUninit::uninit(), vec![0; 16 << 10], ptr::null_mut());
    // SAFETY: the pointers are to locals of the stated sizes. `found` is null, or points to `entry`, whose name is
    // a C string in `strings`.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        found.as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned())
    }
}
