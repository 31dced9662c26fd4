"""Which interpreter runs a backend, and building one with uv."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs
import uv

from opcov.backends.registry import (
    BUILT_IN,
    CONVERTER_PREFIX,
    DEFAULT_BACKEND,
    DEVICE_PREFIX,
    converter_target,
    describe,
    installed,
)
from opcov.backends.versions import VERSION_SETS
from opcov.errors import OpcovError, suggestion
from opcov.formats.files import find_python, prepare_folder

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
        if not describe(self.name).needs_libpython:
            return {}
        script = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
        found = subprocess.run([self.python, "-c", script], capture_output=True, text=True)
        folders = [os.environ.get("LD_LIBRARY_PATH", ""), found.stdout.strip()]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def resolve_backends(texts: list[str], remote: bool = False) -> list[BackendSpec]:
    specs = [resolve_backend(text, remote) for text in dict.fromkeys(texts or [DEFAULT_BACKEND])]
    names = [spec.name for spec in specs]
    return [
        replace(spec, label=spec.name) if names.count(spec.name) == 1 else spec for spec in specs
    ]


def resolve_backend(text: str, remote: bool = False) -> BackendSpec:
    name, at, python = text.partition("@")
    known = installed()
    is_users = name.startswith(CONVERTER_PREFIX)
    if is_users:
        _require_converter(converter_target(name)[0], remote)
    if remote:
        return BackendSpec(text, name, "", "", text)
    is_device = name.startswith(DEVICE_PREFIX)
    if not (is_device or is_users or name in known):
        hint = suggestion(name, [*known, "device:cpu", "device:cuda"])
        raise OpcovError(f"Unknown backend {name!r}.{hint} See `opcov backends`.")
    interpreter = find_python(python, "@") if at else find_interpreter(name)
    if interpreter is None:
        raise OpcovError(f"{name} is not installed. Run `opcov env create {name}`.")
    return BackendSpec(text, name, known.get(name, describe(name)).adapter, interpreter, text)


def _require_converter(location: str, remote: bool) -> None:
    if remote:
        raise OpcovError("A cluster's nodes may not have your converter. Leave out --scheduler.")
    if location.endswith(".py") and not os.path.isfile(location):
        hint = suggestion(location, map(str, Path(location).parent.glob("*.py")))
        raise OpcovError(f"The converter {location} is not a file.{hint}")
    if not (location.endswith(".py") or all(map(str.isidentifier, location.split(".")))):
        raise OpcovError("Name a converter as convert:file.py[:function] or convert:module.")


def find_interpreter(name: str) -> str | None:
    if name not in BUILT_IN or all(map(_is_importable, BUILT_IN[name].packages or (name,))):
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
    """Build a version set's environment unless it is up to date, and return its interpreter."""
    if name not in VERSION_SETS:
        hint = suggestion(name, VERSION_SETS)
        raise OpcovError(f"No recipe for {name!r}.{hint} There are {', '.join(VERSION_SETS)}.")
    folder, wanted = environment_folder(name), VERSION_SETS[name]
    python, stamp = folder / "bin" / "python", folder / _STAMP
    if python.exists() and stamp.exists() and stamp.read_text() == wanted.requirements:
        return python
    prepare_folder(folder.parent, "Set OPCOV_ENV_DIR to another.")
    stamp.unlink(missing_ok=True)
    is_suitable = "{}.{}".format(*sys.version_info) == wanted.python
    base = sys.executable if is_suitable else wanted.python
    _uv(name, "venv", "--allow-existing", "--python", base, str(folder))
    packages = wanted.requirements.split()
    _uv(name, "pip", "install", "--compile-bytecode", "--python", str(python), *packages)
    stamp.write_text(wanted.requirements)
    return python


def _uv(name: str, *arguments: str) -> None:
    if subprocess.run([uv.find_uv_bin(), *arguments], stdout=sys.stderr).returncode:
        raise OpcovError(f"uv could not build the {name} environment. Its reason is above.")
