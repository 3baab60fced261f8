"""What each of two ranks does. A function marked `@scenario` in any module here is a test."""

import importlib
import pkgutil

SCENARIOS = {}  # each takes a folder that the ranks share


def scenario(function):
    assert function.__name__ not in SCENARIOS
    SCENARIOS[function.__name__] = function
    return function


def find_scenarios():
    for module in pkgutil.iter_modules(__path__):
        if module.name != "__main__":
            importlib.import_module(f"{__name__}.{module.name}")
    return SCENARIOS
