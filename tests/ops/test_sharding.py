"""Arrays on a mesh of 8 CPU devices. What crosses between them is read from the compiled program."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close

import xops

pytestmark = pytest.mark.host_only

RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 6, 40)).astype("f4")
DURATIONS = RNG.integers(0, 4, (8, 6)).astype("i4")

OPS = {
    "expand": lambda x, d: xops.expand(x, d, max_len=12, return_lengths=True),
    "expand's gradient": lambda x, d: jax.grad(lambda x: xops.expand(x, d, max_len=12).sum())(x),
    "scale": lambda x, d: xops.scale_durations(d, 1.3, rounding="cumulative"),
    "alignment": lambda x, d: xops.alignment(d, max_len=12),
    "pool": lambda x, d: xops.pool_by_duration(x, d),
    "gaussian": lambda x, d: xops.gaussian_expand(x, d, max_len=12),
    "slice": lambda x, d: xops.strided_slice(x, [2], [None], [3], [-2]),
    "select": lambda x, d: xops.select(x, 1, 2),
    "sample": lambda x, d: xops.categorical(logits=x, seed=1, return_logprobs=True),
    "decode": lambda x, d: xops.categorical(logits=x, seed=d, top_k=3 * d, top_p=0.8),
    "resample": lambda x, d: xops.categorical(logits=x, seed=1, num_samples=9, method="systematic"),
    "distinct": lambda x, d: xops.categorical(logits=x, seed=1, num_samples=2, replace=False),
    "filter": lambda x, d: xops.filter_logits(x, top_k=5),
    "adjust": lambda x, d: xops.adjust_logits(x, generated=d[..., None], repetition_penalty=2),
    "step": lambda x, d: xops.next_token(
        x, generated=d[..., None], presence_penalty=1, seed=d, top_k=5, top_logprobs=2
    ),
    "verify": lambda x, d: xops.verify_draft(x, d[:, 1:], draft_probs=x[:, 1:] ** 2, seed=d[:, 0]),
    "speculate": lambda x, d: xops.verify_draft(
        x,
        d[:, 1:],
        generated=d,
        no_repeat_ngram_size=2,
        min_tokens=7,
        stop_tokens=d[:, :1],
        seed=d[:, 0],
        return_logprobs=True,
    ),
    "score": lambda x, d: xops.logprobs(x, d, return_entropy=True),
    "score's gradient": lambda x, d: jax.grad(lambda x: xops.logprobs(x, d).sum())(x),
    "total": lambda x, d: xops.scale_durations(d, total=d[:, 0] + 9, min_duration=1),
}
_COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\S*\("


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((8,), ("m",), (request.param,), devices=jax.devices("cpu"))


def spread(x, mesh, *axes):
    return jax.device_put(x, NamedSharding(mesh, P(*axes)))


def exchanged(compiled):
    """The elements in the result of each collective, times the trips of the loops around it."""
    blocks = re.findall(r"^(ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", compiled.as_text(), re.M | re.S)
    bodies = {"entry" if entry else name: body for entry, name, body in blocks}

    def walk(name):
        for line in bodies[name].splitlines():
            for types in re.findall(_COLLECTIVE, line):
                for sizes in re.findall(r"\[([\d,]*)\]", types):
                    yield math.prod(map(int, re.findall(r"\d+", sizes)))
            inner = [
                n
                for callee in re.findall(r"%([\w.-]+)", line)
                if callee in bodies
                for n in walk(callee)
            ]
            if inner and " while(" in line:
                inner = inner * int(re.search(r'known_trip_count":\{"n":"(\d+)', line)[1])
            yield from inner

    return list(walk("entry"))


def assert_by_rows(results, expected, mesh):
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert got.sharding.is_equivalent_to(NamedSharding(mesh, P("m")), got.ndim)
        assert_close(got, wanted)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("mesh", [AxisType.Explicit], indirect=True, ids=["explicit"])
def test_a_sharded_batch_stays_sharded_with_no_collective(mesh, name):
    check_by_rows(mesh, name)


@pytest.mark.parametrize("name", ["expand", "expand's gradient", "slice", "sample"])
@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True, ids=["auto"])
def test_the_same_with_automatic_axes(mesh, name):
    check_by_rows(mesh, name)


@pytest.mark.parametrize("name", ["expand's gradient", "pool"])
@pytest.mark.parametrize("mesh", [AxisType.Auto], indirect=True, ids=["auto"])
def test_sums_keep_to_their_shards_where_the_kernel_sees_no_mesh(mesh, name):
    placed = jax.jit(OPS[name], in_shardings=NamedSharding(mesh, P("m")))
    compiled = placed.lower(X, DURATIONS).compile()
    assert not exchanged(compiled)
    assert_by_rows(compiled(X, DURATIONS), OPS[name](X, DURATIONS), mesh)
    mapped = jax.shard_map(OPS[name], mesh=mesh, in_specs=P("m"), out_specs=P("m"))
    assert_by_rows(jax.jit(mapped)(X, DURATIONS), OPS[name](X, DURATIONS), mesh)


def check_by_rows(mesh, name):
    args = spread(X, mesh, "m"), spread(DURATIONS, mesh, "m")
    with jax.set_mesh(mesh):
        compiled = jax.jit(OPS[name]).lower(*args).compile()
    assert not exchanged(compiled)
    assert_by_rows(compiled(*args), OPS[name](X, DURATIONS), mesh)


@pytest.mark.parametrize("name", ["expand", "select"])
@pytest.mark.parametrize("lesser", ["host", "sharded"])
def test_eagerly(mesh, name, lesser):
    durations = DURATIONS if lesser == "host" else spread(DURATIONS, mesh, "m")
    assert_by_rows(OPS[name](spread(X, mesh, "m"), durations), OPS[name](X, DURATIONS), mesh)


def test_an_open_length_and_a_check_read_the_durations(mesh):
    durations = spread(DURATIONS, mesh, "m")
    assert_by_rows(xops.expand(spread(X, mesh, "m"), durations), xops.expand(X, DURATIONS), mesh)
    with pytest.raises(ValueError, match=r"durations\[0, 0\] is -"):
        xops.expand(spread(X, mesh, "m"), durations - 9)


@pytest.mark.parametrize("name", sorted(set(OPS) - {"sample", "resample", "distinct", "decode"}))
def test_inside_shard_map(name):
    mesh = jax.make_mesh((8,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu"))
    mapped = jax.jit(jax.shard_map(OPS[name], mesh=mesh, in_specs=P("m"), out_specs=P("m")))
    assert_by_rows(mapped(X, DURATIONS), OPS[name](X, DURATIONS), mesh)


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.5},
        {"top_k": 4, "min_p": 0.1},
        {"num_samples": 50},
        {"num_samples": 2, "replace": False},
    ],
    ids=str,
)
def test_sampling_inside_shard_map(options):
    mesh = jax.make_mesh((8,), ("m",), (AxisType.Auto,), devices=jax.devices("cpu"))
    logits, seeds = RNG.normal(size=(8, 8200)).astype("f4"), np.arange(8, dtype="i4")

    def sample(logits, seeds):
        return xops.categorical(logits=logits, seed=seeds, **options)

    mapped = jax.jit(jax.shard_map(sample, mesh=mesh, in_specs=P("m"), out_specs=P("m")))
    assert_by_rows(mapped(logits, seeds), sample(logits, seeds), mesh)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (AxisType.Auto, {}),
        (AxisType.Explicit, {"top_k": 50, "top_p": 0.9}),
        (AxisType.Auto, {"top_p": 0.9}),
    ],
    indirect=["mesh"],
    ids=str,
)
def test_sharded_classes_are_sampled_without_gathering_them(mesh, options):
    logits = (RNG.normal(size=(8, 128256)) * 3).astype("f4")
    sharded = spread(logits, mesh, None, "m")

    def sample(logits, step):
        return xops.categorical(logits=logits, seed=7, step=step, **options)

    compiled = jax.jit(sample).lower(sharded, jnp.int32(0)).compile()
    assert 0 < sum(exchanged(compiled)) < logits.size / 20
    for step in range(4):
        assert_close(compiled(sharded, jnp.int32(step)), sample(logits, step), 0)
    if not options:
        assert_close(sample(sharded, 0), sample(logits, 0), 0)


@pytest.mark.parametrize(
    ("mesh", "op"),
    [(AxisType.Auto, "step"), (AxisType.Explicit, "verify"), (AxisType.Explicit, "score")],
    indirect=["mesh"],
)
def test_nor_does_decoding_gather_them(mesh, op):
    logits = (RNG.normal(size=(4, 2, 128256)) * 3).astype("f4")
    likely = logits.argsort()[..., -9:]
    request = {"generated": likely, "repetition_penalty": 1.2, "bias": {7: 20}, "top_logprobs": 5}
    request["bitmask"] = RNG.integers(-(2**31), 2**31, (4, 2, 4008)).astype("i4")

    def decode(x):
        if op == "step":
            return xops.next_token(x, **request, seed=7, top_k=50, top_p=0.9)
        if op == "score":
            return xops.logprobs(x, likely, return_entropy=True)
        return xops.verify_draft(x, likely[:, :1, -1], draft_probs=jnp.exp(x[:, 1:]), seed=7)

    sharded = spread(logits, mesh, None, None, "m")
    compiled = jax.jit(decode).lower(sharded).compile()
    assert 0 < sum(exchanged(compiled)) < logits.size / 10
    for got, expected in zip(compiled(sharded), decode(logits), strict=True):
        assert_close(got, expected)


def test_an_array_on_another_cpu_device_stays_there():
    device = jax.devices("cpu")[3]
    assert xops.expand(jax.device_put(X, device), DURATIONS).device == device
