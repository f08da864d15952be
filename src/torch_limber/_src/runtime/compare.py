"""`LIMBER_DEBUG=check`: compares what a cut gave with what its calls give one at a time, when XLA can fuse nothing."""

import itertools
import warnings
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from .. import sites
from ..graph.slots import position_of
from ..xla.dtypes import is_inexact
from .attempt import Attempt, Job

_ADVICE = (
    "Unless the result hangs on rounding, as a tie or an ill-conditioned problem does, XLA has miscompiled the "
    "operators up to that one: please report it. A call of torch_limber.sync() between them avoids it."
)


def with_reference(job: Job, attempt: Attempt, reference: Attempt, counts: dict[int, int]) -> None:
    """Warns of the first difference. Only results that are kept count: to return others would change what XLA does."""
    (failure, _), (expected_failure, expected_counts) = attempt.wait(), reference.wait()
    differences = [
        (job.graph.counts[index].position, f"found the size {count}, against {expected}")
        for (index, count), expected in zip(counts.items(), expected_counts)
        if count != expected and not expected_failure
    ]
    if (failure and failure.position) != (expected_failure and expected_failure.position):
        differences += [(failure.position, "raised an error, against none")] if failure else []
        differences += [(expected_failure.position, "passed, against an error")] if expected_failure else []
    elif not (failure or differences):
        differences += itertools.islice(_in_values(job, attempt.results, reference.results, counts), 1)
    if differences:
        position, what = min(differences)
        label, site = job.sources[position]
        message = f"{label} at {sites.describe(site)} {what} when the calls run one at a time. {_ADVICE}"
        warnings.warn(f"LIMBER_DEBUG=check: {message}", RuntimeWarning, stacklevel=1)


def _in_values(
    job: Job, got: Mapping[int, jax.Array], expected: Mapping[int, jax.Array], counts: dict[int, int]
) -> Iterator[tuple[int, str]]:
    for slot, value in sorted(job.outputs.items()):
        real = tuple(map(slice, value.form.substituted(counts).sizes))
        one, other = (np.asarray(side[slot])[real] for side in (got, expected))
        if (wrong := _differing(one, other)).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            what = (
                f"differs in {wrong.sum()} of {wrong.size} values. At {list(at)} it is {one[at]}, against {other[at]}"
            )
            yield position_of(slot), what


def _differing(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if not is_inexact(got.dtype):
        return np.asarray(got != expected)
    epsilon = float(jax.numpy.finfo(got.dtype).eps)
    got, expected = (
        array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) for array in (got, expected)
    )
    # Terms that cancel leave errors as large as those of the largest value, or of a value near 1 if all cancel.
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return ~np.isclose(got, expected, epsilon**0.5, epsilon * 32 * largest + min(epsilon * 8, 1e-4), equal_nan=True)
