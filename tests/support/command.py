"""Runs the real `handoff-gate` command in a child process."""

import os
import subprocess
import sys
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("handoff-gate"))


def handoff_gate(*args, cwd=None, env=None):
    return subprocess.run(
        [COMMAND, *map(str, args)], cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
    )
