"""Checking on a few tokens that a faster way to run a model gives the bridge's own logits."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from perturbprop.engine.architecture import all_modules, hf_config, is_spread, placements
from perturbprop.engine.base import Engine, NotFinite
from perturbprop.engine.batch import Batch, Row
from perturbprop.engine.fused.engine import FusedEngine
from perturbprop.engine.fused.weights import unsupported_structure
from perturbprop.engine.hooks.engine import HooksEngine, Shortcuts
from perturbprop.engine.memory import is_out_of_memory
from perturbprop.errors import InputError


class Verdicts:
    """What holds for one structure of a model. It does not refer to the bridge, which it would keep alive."""

    def __init__(self, structure: int) -> None:
        self.structure = structure
        self.settled: dict[str, Any] = {}
        self.errors: dict[str, list[str]] = {}  # for a verdict that is not settled, those that its last probe met


_VERDICTS: WeakKeyDictionary[Any, Verdicts] = WeakKeyDictionary()


class Probe:
    """A model without a user's hooks. It is examined once, and again whenever its structure changes."""

    def __init__(self, bridge: Any, context: int, budget: int) -> None:
        self.bridge = bridge
        self.arguments = (bridge, context, budget)
        self.errors: list[Exception] = []
        modules = [(id(module), id(vars(module).get("forward"))) for module in all_modules(bridge)]
        structure = hash((*modules, frozenset(placements(bridge)), bridge.compatibility_mode))
        if bridge not in _VERDICTS or _VERDICTS[bridge].structure != structure:
            _VERDICTS[bridge] = Verdicts(structure)

    def _verdict[Verdict](self, name: str, find: Callable[[], Verdict]) -> Verdict:
        """A verdict that rests on an error is settled only when the next probe meets the same error.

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
        if not errors or (errors == verdicts.errors.get(name) and not overflowed):
            verdicts.settled[name] = verdict
        verdicts.errors[name] = errors
        return verdict

    @property
    def fused_obstacle(self) -> str | None:
        """Why the fused engine would not give the bridge's answers, or None."""

        def find() -> str | None:
            if known := unsupported_structure(self.bridge):
                return known
            if self._agrees(FusedEngine):
                return None
            return (
                f"a trial run failed with {self.errors[0]!r}" if self.errors else "its logits differ from the bridge's"
            )

        return self._verdict("fused", find)

    @property
    def shortcuts(self) -> Shortcuts:
        def find() -> Shortcuts:
            if is_spread(self.bridge):
                return Shortcuts()
            unembeds = self._agrees(HooksEngine, Shortcuts(unembeds=True))
            options = [Shortcuts(unembeds, True, tuples) for tuples in (False, True) if hf_config(self.bridge)]
            return next((one for one in options if self._agrees(HooksEngine, one)), Shortcuts(unembeds))

        return self._verdict("hooks", find)

    def _agrees(self, kind: Callable[..., Engine], *options: Any) -> bool:
        """Whether this engine gives the bridge's logits. One that fails does not, and its error is noted."""
        try:
            return self._gives_same_logits(kind(*self.arguments, *options))
        except Exception as error:  # a model that is run in a way that it does not support can fail in any way
            if is_out_of_memory(error) or is_out_of_memory(error.__cause__):
                raise InputError(
                    "Out of memory on a trial run of a few tokens: free some memory and call again, or use a smaller "
                    "model or dtype."
                ) from error
            self.errors.append(error.with_traceback(None))  # its frames would keep the activations alive
            return False

    def _gives_same_logits(self, engine: Engine) -> bool:
        """In whole runs, and in one ragged batch that resumes them at the last block."""
        first = torch.linspace(1, min(engine.d_vocab - 1, 5000), min(engine.context - 4, 12)).long()
        runs = engine.run([first, first.flip(0)[:-3]], engine.resume_names)
        ours = [run.prediction.logits() for run in runs]
        theirs = [self.bridge(run.tokens[None].to(engine.device))[0].float() for run in runs]
        for stage in (None, 2 * engine.n_layers - 2) if engine.resume_names else ():
            rows = [Row(run.tokens, run, start, stage) for run, start in zip(runs, (5, 1), strict=True)]
            output = engine.forward(Batch.of(rows, engine.device), {}).float()
            ours += [engine.readout.logits(own[: row.length]) for own, row in zip(output, rows, strict=True)]
            theirs += [theirs[0][5:], theirs[1][1:]]
        found, expected = torch.cat(ours), engine.finite(torch.cat(theirs))
        # Rounding grows with the logits, which reach 1,000 in Pythia.
        allowed = (2e-4 if engine.dtype == torch.float32 else 5e-2) * expected.abs().max()
        return bool((found - expected).abs().max() <= allowed)
