"""Findings on tasks and circuits, on null data: no answer, word, head or edge is changed other than by chance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import perturbprop as pp
from perturbprop.analyses.circuits.find_circuit import _summarize
from perturbprop.analyses.patching.findings import CHOSEN_BY_OUTCOME
from perturbprop.maths.ranges import ANY
from perturbprop.maths.stats import RatioSums
from perturbprop.report.findings import statements
from perturbprop.results.frames import grouped

QUESTIONS = 24


def with_random_keys(model, seed, **settings):
    rng = np.random.default_rng(seed)
    rows = [
        {"question": one.text, "choices": [" the", " and", " of", " to"], "answer": int(rng.integers(4))}
        for one in pp.load_task("sample", settings.pop("questions", QUESTIONS))
    ]
    settings = {"perturbations": ["swap", "token"], "edits": 3, "seeds": [0, 1]} | settings
    return pp.Study(models=model, task=rows, **settings)


@pytest.fixture(scope="module")
def real(model, tmp_path_factory):
    sweeps = {"patching": {"metrics": "logit_diff"}, "circuit": {"metrics": "logit_diff", "verify": 0, "sizes": 60}}
    study = with_random_keys(model, 0, analyses=["answers", "word_recovery", *sweeps], **sweeps)
    return study.run(tmp_path_factory.mktemp("task"), progress=False)


def null_task(study, seed, broken):
    """The study's tables refilled. The two sides' margins are alike, and a patch moves a share of their difference.

    That share is real, as a model's first MLP carries any difference at all. What is null is the gap.
    """
    rng, frames = np.random.default_rng(seed), {name: frame.copy() for name, frame in study.frames.items()}
    answers, words = frames["answers"], frames["word_recovery"]
    answers["clean"] = rng.normal(size=QUESTIONS)[answers["sample"]]
    # The seeds agree in every other study.
    draws = answers.groupby(["perturbation", "sample", *["seed"] * (seed % 2)]).ngroup()
    answers["perturbed"] = rng.normal(size=len(answers))[draws]
    answers["correct_clean"], answers["correct_perturbed"] = answers["clean"] > 0, answers["perturbed"] > 0
    words["distance"], words["control_distance"] = rng.uniform(0.2, 0.8, (2, len(words)))

    chosen = answers[answers["correct_clean"] & ~answers["correct_perturbed"]] if broken else answers
    margins = chosen[["perturbation", "seed", "sample", "clean", "perturbed"]]
    for name in ("patching", "faithfulness"):
        rows = frames[name].drop(columns=["clean", "perturbed"]).merge(margins)
        share = rng.normal(0.5, 0.2, len(rows))
        frames[name] = rows.assign(patched=rows["perturbed"] - share * (rows["perturbed"] - rows["clean"]))
    circuits = []
    for labels, edges in grouped(frames["circuit"], ["perturbation", "seed"]):
        own = margins.merge(pd.DataFrame([labels]))
        if len(gaps := (own["perturbed"] - own["clean"]).to_numpy()[:, None]):
            effects = gaps * rng.normal(0.5, 0.2, (len(gaps), len(edges)))
            sums = RatioSums()
            sums.add(effects, gaps)
            found = _summarize(sums, gaps[:, 0], 1e-3, ANY)
            circuits.append(edges.reset_index(drop=True).assign(**found))
    frames["circuit"] = pd.concat(circuits, ignore_index=True).merge(
        frames["faithfulness"][["perturbation"]].drop_duplicates()
    )
    settings = {key: {**study.manifest["settings"][key], "broken": broken} for key in ("patching", "circuit")}
    return replace(study, frames=frames, manifest=study.manifest | {"settings": study.manifest["settings"] | settings})


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True])
def test_null_tasks_and_circuits_rarely_claim_a_difference(real, broken):
    found = [statements(null_task(real, seed, broken)) for seed in range(40)]
    assert {one.section for one in found[0]} == {"Answers", "Patching", "Circuits", "Word recovery"}
    assert sum(any(one.claims for one in study) for study in found) <= 4


def test_a_real_drop_is_still_found(real):
    """The control of the simulation: the gap of the broken questions is found, if nobody chose them."""
    study = null_task(real, 0, broken=True)
    study.frames["answers"]["correct_perturbed"] = False
    for key in ("patching", "circuit"):
        study.manifest["settings"][key]["broken"] = False
    study.frames["patching"]["patched"] = study.frames["patching"]["perturbed"] + np.random.default_rng(0).normal(
        1, 0.05, len(study.frames["patching"])
    )
    assert {"Answers", "Patching"} <= {one.section for one in statements(study) if one.claims}


def test_a_study_of_random_answer_keys_claims_nothing_about_its_answers(real):
    assert not any(one.claims for one in statements(real) if one.section != "Word recovery")
    assert any("no edge has a recovery" in line for line in real.findings)


def test_a_sweep_of_broken_questions_says_what_it_shows_and_claims_nothing(model, tmp_path):
    sweeps = {"patching": {"component": "residual"}, "circuit": {"verify": 0, "sizes": 60}}
    sweeps = {name: {**own, "metrics": "logit_diff", "broken": True} for name, own in sweeps.items()}
    study = with_random_keys(model, 0, questions=96, seeds=0, perturbations="token", analyses=[*sweeps], **sweeps)
    results = study.run(tmp_path, progress=False)
    assert results.patching.summary()["significant"].any()  # which only the choice of questions has made
    found = statements(results)
    assert [one.section for one in found] == ["Patching", "Circuits"]
    for one in found:
        assert (one.claims, one.text.endswith(CHOSEN_BY_OUTCOME), "closes the gap" in one.text) == (0, True, False)


def test_four_broken_questions_under_two_seeds_are_no_clear_drop(real):
    answers = real.frames["answers"].query("sample < 4")
    answers = answers.assign(correct_clean=True, correct_perturbed=answers["perturbation"] == "swap")
    (statement,) = statements(replace(real, frames={"answers": answers}))
    assert statement.claims == 0
    assert "-100.0 points (95% interval -100.0 to +20.5)" in statement.text
