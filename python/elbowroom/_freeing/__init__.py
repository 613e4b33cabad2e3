"""`purge`, `destroy` and `reclaim`: the functions that free memory on request."""
