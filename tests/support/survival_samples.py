"""Cohorts with censored times, and Cox's loss and Harrell's C as they are defined, pair by pair."""

import numpy as np


def random_cohort(rows, seed=0, features=4):
    """Returns features, times with many ties and some zeros, and events. The risk rises with the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    deaths, departures = rng.exponential(30 * np.exp(-X[:, 0] + X[:, 1] * X[:, 2])), rng.uniform(0, 60, rows)
    return X, np.minimum(deaths, departures).round(), deaths <= departures


def signed(times, events):
    return np.where(events, times, -times)


def _shares(scores, times, weights):
    """[i, j]: row j's share of the risk at the time of row i."""
    risks = (times[None] >= times[:, None]) * weights * np.exp(scores)
    totals = risks.sum(axis=1, keepdims=True)
    return risks / np.where(totals > 0, totals, 1), totals[:, 0]


def cox_loss(scores, times, events, weights):
    counted = events & (weights > 0)
    return weights[counted] @ (np.log(_shares(scores, times, weights)[1][counted]) - scores[counted])


def cox_derivatives(scores, times, events, weights):
    shares, _ = _shares(scores, times, weights)
    return (weights * events) @ shares - weights * events, (weights * events) @ (shares * (1 - shares))


def harrells_c(scores, times, events, weights):
    has_outlived = (times[None] > times[:, None]) | ((times[None] == times[:, None]) & ~events[None])
    pairs = has_outlived * np.outer(weights * events, weights)
    return (pairs * (np.sign(scores[:, None] - scores[None]) + 1) / 2).sum() / pairs.sum()
