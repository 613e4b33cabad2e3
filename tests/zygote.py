"""Imports torch once, and forks a process for each script that it is sent. Importing is most of a short test's time."""

import atexit
import gc
import json
import os
import signal
import sys
import types

has_succeeded = False


# Before the imports, so that their exit handlers run first, as do the script's.
@atexit.register
def skip_teardown():
    """Taking torch apart costs over a second, and most scripts take less."""
    if has_succeeded and "TEST_TEARDOWN" not in os.environ:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


import pytest  # noqa: E402, F401
import torch  # noqa: E402
import torch._dynamo  # noqa: E402

# Collecting among torch's own objects would also copy their pages in every child.
gc.freeze()


def serve():
    """Returns only in a child."""
    for line in sys.stdin:
        job = json.loads(line)
        if (child := os.fork()) == 0:
            return job
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(round(job["timeout"]))
        status = os.waitpid(child, 0)[1]
        signal.alarm(0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    os._exit(0)


def become(job):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    os.chdir(job["directory"])
    os.environ.clear()
    os.environ.update(job["environment"])
    if "TEST_TEARDOWN" in os.environ:
        gc.unfreeze()
    for descriptor, name in enumerate([os.devnull, ".stdout", ".stderr"]):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC), descriptor)
    script = os.path.abspath(job["script"])
    sys.argv, sys.path[0] = [job["script"]], job["directory"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    if "ELBOWROOM" in os.environ:
        torch._import_device_backends()
    with open(script) as file:
        return compile(file.read(), script, "exec"), vars(main)


exec(*become(serve()))
has_succeeded = True
