"""The adapter for fastai. Its callback is the public module `elbowroom.fastai`."""
