"""Writes checkpoints atomically: after any failure, the path holds the old checkpoint or the new one."""
