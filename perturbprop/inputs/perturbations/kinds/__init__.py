"""The table of perturbations. To add one, write its function and its record in one of this package's modules."""

from perturbprop.inputs.perturbations.kinds import characters, spelling, tokens, words

PERTURBATIONS = {kind.name: kind for module in (characters, tokens, words, spelling) for kind in module.KINDS}
# The six of Chan et al. (2026), in their order. A study runs these unless it is given others.
PAPER_PERTURBATIONS = ("char", "typo", "token", "shuffle", "word", "synonym")
