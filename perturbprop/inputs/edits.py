"""The names by which studies still import the table in `kinds`."""

from perturbprop.inputs.kinds import PAPER_PERTURBATIONS as PERTURBATIONS
from perturbprop.inputs.kinds import PERTURBATIONS as _TABLE

TEXT_LEVEL = [name for name, kind in _TABLE.items() if kind.level == "text"]
__all__ = ["PERTURBATIONS", "TEXT_LEVEL"]
