"""Which interpreter runs a backend, and building one with uv."""

import importlib.util
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs
import uv

from opcov import backends
from opcov.errors import OpcovError, suggestion
from opcov.formats.files import prepare_folder

PYTHON = "3.11"
# The version sets that opcov is tested on. No two can share an environment.
RECIPES = {
    "torchax": "torch==2.9.0 torchvision==0.24.0 torchax==0.0.13 jax==0.10.2 flax==0.12.8",
    "torch_xla2": (
        "torch==2.5.1 torchvision==0.20.1 torch-xla2==0.0.1.dev202412041639 jax==0.4.35 "
        "jaxlib==0.4.35 numpy<2.2"
    ),
    "torch_xla": "torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0 numpy",
}
# Written last, so that an environment without it was never finished.
_STAMP = "opcov-recipe.txt"


@dataclass(frozen=True)
class BackendSpec:
    # As the user wrote it, which tells two builds of one backend apart.
    label: str
    name: str
    adapter: str
    # Empty when each node of a cluster finds its own.
    python: str
    text: str = ""

    def environment(self) -> dict[str, str]:
        """Variables to add to the user's own."""
        if self.name != "torch_xla":
            return {}
        # torch_xla links against libpython, which a statically linked interpreter does not load.
        script = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
        found = subprocess.run([self.python, "-c", script], capture_output=True, text=True)
        folders = [os.environ.get("LD_LIBRARY_PATH", ""), found.stdout.strip()]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def resolve_backends(texts: list[str], remote: bool = False) -> list[BackendSpec]:
    specs = [resolve_backend(text, remote) for text in dict.fromkeys(texts or [backends.DEFAULT])]
    names = [spec.name for spec in specs]
    return [
        replace(spec, label=spec.name) if names.count(spec.name) == 1 else spec for spec in specs
    ]


def resolve_backend(text: str, remote: bool = False) -> BackendSpec:
    name, at, python = text.partition("@")
    known = backends.adapters()
    if remote:
        return BackendSpec(text, name, "", "", text)
    is_device = name.startswith(backends.DEVICE_PREFIX)
    if not is_device and name not in known:
        hint = suggestion(name, [*known, "device:cpu", "device:cuda"])
        raise OpcovError(f"Unknown backend {name!r}.{hint} See `opcov backends`.")
    interpreter = find_python(python, "@") if at else find_interpreter(name)
    if interpreter is None:
        raise OpcovError(f"{name} is not installed. Run `opcov env create {name}`.")
    return BackendSpec(
        text, name, backends.DEVICE_ADAPTER if is_device else known[name], interpreter, text
    )


def find_python(text: str, option: str) -> str:
    found = shutil.which(os.path.expanduser(text))
    if found is None:
        raise OpcovError(
            f"{text!r} is not a Python interpreter. Give the path of one after {option}."
        )
    # Resolving the link would leave its virtual environment.
    return os.path.abspath(found)


def find_interpreter(name: str) -> str | None:
    if name not in RECIPES or _is_importable(name):
        return sys.executable
    folder = environment_folder(name)
    python = folder / "bin" / "python"
    return str(python) if (folder / _STAMP).exists() and python.exists() else None


def _is_importable(name: str) -> bool:
    # A mere folder of that name, such as a checkout's root, counts as a namespace package.
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None


def environment_folder(name: str) -> Path:
    root = os.environ.get("OPCOV_ENV_DIR") or platformdirs.user_data_path("opcov") / "envs"
    return Path(root).absolute() / name


def create_environment(name: str) -> Path:
    """Build the backend's environment unless it is up to date, and return its interpreter."""
    if name not in RECIPES:
        raise OpcovError(
            f"No recipe for {name!r}.{suggestion(name, RECIPES)} There are {', '.join(RECIPES)}."
        )
    folder = environment_folder(name)
    python, stamp = folder / "bin" / "python", folder / _STAMP
    if python.exists() and stamp.exists() and stamp.read_text() == RECIPES[name]:
        return python
    prepare_folder(folder.parent, "Set OPCOV_ENV_DIR to another.")
    stamp.unlink(missing_ok=True)
    is_suitable = "{}.{}".format(*sys.version_info) == PYTHON
    _uv(
        name,
        "venv",
        "--allow-existing",
        "--python",
        sys.executable if is_suitable else PYTHON,
        str(folder),
    )
    _uv(
        name,
        "pip",
        "install",
        "--compile-bytecode",
        "--python",
        str(python),
        *RECIPES[name].split(),
    )
    stamp.write_text(RECIPES[name])
    return python


def _uv(name: str, *arguments: str) -> None:
    if subprocess.run([uv.find_uv_bin(), *arguments], stdout=sys.stderr).returncode:
        raise OpcovError(f"uv could not build the {name} environment. Its reason is above.")
