"""The code behind `load`, `save` and `export`."""
