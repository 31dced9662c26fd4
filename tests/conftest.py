import importlib.util
import os
import shutil
import socket
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["OPCOV_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def torchax_checkout(tmp_path):
    """A git repository with a copy of the installed torchax."""
    checkout = tmp_path / "checkout"
    (installed,) = importlib.util.find_spec("torchax").submodule_search_locations
    shutil.copytree(installed, checkout / "torchax", ignore=shutil.ignore_patterns("__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "Copy")):
        subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True)
    return checkout
