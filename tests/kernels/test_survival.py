"""Cox's gradients, its loss and concordance on every device, against their definitions."""

import itertools

import numpy as np
import pytest

from oocgbm.boosting.evaluation import SortBuffer
from oocgbm.metrics.row_sums import Workplace
from oocgbm.metrics.survival import concordance, cox_nll
from oocgbm.objectives.cox import Cohort, cumulative_hazards
from oocgbm.runtime.team import ALONE
from oocgbm.selection import RowRange
from oocgbm.training_data.outcomes import with_outcomes
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.metric_records import ScoreBatch
from survival_samples import cox_derivatives, cox_loss, harrells_c, random_cohort, signed
from thread_team import run_as_team

CPU = CpuDevice()


class Rows:
    def __init__(self, rows=700, kind="plain"):
        X, self.times, self.events = random_cohort(rows)
        rng = np.random.default_rng(1)
        self.scores = {
            # The last rows' risks are far below what one scale for all rows could hold.
            "spread": X[:, 0] - 2 * self.times,
            "tied": X[:, 0].round() * (X[:, 1] > 0),
            "constant": np.zeros(rows),
        }.get(kind, X[:, 0])
        self.weights = None if kind in ("plain", "constant") else rng.exponential(size=rows) * (rng.random(rows) > 0.1)
        self.selected = None if kind == "plain" else (rng.random(rows) < 0.8).astype(np.uint8)
        labels = signed(self.times, self.events)
        targets = Targets("", np.array([0, rows]), lambda start, stop: labels[start:stop], None)
        targets = with_outcomes(targets, RowRange(0, rows), 1 << 30)
        self.ranks, self.outcomes = targets.ranks, targets.labels(0, rows)

    def as_defined(self, function):
        weights = np.ones(len(self.times)) * (1 if self.weights is None else self.weights)
        return function(self.scores, self.times, self.events, weights * (1 if self.selected is None else self.selected))

    def cohort(self, device, cuts=(0, 1 << 30), team=ALONE):
        columns = (self.scores[None], self.outcomes, self.weights, self.selected)
        whole = ScoreBatch(*(None if column is None else device.put(column.copy()) for column in columns))
        count = len(self.times) if self.selected is None else int(self.selected.sum())
        return Cohort(lambda: itertools.starmap(whole.part, itertools.pairwise(cuts)), self.ranks, count, device, team)


def gradients_of(cohort):
    device, parts = cohort.device, []
    hazards = device.put(cumulative_hazards(cohort.events(), cohort.at_risk()))
    for batch in cohort.batches():
        parts.append(device.empty((1, len(batch.labels), 2), np.float32))
        device.survival_kernels.cox_gradients(batch, hazards, parts[-1])
    return np.concatenate([device.get(part)[0] for part in parts])


def measured(metric, cohort, memory=1 << 24):
    device = cohort.device
    room = None if device.is_host else SortBuffer(device, device.empty(8, np.uint8), memory)
    return metric(cohort, Workplace(device, memory, 1, cohort.team, room), {})


KINDS = ["plain", "weighted", "spread", "tied", "constant"]


def test_the_reference_has_the_derivatives_of_the_loss():
    rows, step = Rows(40, "weighted"), 1e-4
    rest = rows.times, rows.events, rows.weights
    below, middle, above = (
        np.array([cox_loss(rows.scores + sign * step * unit, *rest) for unit in np.eye(40)]) for sign in (-1, 0, 1)
    )
    differences = (above - below) / (2 * step), (above + below - 2 * middle) / step**2
    np.testing.assert_allclose(cox_derivatives(rows.scores, *rest), differences, atol=1e-5)


def test_a_hand_worked_cohort(device):
    # A row that leaves before any event, two events and a censored row at one time, and then the last event.
    rows = Rows(5)
    rows.ranks, rows.outcomes, rows.scores = 3, np.array([1.0, 2, 2, 3, 4]), np.log([9, 4, 1, 2, 1])
    expected = [[0, 0], [0, 1 / 2], [-3 / 4, 7 / 32], [1 / 2, 3 / 8], [1 / 4, 7 / 32]]
    np.testing.assert_allclose(gradients_of(rows.cohort(device)), expected, atol=1e-7)
    assert measured(cox_nll, rows.cohort(device)) == pytest.approx(np.log(2 * 8) / 3)
    assert measured(concordance, rows.cohort(device)) == 2.5 / 4


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_and_loss_follow_their_definitions(device, kind):
    rows = Rows(kind=kind)
    cohort = rows.cohort(device, (0, 1, 300, 700))
    gradients = gradients_of(cohort)
    np.testing.assert_allclose(gradients.T, rows.as_defined(cox_derivatives), rtol=1e-6, atol=1e-12)
    assert gradients.tobytes() == gradients_of(rows.cohort(CPU)).tobytes()
    assert not np.signbit(gradients[:, 1]).any()
    events = rows.as_defined(lambda scores, times, events, weights: weights @ events)
    assert measured(cox_nll, cohort) == pytest.approx(rows.as_defined(cox_loss) / events, rel=1e-12)
    assert measured(cox_nll, cohort) == measured(cox_nll, rows.cohort(CPU))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("memory", [1 << 24, 4000])
def test_concordance_follows_its_definition_in_any_memory(device, kind, memory):
    rows = Rows(kind=kind)
    value = measured(concordance, rows.cohort(device, (0, 1, 300, 700)), memory)
    assert value == pytest.approx(rows.as_defined(harrells_c), rel=1e-12)
    assert value == measured(concordance, rows.cohort(CPU))


def test_many_rows_and_extreme_scores_give_the_bits_of_one_thread(device):
    rows = Rows(70_001, "weighted")
    rows.scores[:6] = [np.nan, np.inf, -np.inf, 1e300, -301, -0.0]
    ours, one = rows.cohort(device), rows.cohort(CPU)
    assert gradients_of(ours).tobytes() == gradients_of(one).tobytes()
    assert np.isfinite(gradients_of(one)).all()
    assert measured(concordance, ours) == measured(concordance, one, 1 << 20)


@pytest.mark.parametrize("kind", ["spread", "tied"])
def test_a_team_gives_the_bits_of_one_worker(kind):
    rows, shares = Rows(kind=kind), [(0, 200), (200,), (200, 700)]

    def work(team):
        cohort = rows.cohort(CpuDevice(), shares[team.rank], team)
        return cohort.at_risk().tolist(), measured(cox_nll, cohort), measured(concordance, cohort, 9000)

    alone = rows.cohort(CPU)
    expected = alone.at_risk().tolist(), measured(cox_nll, alone), measured(concordance, alone)
    assert run_as_team(3, work) == [expected] * 3
