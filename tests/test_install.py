"""Both commands work when installed outside the checkout."""

import shutil
import sys
import venv

import pytest

from support.processes import ROOT, run, started

pytestmark = pytest.mark.timeout(600)


def checked(*command, **options):
    done = run(*command, timeout=500, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "deviced"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return copy


def from_wheel(source):
    checked(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source.parent, source)
    return next(source.parent.glob("deviced-*.whl"))


def from_git(source):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        checked("git", *arguments, cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_an_installed_copy_serves(source, short_dir, requirement):
    home = short_dir / "venv"
    venv.create(home)
    python = home / "bin/python"
    checked(sys.executable, "-m", "pip", "--python", python, "install", requirement(source))
    address = f"unix:{short_dir}/s"
    with started(home / "bin/deviced-server", "--listen", address, cwd=short_dir):
        opened = checked(home / "bin/deviced", "executors", "open", "cpu:0", "--address", address)
        assert "device:CPU:0" in opened
        code = f"""if True:
            import deviced
            stream = deviced.connect("{address}").get_executor("cpu:0").create_stream()
            print(deviced.__file__, stream.download(stream.run("rfft", [1, 2])).real)
        """
        printed = checked(python, "-c", code, cwd=short_dir)
    assert printed.startswith(str(home))
    assert printed.endswith("[ 3. -1.]\n")
