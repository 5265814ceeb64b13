from dataclasses import replace
from statistics import mean

import pytest

from benchmarks import fit_error
from infdeploy.sizing.vllm import Tuning


@pytest.fixture(scope="module")
def starts():
    return fit_error.read_starts()


def test_mean_error_on_models_left_out_is_under_five_percent(starts):
    errors = [abs(error) for start, error in fit_error.held_out_errors(starts) if not start.is_v0]
    assert len(errors) >= 50
    assert mean(errors) < 0.05


def test_a_models_own_logs_do_not_reach_its_estimate(starts):
    def errors(among):
        return [error for start, error in fit_error.held_out_errors(among) if start.family == "phi-2"]

    def spoilt(is_chosen):
        return [replace(one, row={**one.row, "activation_gib": "30"}) if is_chosen(one) else one for one in starts]

    assert errors(spoilt(lambda one: one.family == "phi-2")) == errors(starts)
    assert errors(spoilt(lambda one: one.family != "phi-2")) != errors(starts)


def test_the_shipped_constants_are_the_tuned_ones(starts):
    assert vars(Tuning()) == pytest.approx(vars(fit_error.tune(starts)), abs=0.011)


def test_no_start_that_worked_is_refused(starts):
    assert [one.row for one in starts if one.row["outcome"] == "ok" and one.verdict().fits is False] == []
