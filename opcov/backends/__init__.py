"""The backends that opcov knows. Adapters themselves load only in workers."""

from importlib.metadata import entry_points

DEFAULT = "torchax"
DEVICE_PREFIX = "device:"
DEVICE_ADAPTER = "opcov.backends.base:Adapter"
ENTRY_POINT_GROUP = "opcov.backends"

_BUILT_IN = {
    "torchax": "opcov.backends.torchax:Torchax",
    "torch_xla2": "opcov.backends.torch_xla2:TorchXla2",
    "torch_xla": "opcov.backends.torch_xla:TorchXla",
}


def adapters() -> dict[str, str]:
    """Each backend's adapter as `module:Class`, plug-ins included."""
    plug_ins = {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
    return _BUILT_IN | {name: value for name, value in plug_ins.items() if name not in _BUILT_IN}
