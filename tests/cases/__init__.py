"""Small models that stress a weight converter.

A valid case has an `inputs.npz` beside it exactly when onnxruntime's CPU provider can run it.
"""

from tests.cases import broken, contents, places, storage
from tests.cases.building import INVALID, VALID, Case

__all__ = ["INVALID", "VALID", "broken", "contents", "places", "storage", "write_case"]


def write_case(root, name):
    """Write a case below `root`, and return its model's path."""
    case = Case(root / ("valid" if name in VALID else "invalid") / name)
    case.folder.mkdir(parents=True)
    (VALID[name] if name in VALID else INVALID[name][0])(case)
    return case.path
