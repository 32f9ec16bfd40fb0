"""Checks on a few tokens that a faster way to run a model gives the bridge's own logits."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
lazy from transformer_lens.model_bridge import TransformerBridge

from perturbprop.engine.architecture import all_modules, hf_config, hooks_precede_unembedding, placements, user_hooks
from perturbprop.engine.base import Engine, NotFinite
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.fused.weights import unsupported_structure
from perturbprop.engine.hooks.engine import HooksEngine, Shortcuts
from perturbprop.engine.memory import is_out_of_memory
from perturbprop.errors import InputError
from perturbprop.graph.sites import stage_at_input

# The error that is allowed, as a share of the largest logit. Rounding grows with the logits, which reach 1,000 in
# Pythia.
_FLOAT32_TOLERANCE = 2e-4
_NATIVE_TOLERANCE = 5e-2


class Verdicts:
    """What is known of one structure of a model. It does not refer to the bridge, which it would keep alive.

    Attributes:
        structure: A hash of the model's modules, devices and dtypes.
        settled: The verdicts that need no further probe, by name.
        errors: For each verdict, the errors that its last probe met.
    """

    def __init__(self, structure: int) -> None:
        self.structure = structure
        self.settled: dict[Hashable, Any] = {}
        self.errors: dict[Hashable, list[str]] = {}


_VERDICTS: WeakKeyDictionary[TransformerBridge, Verdicts] = WeakKeyDictionary()


class Probe:
    """Examines a model: once, and again whenever its structure changes.

    Any hooks of the user's must act on each position alone. Which shortcuts they allow then depends only on where
    they are attached.
    """

    def __init__(self, bridge: TransformerBridge, context: int, budget: int, is_native: bool) -> None:
        self.bridge = bridge
        self.context = context
        self.budget = budget
        self.is_native = is_native
        self.errors: list[Exception] = []  # those met while finding the current verdict
        structure = _structure_of(bridge)
        if bridge not in _VERDICTS or _VERDICTS[bridge].structure != structure:
            _VERDICTS[bridge] = Verdicts(structure)

    @property
    def fused_obstacle(self) -> str | None:
        """Why the fused engine would not give the bridge's answers, or None."""
        return self._verdict("fused", self._find_fused_obstacle)

    @property
    def shortcuts(self) -> Shortcuts:
        """The work that the hooks engine may skip."""
        hooked_places = frozenset((hook.module, hook.when) for hook in user_hooks(self.bridge))
        return self._verdict(("hooks", self.is_native, hooked_places), self._find_shortcuts)

    def _verdict[Verdict](self, name: Hashable, find: Callable[[], Verdict]) -> Verdict:
        """Returns a settled verdict, or finds it. One that rests on an error is settled when that error recurs.

        A model that is run in a way that it does not support fails alike every time, and a passing fault does not.
        An overflow settles nothing, since it belongs to the weights, which the user may mend.
        """
        verdicts = _VERDICTS[self.bridge]
        if name in verdicts.settled:
            return verdicts.settled[name]
        self.errors = []
        verdict = find()
        errors = list(map(repr, self.errors))
        overflowed = any(isinstance(error, NotFinite) for error in self.errors)
        recurred = errors == verdicts.errors.get(name)
        if not errors or (recurred and not overflowed):
            verdicts.settled[name] = verdict
        verdicts.errors[name] = errors
        return verdict

    def _find_fused_obstacle(self) -> str | None:
        if obstacle := unsupported_structure(self.bridge):
            return obstacle
        if self._agrees(FusedEngine):
            return None
        if self.errors:
            return f"a trial run failed with {self.errors[0]!r}"
        return "its logits differ from the bridge's"

    def _find_shortcuts(self) -> Shortcuts:
        def work(shortcuts: Shortcuts) -> bool:
            return self._agrees(partial(HooksEngine, is_native=self.is_native, shortcuts=shortcuts))

        may_stop = hooks_precede_unembedding(self.bridge) and work(Shortcuts(stops_at_unembedding=True))
        found = Shortcuts(stops_at_unembedding=may_stop)
        if hf_config(self.bridge) is None:  # TransformerLens's native models take no Hugging Face KV cache
            return found
        for blocks_return_tuples in (False, True):
            resuming = found._replace(resumes=True, blocks_return_tuples=blocks_return_tuples)
            # Most models allow both, so that is tried first.
            for shortcuts in (resuming._replace(narrows_last_mlp=True), resuming):
                if work(shortcuts):
                    return shortcuts
        return found

    def _agrees(self, make_engine: Callable[[TransformerBridge, int, int], Engine]) -> bool:
        """Returns whether an engine gives the bridge's logits. One that fails does not, and its error is noted."""
        try:
            return self._gives_same_logits(make_engine(self.bridge, self.context, self.budget))
        except Exception as error:  # a model that is run in a way that it does not support can fail in any way
            if is_out_of_memory(error) or is_out_of_memory(error.__cause__):
                raise InputError(
                    "Out of memory on a trial run of a few tokens: free some memory and call again, or use a smaller "
                    "model or dtype."
                ) from error
            self.errors.append(error.with_traceback(None))  # its frames would keep the activations alive
            return False

    def _gives_same_logits(self, engine: Engine) -> bool:
        """Compares the logits of two whole runs, and of ragged batches that resume those runs."""
        tokens = torch.linspace(1, min(engine.d_vocab - 1, 5000), min(engine.context - 4, 12)).long()
        shorter_tokens = tokens.flip(0)[:-3]
        runs = engine.run([tokens, shorter_tokens], engine.resume_names)
        whole_logits = [engine.plain_logits(run.tokens) for run in runs]
        ours = [run.prediction.logits() for run in runs]
        theirs = list(whole_logits)

        if engine.resume_names:
            # The runs resume at different positions: once from their tokens, and once from the last block. They
            # leave their first position unread.
            for stage in (None, stage_at_input(engine.n_layers - 1)):
                rows = [
                    Row(run.tokens, run, start, stage, read=np.arange(start + 1, len(run.tokens)))
                    for run, start in zip(runs, (5, 1), strict=True)
                ]
                outputs = engine.forward(Batch.of(rows, engine.device), {}).float()
                for row, output, logits in zip(rows, outputs, whole_logits, strict=True):
                    ours.append(engine.readout.logits(output[: row.n_read]))
                    theirs.append(logits[row.start + 1 :])

        expected = engine.finite(torch.cat(theirs))
        tolerance = _NATIVE_TOLERANCE if engine.is_native else _FLOAT32_TOLERANCE
        return bool((torch.cat(ours) - expected).abs().max() <= tolerance * expected.abs().max())


def _structure_of(bridge: TransformerBridge) -> int:
    """Returns a hash that changes when a module or its `forward` is replaced, or a weight is moved or cast."""
    modules = [(id(module), id(vars(module).get("forward"))) for module in all_modules(bridge)]
    return hash((*modules, frozenset(placements(bridge)), bridge.compatibility_mode))
