"""Checks that a checkpoint fits a model or an optimizer, and then copies it in."""
