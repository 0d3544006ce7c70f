"""Runs a program in a network namespace of its own, which has only loopback."""

import os
import shutil
import sys

import pytest

from support.processes import ROOT, run

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"
)


def run_apart(program, **environment):
    """Whatever the program starts ends with it."""
    apart = "unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"
    inside = (
        "sh",
        "-c",
        'ip link set lo up && "$0" "$@"',
        sys.executable,
        ROOT / "tests/support" / program,
    )
    done = run(*apart, *inside, env={"PYTHONPATH": str(ROOT / "tests"), **environment}, timeout=280)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
