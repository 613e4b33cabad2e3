"""Opens and checks checkpoint files. It never runs code from a file."""
