"""What an interpreter brings with it before opcov's code runs: variables, and start-up code.

Such code can patch a library in ways that rest on anything, such as a data file. No digest
covers that, so the cache is off while there is any.
"""

import contextlib
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcov.backends import package_digests

_VARIABLES = re.compile(
    r"XLA|JAX|FLAX|PJRT|LIBTPU|TPU|TORCH|PYTORCH|PT_XLA|TF|ATEN|MKL|ONEDNN|DNNL|CUDA|CUBLAS|NVIDIA"
    r"|OMP_|OPENBLAS|NPY_|NUMPY|SCIPY|TIMM|TRANSFORMERS|DIFFUSERS|USE_|DYLD_|OPCOV_NO_"
    r"|PYTHON(OPTIMIZE|HASHSEED|PYCACHEPREFIX)"
)
# Names of cache folders, and what torch itself sets for each process.
_IRRELEVANT = re.compile(r".*(CACHE_DIR|CACHE_PATH|_HOME)|TMPDIR|OPCOV_(?!NO_)")
# These only say where packages are.
_PATH_HOOKS = re.compile(r"_+editable_.*|_virtualenv|distutils-precedence|.*-nspkg")
_LIBRARIES = re.compile(r"\b(torch|jax|flax|numpy)")
# Allocators and OpenMP runtimes, which TPU machines and tuning guides preload.
_RUNTIMES = re.compile(r"lib(tcmalloc|jemalloc|mimalloc|gomp|iomp|omp|stdc\+\+)")


def variables(read: Iterable[package_digests.Contents] = ()) -> list[tuple[str, str]]:
    """Those that can change a result: the libraries' own, and any that an edited file reads."""
    others = {name for package in read for name in package.variables}
    names = (name for name in os.environ if name in others or _VARIABLES.match(name))
    return sorted((name, os.environ[name]) for name in names if not _IRRELEVANT.match(name))


def patches() -> list[str]:
    """The files that run at start-up and that may change a library."""
    custom = (
        path for name in ("sitecustomize", "usercustomize") for path in package_digests.locate(name)
    )
    preloaded = (
        library
        for name in ("LD_PRELOAD", "DYLD_INSERT_LIBRARIES")
        for library in re.findall(r"[^:\s]+", os.environ.get(name, ""))
    )
    return [
        # Debian and Homebrew ship one of their own.
        *(
            path
            for path in custom
            if not package_digests.is_standard(path) or _names_a_library(path)
        ),
        *filter(_may_patch, _hooks()),
        *(library for library in preloaded if not _RUNTIMES.match(os.path.basename(library))),
    ]


def paths() -> list[str]:
    """The files and folders that decide what an interpreter loads."""
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    loader = ("/etc/ld.so.cache", "/etc/ld.so.preload", *libraries)
    interpreter = (sys.executable, os.path.join(sys.prefix, "pyvenv.cfg"))
    return [*sys.path, site.getusersitepackages(), *_hooks(), *loader, *interpreter]


def _hooks() -> Iterator[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in dict.fromkeys((*user, *site.getsitepackages())):
        yield from sorted(map(str, Path(folder).glob("*.pth")))


def _may_patch(hook: str) -> bool:
    """A distribution's own hook, such as that of coverage, does not unless it names a library."""
    path = Path(hook)
    code = "\n".join(re.findall(r"^import[ \t].*", _text(hook), re.MULTILINE))
    if not code or _PATH_HOOKS.fullmatch(path.stem):
        return False
    named = set(re.findall(r"[A-Za-z_]\w*", code)) - set(sys.stdlib_module_names)
    # What it did not import, it may import when some variable or file says so.
    roots = (root for name in sorted(named) for root in package_digests.locate(name))
    sources = (each for root in roots for each in (root, os.path.join(root, "__init__.py")))
    is_installed = f"\n{path.name}," in package_digests.records(str(path.parent))
    return not is_installed or any(map(_names_a_library, (hook, *sources)))


def _names_a_library(path: str) -> bool:
    return bool(_LIBRARIES.search(_text(path)))


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""
