"""Importing bitsandbytes, which is optional, without the download that it would start."""

import sys
from importlib import import_module
from importlib.util import find_spec

from vlmtune.findings import Finding, InputError


def import_bitsandbytes_offline() -> None:
    """On some CPUs its import fetches and runs a kernel from the hub, unless `kernels` seems to be absent."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def require_bitsandbytes(purpose: str) -> None:
    if not find_spec("bitsandbytes"):
        fix = 'Install it with pip install "bitsandbytes>=0.50,<0.51".'
        raise InputError(Finding("missing-package", f"{purpose} needs bitsandbytes.", fix))
    import_bitsandbytes_offline()
