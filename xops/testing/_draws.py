"""Compares the ops that draw: by their distribution, and by what must hold of every draw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from xops._results import NextToken
from xops._sampling.penalties import BANS, PENALTIES
from xops.reference._sampling import log_softmax
from xops.testing._candidate import Candidate
from xops.testing._case import Case
from xops.testing._filtering import adjusted, distributions, rounding_of
from xops.testing._outcome import Mismatch, Outcome, check_close, check_form, tolerance
from xops.testing._repeats import compare_calls, repeated
from xops.testing._statistics import Distribution, Evidence, check_possible

LEAST_P = 1e-9
"""A right sampler falls below this in at most one case of a billion."""
_MOST_NOISE, _MOST_COPIES = 1 << 25, 1 << 19


def expected(case: Case) -> list[Distribution]:
    """Raises for a case that the op would refuse."""
    if np.max(case.values.get("top_logprobs", 0)) > case.data.shape[-1]:
        raise ValueError("A row has too few classes.")
    if "draft_probs" in case.values:
        drafts = case.values["draft_tokens"]
        weights = np.take_along_axis(case.values["draft_probs"], drafts.clip(0)[..., None], -1)
        if not ((weights[..., 0] > 0) | (drafts < 0)).all() or np.isnan(weights).any():
            raise ValueError("A draft has no weight.")
    return distributions(case)


def with_more_draws(case: Case) -> Case:
    """Up to 32 times as many, as far as memory allows."""
    draws = case.copies * case.values.get("num_samples", 1)
    elements = sum(np.size(value) for value in case.values.values())
    factor = int(np.clip(_MOST_NOISE // (draws * elements), 1, 32))
    if case.op == "categorical" and case.values.get("replace", True):
        return case.but(num_samples=draws * factor)
    return dataclasses.replace(case, copies=min(case.copies * factor, _MOST_COPIES))


def _indices(name: str, got: np.ndarray, shape: tuple[int, ...], candidate: Candidate) -> None:
    try:
        check_form(name, got, np.empty(shape, candidate.index))
    except Mismatch as mismatch:
        mismatch.expected = None
        raise


def _check_logprobs(name: str, got: np.ndarray, logp: np.ndarray, case: Case, slack: float) -> None:
    """A log-probability is a difference of scaled logits, and has their rounding."""
    dtype = np.dtype(np.float64 if case.data.dtype == np.float64 else np.float32)
    allowed = (
        tolerance(dtype) + 2 * max(map(rounding_of, (case, adjusted(case)))) - np.log1p(-slack)
    )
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
    rest = np.where(np.arange(len(of.p)) == top, -np.inf, of.logp)
    if draws.shape[1] > 1 and np.exp(rest).sum() > 0:
        after = of._replace(logp=log_softmax(rest), slack=of.slack / np.exp(rest).sum())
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
    samples, *logprobs = candidate.arrays(names, candidate(repeated(case)))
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
        logp = np.array([of.logp for of in rows])[row, samples]
        _check_logprobs(names[1], got, logp, case, max(of.slack for of in rows))
    return evidence


def _next_token(case: Case, rows: list[Distribution], candidate: Candidate) -> Evidence:
    result = candidate(repeated(case))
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
    logp = log_softmax(case.data) if is_raw else np.array([of.logp for of in rows])
    slack, row = 0 if is_raw else max(of.slack for of in rows), np.arange(len(token)) % len(rows)
    counts = np.broadcast_to(case.values.get("top_logprobs", 0), len(rows))
    top = np.argsort(-logp, kind="stable")[row, : counts.max()]
    is_wanted, logprob = np.arange(counts.max()) < counts[row, None], logp[row, token]
    top_logprobs = np.where(is_wanted, logp[row[:, None], top], -np.inf)
    rank = 1 + (logp[row] > logprob[:, None]).sum(1)
    wanted = NextToken(token, logprob, rank, np.where(is_wanted, top, -1), top_logprobs)
    for name, array in got.items():
        if slack and name.startswith("top"):
            continue  # Rounding decides which classes these hold.
        if "logprob" in name:
            _check_logprobs(name, array, getattr(wanted, name), case, slack)
        else:
            # Any class of no probability may fill the list.
            is_free = name == "top_tokens" and is_wanted & (top_logprobs == -np.inf)
            scale = np.where(is_free, np.inf, 1)
            check_close(name, array, candidate.indexed(getattr(wanted, name)), scale=scale)
    return evidence


def _drafted(case: Case) -> dict[str, Any]:
    """With `draft_probs`, each copy of a request has drafts of its own, drawn from them."""
    arguments = repeated(case)
    if "draft_probs" in arguments:
        probs, rng = case.values["draft_probs"], np.random.default_rng([case.copies, 3, 1, 4])
        ends = probs.cumsum(-1, np.float64).reshape(-1, probs.shape[-1])
        drawn = np.stack(
            [row.searchsorted(row[-1] * rng.random(case.copies), "right") for row in ends], 1
        )
        padding = arguments["draft_tokens"] < 0
        arguments["draft_tokens"] = np.where(padding, -1, drawn.reshape(padding.shape))
    return arguments


def _check_layout(tokens: np.ndarray, counts: np.ndarray, arguments: dict[str, Any]) -> None:
    drafts = np.pad(arguments["draft_tokens"], [(0, 0), (0, 1)], constant_values=-1)
    stops = np.atleast_2d(arguments.get("stop_tokens", [-1]))[:, None]
    goes_on = (tokens >= 0) & (tokens == drafts) & ~(tokens[..., None] == stops).any(-1)
    is_real = np.arange(tokens.shape[1]) < counts[:, None]
    wrong = (counts != 1 + goes_on.argmin(1)) | ((tokens != -1) != is_real).any(1)
    if wrong.any():
        i = wrong.argmax()
        raise Mismatch(
            "wrong layout of tokens",
            f"{tokens[i].tolist()} with count {counts[i]} for the drafts {drafts[i, :-1].tolist()}"
            "; expected the accepted drafts, one more token unless one of them stops, and then -1",
        )


def _verify_draft(case: Case, rows: list[Distribution], candidate: Candidate) -> Evidence:
    arguments, (requests, places, classes) = _drafted(case), case.data.shape
    names = ["tokens", "counts", "the logprobs"][: 2 + case.values.get("return_logprobs", False)]
    tokens, counts, *logprobs = candidate.arrays(names, candidate(arguments))
    drafts, evidence = arguments["draft_tokens"], Evidence()
    _indices("tokens", tokens, (len(drafts), places), candidate)
    _indices("counts", counts, (len(drafts),), candidate)
    _check_layout(tokens, counts, arguments)
    uses_history = any(name in case.values for name in PENALTIES + BANS)
    for request, at in np.ndindex(requests, places):
        of, where = rows[request * places + at], f"position {at} of row {request}"
        own, usual = drafts[request::requests], case.values["draft_tokens"][request]
        reached = counts[request::requests] > at
        if uses_history:  # The distribution is known only after the case's own drafts.
            reached &= (own[:, :at] == usual[:at]).all(1)
        drawn = tokens[request::requests, at][reached]
        evidence.fit(drawn, of, where)
        if at < places - 1 and usual[at] >= 0:
            q = case.values.get("draft_probs")
            q = np.arange(classes) == usual[at] if q is None else q[request, at]
            rate = np.minimum(of.p[: len(q)], q[:classes] / q.sum()).sum()
            hits = (drawn == own[reached, at]).sum()
            evidence.rate(hits, len(drawn), rate, of, lambda _: f"{where} accepted its draft")  # noqa: B023
    for got in logprobs:
        row = np.arange(len(tokens))[:, None] % requests
        logp = log_softmax(case.data)[row, np.arange(places), tokens.clip(max=classes - 1)]
        _check_logprobs(names[2], got, np.where(tokens < 0, 0, logp), case, 0)
    return evidence


SAMPLERS: dict[str, Callable[[Case, list[Distribution], Candidate], Evidence]] = {
    "categorical": _categorical,
    "next_token": _next_token,
    "verify_draft": _verify_draft,
}


def compare(case: Case, rows: list[Distribution], candidate: Candidate) -> Outcome:
    try:
        evidence = SAMPLERS[case.op](case, rows, candidate)
        if "two-calls" in case.kinds:
            compare_calls(case, candidate, evidence)
    except Mismatch as mismatch:
        return Outcome(p_value=0.0, mismatch=mismatch)
    failed = evidence.p_value < LEAST_P
    return Outcome(p_value=evidence.p_value, mismatch=evidence.worst if failed else None)
