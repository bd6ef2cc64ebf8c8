"""Every test run has its own disk cache, and seeded property tests."""

import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from qiln.native.cpu.loader import runtime

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["QILN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_buffer_leaks(private_cache):
    """A program that returns normally has released or handed over every buffer."""
    before = runtime().state.leaked
    yield
    assert runtime().state.leaked == before


@pytest.fixture
def script(tmp_path):
    """Runs text as the `__main__` of a new process, and gives what it prints."""

    def run(text, *args):
        (path := tmp_path / "script.py").write_text(textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, path, *args], capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
