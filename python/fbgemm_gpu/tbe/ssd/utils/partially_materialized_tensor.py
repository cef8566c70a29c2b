"""A table in a key-value store, seen as a tensor."""

from ...._tbe.unsupported import Unbuilt


class PartiallyMaterializedTensor(Unbuilt):
    pass
