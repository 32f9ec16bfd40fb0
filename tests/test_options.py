"""An option is declared once: the public calls' signatures agree with the classes that they name."""

import inspect

import pytest

import perturbprop as pp
from perturbprop.analyses.registry import ANALYSES
from perturbprop.framework.design import study_keys

CALLS = [call for call in (getattr(pp, name) for name in pp.__all__) if hasattr(call, "options")]


@pytest.mark.parametrize("call", [*CALLS, pp.Study.__init__], ids=lambda call: call.__qualname__)
def test_a_signature_has_its_options_with_their_defaults(call):
    parameters = inspect.signature(call).parameters
    for table in call.options:
        for name, field in table.model_fields.items():
            default = parameters[name].default
            # None in a signature stands for "not given", which lets a call refuse an option that has no effect.
            if default is not None:
                assert getattr(table(**{name: default}), name) == field.default, name
            assert field.description, name


def test_the_calls_with_options_are_found():
    assert {pp.patch, pp.compare, pp.evaluate, pp.find_circuit, pp.hotflip} <= set(CALLS)


def test_a_study_completes_every_key():
    assert set(inspect.signature(pp.Study).parameters) == {*study_keys(ANALYSES.values()), "seed"}
    assert inspect.getdoc(pp.Study).startswith("Models ×")
