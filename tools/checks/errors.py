"""How far one set of predictions is from another, and the table that says so."""

from collections.abc import Iterable

import numpy as np

from checks.program import Floats, Integers

Statistics = dict[str, float]
FEWEST_TOKENS = 10  # fewer could all be flipped by chance, so their expert is not judged alone


def centred(rows: Floats) -> Floats:
    """A shift of a whole row changes no probability. Without it, logits can be compared with
    log-probabilities."""
    return rows - rows.mean(1, keepdims=True)


def position_errors(got: Floats, want: Floats) -> Floats:
    """The mean absolute error of each row."""
    return np.abs(centred(got - want)).mean(1)


def position_drifts(got: Floats, want: Floats, wrong: Floats) -> Floats:
    """How far each row is along the way from `want` (0) to `wrong` (1). Rounding errs mostly in
    other directions, so this shows a fault that is smaller than it."""
    way = centred(wrong - want)
    return ((got - want) * way).sum(1) / ((way * way).sum(1) + 1e-30)


def pooled(errors: Floats) -> Statistics:
    """The median sees what is wrong everywhere, and the mean what is far wrong in places."""
    return {"median": float(np.median(errors)), "mean": float(errors.mean())}


def worst_expert(errors: Floats, picks: Iterable[Integers]) -> Statistics:
    """Sees one wrong expert among hundreds. `picks` has [T, experts used] for each layer.

    Rounding flips a choice of expert for up to a third of the tokens, which moves them as far as
    a wrong expert would. But a wrong expert moves all that use it, so take their 5th percentile.
    """
    users = (errors[(layer == e).any(1)] for layer in picks for e in np.unique(layer))
    least = [np.percentile(some, 5, method="lower") for some in users if len(some) >= FEWEST_TOKENS]
    return {"worst expert": float(np.max(least))}


def within(found: Statistics, limits: Statistics) -> bool:
    """Phrased so that a NaN is not."""
    return all(found[name] <= limit for name, limit in limits.items())


def times(statistics: Statistics, factor: float) -> Statistics:
    return {name: factor * value for name, value in statistics.items()}


def print_heading(title: str, statistics: Statistics) -> None:
    print(f"\n{title:<52}" + "".join(f"{name:>14}" for name in statistics))


def print_row(label: str, statistics: Statistics, verdict: str = "") -> None:
    figures = "".join(f"{value:14.2e}" for value in statistics.values())
    print(f"  {label:<50}{figures}  {verdict}".rstrip(), flush=True)


def judge(label: str, found: Statistics, limits: Statistics) -> bool:
    passed = within(found, limits)
    print_row(label, found, "ok" if passed else "FAILED")
    return passed


def conclude(verdicts: list[bool]) -> int:
    """Prints the count, and returns the exit status."""
    print(f"{verdicts.count(True)} passed, {verdicts.count(False)} failed")
    return int(not all(verdicts))
