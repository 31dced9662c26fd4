"""Holding both sides of a gate to one platform."""

from opcov.errors import OpcovError
from opcov.records.backends import BackendInfo


def require_platform(info: BackendInfo, expected: str | None, whose: str, more: str = "") -> None:
    """Verdicts differ between platforms, and a backend may fall back to the CPU in silence."""
    if expected not in (None, info.platform):
        raise OpcovError(
            f"{info.name} runs on {info.platform} here, and {whose} is for {expected}. "
            f"Gate on {expected}{more}."
        )
