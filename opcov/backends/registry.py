"""The table of backends: what opcov knows of each without importing it."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points

from opcov.backends.versions import VERSION_SETS
from opcov.records.guidance import INDEXING, Cure, Remedy
from opcov.records.modes import CONVERTER_MODES, DEFAULT_MODES

DEVICE_PREFIX = "device:"
CONVERTER_PREFIX = "convert:"
ENTRY_POINT_GROUP = "opcov.backends"


@dataclass(frozen=True)
class Descriptor:
    name: str
    adapter: str = "opcov.backends.base:Adapter"
    # It takes exported programs, and so has only the `export` mode.
    is_converter: bool = False
    # What an interpreter needs to run it, where that is not a package of its name.
    packages: tuple[str, ...] = ()
    # It links against libpython, which a statically linked interpreter does not load.
    needs_libpython: bool = False
    # The environment variables by which users choose its platform.
    platform_variables: tuple[str, ...] = ()
    # Its lowerings are Python functions, each of which can be named by `file:line`.
    is_python: bool = False
    # The prefix of the counters that stand for its compiled lowerings.
    counters: str = ""
    # The file in this package that workaround.py is built on.
    stand_ins: str = ""
    # The file of its views, whose faults the workaround's mended indexing may cure.
    views: str = ""
    # The class that proposes fixes as edits to its source.
    patcher: str = ""
    # For guides, as Markdown: where its lowerings are written, and how to make a view.
    files_hint: str = ""
    view_hint: str = ""

    @property
    def recipe(self) -> str:
        """What `opcov env create` installs for it, if anything."""
        return VERSION_SETS[self.name].requirements if self.name in VERSION_SETS else ""

    @property
    def package(self) -> str:
        """The one that holds its lowerings."""
        return self.packages[0] if self.packages else self.name

    def cure_of(self, remedy: Remedy | None, source: str | None) -> Cure | None:
        """What its workaround has for a blocker. One that only a live run met has no remedy."""
        if remedy is None and self.views and (source or "").startswith(self.views):
            return INDEXING
        return remedy.cure if remedy and self.stand_ins else None

    def is_counter(self, name: str) -> bool:
        return bool(self.counters) and name.startswith(self.counters)


_TABLE = (
    Descriptor(
        "torchax",
        "opcov.backends.torchax:Torchax",
        platform_variables=("JAX_PLATFORMS", "JAX_PLATFORM_NAME"),
        is_python=True,
        stand_ins="workaround_prelude.py",
        views="torchax/view.py",
        patcher="opcov.backends.jax_patches.patcher:Patcher",
        view_hint="Register the op with `is_jax_function=False, is_view_op=True` and return "
        "`View(x, NarrowInfo(index), x._env)`, both from `torchax.view`. That covers whatever "
        "`x[index]` can express; other views need a `ViewInfo` of their own. ",
    ),
    Descriptor(
        "torch_xla2",
        "opcov.backends.torch_xla2:TorchXla2",
        platform_variables=("JAX_PLATFORMS", "JAX_PLATFORM_NAME"),
        is_python=True,
        patcher="opcov.backends.jax_patches.patcher:Patcher",
    ),
    Descriptor(
        "torch_xla",
        "opcov.backends.torch_xla:TorchXla",
        needs_libpython=True,
        platform_variables=("PJRT_DEVICE",),
        counters="xla::",
        files_hint="An op enters in `torch_xla/csrc/aten_xla_type.cpp` and goes on through "
        "`torch_xla/csrc/tensor_methods.cpp` to its node in `torch_xla/csrc/ops/`. One that "
        "`codegen/xla_native_functions.yaml` lists under `full_codegen` is lowered in "
        "`torch_xla/csrc/ops/ops_lower_fn.cpp`.",
    ),
    Descriptor(
        "onnx",
        "opcov.backends.onnx:Onnx",
        is_converter=True,
        packages=("onnxscript", "onnxruntime"),
        is_python=True,
    ),
)
BUILT_IN = {descriptor.name: descriptor for descriptor in _TABLE}
DEFAULT_BACKEND = _TABLE[0].name


def installed() -> dict[str, Descriptor]:
    """The built-in backends, and those that plug-ins add."""
    points = (p for p in entry_points(group=ENTRY_POINT_GROUP) if p.name not in BUILT_IN)
    return BUILT_IN | {point.name: Descriptor(point.name, point.value) for point in points}


def describe(label: str) -> Descriptor:
    """For `NAME` or `NAME@PYTHON`. A device or a plug-in gets the defaults."""
    name = label.partition("@")[0]
    if name.startswith(CONVERTER_PREFIX):
        return Descriptor(name, "opcov.backends.converter:UsersConverter", is_converter=True)
    return BUILT_IN.get(name) or Descriptor(name)


def converter_target(name: str) -> tuple[str, str]:
    """The file or module, and the function, of `convert:TARGET`."""
    target = name.removeprefix(CONVERTER_PREFIX)
    location, _, function = target.rpartition(":")
    return (location, function) if location and function.isidentifier() else (target, "convert")


def default_modes(backends: Iterable[str]) -> tuple[str, ...]:
    has_converter = any(describe(label).is_converter for label in backends)
    return CONVERTER_MODES if has_converter else DEFAULT_MODES
