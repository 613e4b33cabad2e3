"""Nothing is lost and nothing hangs after a fault. docs/faults.md lists them."""
