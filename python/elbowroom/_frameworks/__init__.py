"""One adapter for each training framework."""
