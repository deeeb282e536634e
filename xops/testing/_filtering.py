"""The distribution that each row of a case leaves, and how far rounding may move it."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from xops.reference._sampling import log_softmax
from xops.testing._case import Case
from xops.testing._statistics import Distribution


def _by_position(case: Case) -> Case:
    """A case of `verify_draft` with a row for each position, whose earlier drafts are generated."""
    (rows, places, _), values = case.data.shape, dict(case.values)
    drafts = np.pad(values.pop("draft_tokens"), [(0, 0), (0, 1)], constant_values=-1)
    drafts = np.where(drafts < case.data.shape[-1], drafts, -1)
    values.pop("draft_probs", None)
    for name, value in values.items():
        if case.letters(name) == "bkv":
            values[name] = value.reshape(rows * places, -1)
        elif case.letters(name).startswith("b"):
            values[name] = value.repeat(places, 0)
    earlier = np.where(np.tri(places, k=-1, dtype=bool), drafts[:, None], -1).reshape(-1, places)
    values["generated"] = np.hstack([values.get("generated", earlier[:, :0]), earlier])
    return dataclasses.replace(case, values=values)


def adjusted(case: Case) -> Case:
    """With the logits `(rows, classes)` that the filters get."""
    case = _by_position(case) if case.op == "verify_draft" else case
    has_request = case.op in ("next_token", "verify_draft")
    return case.but(logits=case.reference("adjust_logits")) if has_request else case


def rounding_of(case: Case) -> float:
    """Float32's, of the largest logit once it is scaled."""
    temperatures = np.ravel(case.values.get("temperature", 1))
    largest = np.abs(case.data[np.isfinite(case.data)].astype(np.float64)).max(initial=0)
    return 5e-7 * largest / temperatures[temperatures > 0].min(initial=1)


def filtered_both_ways(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """The fewest and the most classes that top-p and min-p may keep, given float32's rounding."""
    margin = 1e-4 + 2e-8 * case.data.shape[-1] + rounding_of(case)
    top_p, min_p = np.array(case.values.get("top_p", 1)), np.array(case.values.get("min_p", 0))

    def filtered(factor: float) -> np.ndarray:
        share = np.where(top_p < 1, np.minimum(top_p * factor, 1), 1)
        bound = np.where(min_p < 1, np.minimum(min_p / factor, 1), 1)
        return case.but(top_p=share, min_p=bound).reference("filter_logits")

    return filtered(1 - margin), filtered(1 + margin)


def distributions(case: Case) -> list[Distribution]:
    """One for each row of logits. Raises for a case that the op would refuse."""
    eps, case = float(jnp.finfo(case.data.dtype).eps), adjusted(case)
    fewest, most = filtered_both_ways(case)
    needed = 1 if case.values.get("replace", True) else case.values["num_samples"]
    if (np.isfinite(fewest).sum(1) < needed).any():
        raise ValueError("A row has too few classes.")
    rounding = eps + 1e-4 + rounding_of(case)
    return [
        Distribution(logp, np.exp(logp)[wide > narrow].sum(), rounding)
        for logp, narrow, wide in zip(log_softmax(most), fewest, most, strict=True)
    ]
