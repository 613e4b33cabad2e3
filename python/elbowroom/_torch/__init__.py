"""Code that reads torch's objects, or that torch calls through its supported hooks. Patches are in `_patches`."""
