"""The C sources are in layers: no file includes, by any route, one that includes it."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def module_of(path):
    """A source file and its header count as one."""
    return str(path.with_suffix(""))


def layer_of(path):
    """A folder of capi/ counts as one, and so does all of kernels/."""
    return "kernels" if path.parts[0] == "kernels" else module_of(Path(*path.parts[:2]))


def includes(unit_of):
    graph = {}
    for source in [*ROOT.glob("capi/**/*.[ch]"), *ROOT.glob("kernels/**/*.[ch]*")]:
        names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
        unit = unit_of(source.relative_to(ROOT))
        graph.setdefault(unit, set()).update({unit_of(Path(name)) for name in names} - {unit})
    return graph


@pytest.mark.parametrize("unit_of", [module_of, layer_of])
def test_includes_form_no_ring(unit_of):
    graph = includes(unit_of)
    graphlib.TopologicalSorter(graph).prepare()

    graph["capi/arrays"].add(unit_of(Path("capi/state/convert.h")))
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
