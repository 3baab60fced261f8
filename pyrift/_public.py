"""Gives public classes and functions their public place, which pickles and help() then name."""

import sys


def claim_exports(package: str) -> None:
    """Makes `package` the `__module__` of whatever it exports from a private module."""
    module = sys.modules[package]
    for name in module.__all__:
        exported = getattr(module, name)
        if "._" in getattr(exported, "__module__", ""):
            exported.__module__ = package
