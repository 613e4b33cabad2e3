"""The adapter for Transformers. Its callback is the public module `elbowroom.transformers`."""
