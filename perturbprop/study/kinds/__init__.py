"""The kinds of unit. To add one, write its `Kind` record in a file of this folder and list it here."""

from perturbprop.study.kinds.attacks import ATTACKS, SHORTLISTS
from perturbprop.study.kinds.circuits import CIRCUITS
from perturbprop.study.kinds.heads import HEADS
from perturbprop.study.kinds.levels import ATTENTION, BEHAVIOR, GEOMETRY, PAIRS
from perturbprop.study.kinds.patching import PATCHING
from perturbprop.study.kinds.tasks import ANSWERS, WORD_RECOVERY

_ALL = (PAIRS, ANSWERS, WORD_RECOVERY, BEHAVIOR, GEOMETRY, ATTENTION, HEADS, PATCHING, CIRCUITS, ATTACKS, SHORTLISTS)
KINDS = {kind.name: kind for kind in _ALL}
ANALYSES = list(dict.fromkeys(analysis for kind in KINDS.values() for analysis in kind.analyses))
