"""One adapter for each framework. It holds all that elbowroom knows about that framework.

An adapter imports its framework only after the program has. To support a new trainer, subclass `base.Trainer` and add
the class to `detection.py`. Its callback goes in a public module, and uses `epoch_monitor.py`.
"""
