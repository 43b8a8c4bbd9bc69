"""Runs Python in a process that has imported and registered nothing yet."""

import contextlib
import os
import signal
import subprocess
import sys

from tests.support.doc_samples import ROOT


def _stop_with_its_children(process):
    # SIGTERM comes first, since only torchrun can stop its ranks, which leave the process group.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(timeout=30)


def run_python(*args, directory=ROOT, **environment):
    """Runs `python *args`, and returns the completed process. A variable set to None is unset.

    If the test is interrupted or runs out of time, the process and its children are stopped.
    """
    paths = filter(None, (ROOT, os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **environment}
    with subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=directory,
        env={name: value for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate()
        except BaseException:
            _stop_with_its_children(process)
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def output_of(*args, **options):
    """Asserts that `python *args` succeeds, and returns what it prints."""
    done = run_python(*args, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def python(script, *args, **options):
    """`output_of` for a script that is given as text."""
    return output_of("-c", script, *args, **options)
