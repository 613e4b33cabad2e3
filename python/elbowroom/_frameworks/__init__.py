"""One adapter for each framework. It holds all that elbowroom knows about that framework.

An adapter imports its framework only after the program has. To support a new trainer, subclass `base.Trainer` and add
the class to `detection.py`. Its callback uses `epoch_monitor.py`, and goes in a public module that is listed in the
package's `_CALLBACK_MODULES`.
"""
