"""The optimizer under every rule, and what ties its parameters to librift."""


class _Shared:
    """Pickles from version 0.1 hold one of these for `shard_group`, with None in it."""
