"""JAX's arrays, which can only be read."""

from typing import Any

from pyrift._arrays.library import Library
from pyrift._arrays.views import View


class Jax(Library):
    def view(self, array: Any) -> View:
        view = super().view(array)
        view.writable = False  # its capsules do not say that its arrays are immutable
        return view
