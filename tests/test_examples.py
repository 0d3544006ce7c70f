import re
import sys

from support.processes import ROOT, run


def test_the_demo_shares_one_executor_each_primitive_and_the_weights():
    done = run(sys.executable, ROOT / "examples/digits.py")
    assert done.returncode == 0, done.stderr
    assert "1 opened" in done.stdout
    assert "6 distinct, 6 built" in done.stdout
    assert re.search(r"by 1 client, ([\d,]+) bytes in the container, \1 bytes on the", done.stdout)


def test_the_generated_stubs_are_enough(address):
    done = run(sys.executable, "-X", "importtime", ROOT / "examples/stubs_only.py", address)
    assert done.stdout.endswith("CPU:0 [2, 2] (7.0, 10.0, 15.0, 22.0)\n")
    assert "deviced.common" not in done.stderr
