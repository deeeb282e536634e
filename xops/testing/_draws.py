"""Compares the ops that draw: by their distribution, and by what must hold of every draw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from xops._results import NextToken
from xops.reference._sampling import log_softmax
from xops.testing._candidate import Candidate
from xops.testing._case import Case
from xops.testing._outcome import Mismatch, Outcome, check_close, check_form, tolerance
from xops.testing._statistics import Distribution, Evidence, check_possible
from xops.testing._values import filtered_both_ways

LEAST_P = 1e-9
"""A right sampler falls below this in at most one case of a billion."""
_MOST_NOISE, _MOST_COPIES = 1 << 25, 1 << 19


def distributions(case: Case) -> list[Distribution]:
    """One for each row of logits. Raises for a case that the op would refuse."""
    rounding = float(jnp.finfo(case.data.dtype).eps) + 1e-4
    if case.op == "next_token":
        case = case.but(logits=case.reference("adjust_logits"))
    fewest, most = (x.reshape(-1, x.shape[-1]) for x in filtered_both_ways(case))
    needed = 1 if case.values.get("replace", True) else case.values["num_samples"]
    if (np.isfinite(fewest).sum(1) < needed).any() or case.values.get(
        "top_logprobs", 0
    ) > most.shape[1]:
        raise ValueError("A row has too few classes.")
    if "draft_probs" in case.values and not (case.values["draft_probs"].sum(-1) > 0).all():
        raise ValueError("A row of draft_probs has no mass.")
    return [
        Distribution(p, np.isfinite(wide), p[wide > narrow].sum(), rounding)
        for p, narrow, wide in zip(np.exp(log_softmax(most)), fewest, most, strict=True)
    ]


def with_more_draws(case: Case) -> Case:
    """Up to 32 times as many, as far as memory allows."""
    draws = case.copies * case.values.get("num_samples", 1)
    factor = int(np.clip(_MOST_NOISE // (draws * case.data.size), 1, 32))
    if case.op == "categorical" and case.values.get("replace", True):
        return case.but(num_samples=draws * factor)
    return dataclasses.replace(case, copies=min(case.copies * factor, _MOST_COPIES))


def _repeated(case: Case) -> dict[str, Any]:
    return {
        name: np.concatenate([value] * case.copies) if isinstance(value, np.ndarray) else value
        for name, value in case.arguments().items()
    }


def _indices(name: str, got: np.ndarray, shape: tuple[int, ...], candidate: Candidate) -> None:
    try:
        check_form(name, got, np.empty(shape, candidate.index))
    except Mismatch as mismatch:
        mismatch.expected = None
        raise


def _check_logprobs(name: str, got: np.ndarray, logp: np.ndarray, case: Case, slack: float) -> None:
    """A log-probability is a difference of scaled logits, and has their rounding."""
    largest = np.abs(case.data[np.isfinite(case.data)].astype(np.float64)).max()
    dtype = np.dtype(np.float64 if case.data.dtype == np.float64 else np.float32)
    allowed = tolerance(dtype) + 1e-6 * largest - np.log1p(-slack)
    check_close(name, got, logp.astype(dtype), allowed)


def _check_spread(draws: np.ndarray, of: Distribution, where: str) -> None:
    """Stratified and systematic draws ascend, and follow the running sum to within one draw."""
    check_possible(draws, of, where)
    shares = np.bincount(draws, minlength=len(of.p)) / len(draws)
    allowed = 1 / len(draws) + of.slack + of.rounding + 2e-8 * len(of.p)
    if (np.diff(draws) < 0).any() or np.abs((shares - of.p).cumsum()).max() > allowed:
        detail = f"the draws of {where} do not ascend evenly"
        raise Mismatch("wrong distribution", detail, of.p.round(4), shares.round(4))


def _fit_distinct(evidence: Evidence, draws: np.ndarray, of: Distribution, where: str) -> None:
    """`draws` is `(copies, num_samples)`."""
    check_possible(draws.ravel(), of, where)
    if (np.diff(np.sort(draws)) == 0).any():
        raise Mismatch("repeated draw", f"{where} gave a class twice, with replace=False")
    evidence.fit(draws[:, 0], of, f"the first draw of {where}")
    top = of.p.argmax()
    rest = np.where(np.arange(len(of.p)) == top, 0, of.p)
    if draws.shape[1] > 1 and rest.sum() > 0:
        after = of._replace(p=rest / rest.sum(), slack=of.slack / rest.sum())
        evidence.fit(draws[draws[:, 0] == top, 1], after, f"the draw after class {top} in {where}")


def _fit_rows(evidence: Evidence, draws: np.ndarray, rows: list[Distribution]) -> None:
    """`draws` has the independent draws of each row."""
    for i, (row, of) in enumerate(zip(draws, rows, strict=True)):
        evidence.fit(row, of, f"row {i}")
        half = len(row) // 2
        pairs = row[: 2 * half : 2], row[1::2]
        evidence.independence(*pairs, of, of, f"successive draws of row {i}")
        if i:
            evidence.independence(draws[0], row, rows[0], of, f"rows 0 and {i}")


def _categorical(case: Case, rows: list[Distribution], candidate: Candidate) -> Evidence:
    names = ["the samples", "the logprobs"][: 1 + case.values.get("return_logprobs", False)]
    samples, *logprobs = candidate.arrays(names, candidate(_repeated(case)))
    _indices(names[0], samples, (case.copies * len(rows), case.values["num_samples"]), candidate)
    evidence = Evidence()
    if not case.values.get("replace", True):
        for i, of in enumerate(rows):
            _fit_distinct(evidence, samples[i :: len(rows)], of, f"row {i}")
    elif case.values.get("method", "iid") != "iid":
        for i, of in enumerate(rows):
            _check_spread(samples[i], of, f"row {i}")
    else:
        _fit_rows(evidence, samples, rows)
    for got in logprobs:
        row = np.arange(len(samples))[:, None] % len(rows)
        logp = np.log([of.p for of in rows])[row, samples]
        _check_logprobs(names[1], got, logp, case, max(of.slack for of in rows))
    return evidence


def _next_token(case: Case, rows: list[Distribution], candidate: Candidate) -> Evidence:
    result = candidate(_repeated(case))
    parts = dict(
        zip(NextToken._fields, result if isinstance(result, tuple) else [result], strict=False)
    )
    # A candidate may return the token alone, or fewer fields, unless an option asks for them.
    asked = {"token", *["logprob"] * ("logprobs" in case.values)}
    asked |= {"top_tokens", "top_logprobs"} if "top_logprobs" in case.values else set()
    names = [name for name in NextToken._fields if name in asked or parts.get(name) is not None]
    got = {name: candidate.array(name, parts.get(name)) for name in names}
    token, evidence = got.pop("token"), Evidence()
    _indices("token", token, (case.copies * len(rows),), candidate)
    _fit_rows(evidence, token.reshape(-1, len(rows)).T, rows)

    is_raw = case.values.get("logprobs", "raw") == "raw"
    logp = log_softmax(case.data) if is_raw else np.log([of.p for of in rows])
    slack, row = 0 if is_raw else max(of.slack for of in rows), np.arange(len(token)) % len(rows)
    top = np.argsort(-logp, kind="stable")[row, : case.values.get("top_logprobs", 0)]
    logprob = logp[row, token]
    expected = NextToken(
        token, logprob, 1 + (logp[row] > logprob[:, None]).sum(1), top, logp[row[:, None], top]
    )
    for name, array in got.items():
        if slack and name.startswith("top"):
            continue  # Rounding decides which classes these hold.
        if "logprob" in name:
            _check_logprobs(name, array, getattr(expected, name), case, slack)
        else:
            check_close(name, array, candidate.indexed(getattr(expected, name)))
    return evidence


def _drafted(case: Case) -> dict[str, Any]:
    """With `draft_probs`, each copy of a request has drafts of its own, drawn from them."""
    arguments = _repeated(case)
    if "draft_probs" in arguments:
        probs, rng = (
            case.values["draft_probs"],
            np.random.default_rng(case.values.get("seed", 0) + 1),
        )
        ends = probs.cumsum(-1, np.float64).reshape(-1, probs.shape[-1])
        drawn = np.stack(
            [row.searchsorted(row[-1] * rng.random(case.copies), "right") for row in ends], 1
        )
        padding = arguments["draft_tokens"] < 0
        arguments["draft_tokens"] = np.where(padding, -1, drawn.reshape(padding.shape))
    return arguments


def _verify_draft(case: Case, rows: list[Distribution], candidate: Candidate) -> Evidence:
    arguments, (requests, places, _) = _drafted(case), case.data.shape
    drafts, place = arguments["draft_tokens"], np.arange(places)
    tokens, counts = candidate.arrays(["tokens", "counts"], candidate(arguments))
    _indices("tokens", tokens, (len(drafts), places), candidate)
    _indices("counts", counts, (len(drafts),), candidate)
    accepted = place[:-1] < counts[:, None] - 1
    wrong = (counts < 1) | (counts > places) | ((tokens == -1) != (place >= counts[:, None])).any(1)
    wrong |= (accepted & (tokens[:, :-1] != drafts)).any(1)
    if wrong.any():
        i = wrong.argmax()
        raise Mismatch(
            "wrong layout of tokens",
            f"{tokens[i].tolist()} with count {counts[i]} for the drafts {drafts[i].tolist()}; "
            "expected the accepted drafts, one further token, and then -1",
        )
    evidence = Evidence()
    for request, at in np.ndindex(requests, places):
        of, where = rows[request * places + at], f"position {at} of row {request}"
        lengths, draft = counts[request::requests], [*drafts[request], -1][at]
        evidence.fit(tokens[request::requests, at][lengths > at], of, where)
        if draft >= 0:
            q = case.values.get("draft_probs")
            q = np.arange(len(of.p)) == draft if q is None else q[request, at]
            hits, reached = (lengths > at + 1).sum(), (lengths > at).sum()
            rate = np.minimum(of.p, q / q.sum()).sum()
            evidence.rate(hits, reached, rate, of, lambda _: f"{where} accepted its draft")  # noqa: B023
    return evidence


SAMPLERS: dict[str, Callable[[Case, list[Distribution], Candidate], Evidence]] = {
    "categorical": _categorical,
    "next_token": _next_token,
    "verify_draft": _verify_draft,
}


def compare(case: Case, rows: list[Distribution], candidate: Candidate) -> Outcome:
    try:
        evidence = SAMPLERS[case.op](case, rows, candidate)
    except Mismatch as mismatch:
        return Outcome(p_value=0.0, mismatch=mismatch)
    failed = evidence.p_value < LEAST_P
    return Outcome(p_value=evidence.p_value, mismatch=evidence.worst if failed else None)
