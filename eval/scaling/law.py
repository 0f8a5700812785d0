"""Fits the scaling law `L = E + A / N^alpha + B / D^beta` of arXiv 2203.15556, for N parameters and D tokens.

For given exponents the law is linear in E, A and B, so trying a grid of exponents finds the best fit from no starting
guess. The uncertainty comes from a parametric bootstrap: the law is fitted again to many simulated sets of runs.
"""

from typing import NamedTuple

import numpy as np

EXPONENTS = np.geomspace(0.03, 2.0, 211)  # Neighbours differ by 2%.
COEFFICIENTS = 5
LEAST_POINTS = COEFFICIENTS + 2  # Two more are needed to estimate the noise at all well.
LEAST_LEVELS = 3  # An exponent needs this many different sizes, or token counts.
RESAMPLES = 400
LEAST_E = 0.1  # No text is this predictable, in nats per token.


class Law(NamedTuple):
    """The five coefficients of a scaling law. Each is a number, or an array with one value for each resample."""

    E: np.ndarray
    A: np.ndarray
    alpha: np.ndarray
    B: np.ndarray
    beta: np.ndarray

    def loss(self, parameters: float | np.ndarray, tokens: float | np.ndarray) -> np.ndarray:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def cheapest(self, loss: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the N and D that reach a loss with the least N D. They are infinite if the loss is E or lower."""
        with np.errstate(divide="ignore", over="ignore"):
            factor = (self.alpha + self.beta) / np.maximum(loss - self.E, 0)
            parameters = (self.A * factor / self.beta) ** (1 / self.alpha)
            return parameters, (self.B * factor / self.alpha) ** (1 / self.beta)


class Fit(NamedTuple):
    best: Law
    resamples: Law  # without those that show no trend
    noise: np.ndarray  # for each resample, the relative error of one further run

    @property
    def is_at_a_limit(self) -> bool:
        """Tells whether an exponent is at the end of its range or E is near 0, as when the runs do not settle them."""
        return bool({self.best.alpha, self.best.beta} & {EXPONENTS[0], EXPONENTS[-1]} or self.best.E < LEAST_E)

    @property
    def is_noisy(self) -> bool:
        """Tells whether so many resamples show no trend that an interval of the others is too narrow."""
        return len(self.noise) < 0.95 * RESAMPLES

    def run_losses(self, parameters: float, tokens: float) -> np.ndarray:
        """Returns a loss of one new run for each resample, which includes how far a run lies from the law."""
        return self.resamples.loss(parameters, tokens) * (1 + self.noise)


def fit_law(parameters: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> Fit | None:
    """Minimises the squared relative errors. Returns None unless the losses fall with both parameters and tokens."""
    grid = _Grid(parameters, tokens, losses)
    if (best := grid.fit(losses)) is None:
        return None
    fitted = best.loss(parameters, tokens)
    squares = np.square(fitted / losses - 1).sum()
    # A few residuals say little about the noise, so each resample draws its own level, as Student's t does.
    generator = np.random.default_rng(0)
    levels = np.sqrt(squares / generator.chisquare(len(losses) - COEFFICIENTS, RESAMPLES))
    noise = levels[:, None] * generator.standard_normal((RESAMPLES, len(losses) + 1))
    refits = [(grid.fit(fitted * (1 + errors[1:])), errors[0]) for errors in noise]
    if not (kept := [(*law, error) for law, error in refits if law is not None]):
        return None
    *coefficients, further = np.array(kept).T
    return Fit(best, Law(*coefficients), further)


class _Grid:
    """Solves the weighted least squares of E, A and B for every pair of exponents at once."""

    def __init__(self, parameters: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> None:
        self._units = parameters.min(), tokens.min()  # In these units the three columns are equally large.
        self._weights = 1 / losses
        self._alpha, self._beta = (x.ravel() for x in np.meshgrid(EXPONENTS, EXPONENTS))
        of_size = (self._units[0] / parameters) ** self._alpha[:, None]
        of_tokens = (self._units[1] / tokens) ** self._beta[:, None]
        self._columns = np.stack([np.ones_like(of_size), of_size, of_tokens], axis=1) * self._weights
        self._inverse = np.linalg.pinv(self._columns.transpose(0, 2, 1))

    def fit(self, losses: np.ndarray) -> Law | None:
        targets = losses * self._weights
        count = len(targets)
        solutions = (self._inverse.reshape(-1, count) @ targets).reshape(-1, 3)
        explained = np.einsum("gc,gc->g", solutions, (self._columns.reshape(-1, count) @ targets).reshape(-1, 3))
        is_valid = (solutions[:, 0] >= 0) & (solutions[:, 1] > 0) & (solutions[:, 2] > 0)
        if not is_valid.any():
            return None
        best = np.where(is_valid, explained, -np.inf).argmax()
        (E, A, B), alpha, beta = solutions[best], self._alpha[best], self._beta[best]
        return Law(E, A * self._units[0] ** alpha, alpha, B * self._units[1] ** beta, beta)
