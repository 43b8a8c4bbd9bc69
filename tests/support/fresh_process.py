"""Runs a script in a Python that has imported and registered nothing yet."""

import os
import subprocess
import sys

from support.doc_samples import ROOT


def python(script, *args, directory=ROOT, **environment):
    """Asserts that it succeeds, and returns what it prints."""
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, args)],
        cwd=directory,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
