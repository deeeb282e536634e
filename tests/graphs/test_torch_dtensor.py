"""DTensors over two ranks, which are processes on this machine."""

from support import free_port, run

SCRIPT = """
import pytest, torch, xops
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
x, d = torch.randn(5, 4, 6), torch.randint(0, 4, (5, 4))
d[4] = 5
cases = {
    "expand": lambda x, d, v: xops.expand(x, d, pad_value=v, return_lengths=True),
    "one duration": lambda x, d, v: [xops.expand(x, 2, axis=1)],
    "pool": lambda x, d, v: [xops.pool_by_duration(x, d, axis=-1)],
    "gaussian": lambda x, d, v: [xops.gaussian_expand(x, d, delta=v)],
    "durations": lambda x, d, v: [xops.alignment(d), xops.scale_durations(d, [1, 2, 3, 4, 0.5])],
    "slices": lambda x, d, v: [xops.select(x, 1, 2), xops.strided_slice(x, [2], [1], [9], [2])],
    "one seed": lambda x, d, v: xops.categorical(logits=x, seed=3, temperature=v, return_logprobs=True),
    "each row": lambda x, d, v: [xops.categorical(logits=x, seed=d, top_k=d), xops.filter_logits(x, top_k=d)],
    "step": lambda x, d, v: xops.next_token(x, generated=d[..., None], presence_penalty=v, seed=3, top_logprobs=2),
    "decoding": lambda x, d, v: [xops.adjust_logits(x, bias=v), *xops.verify_draft(x, d[:, 1:], seed=3)],
    "speculation": lambda x, d, v: xops.verify_draft(x, d[:, 1:], generated=d, bitmask=(d[..., None] | 48).int(), min_tokens=5, stop_tokens=d[:, :1], seed=3, return_logprobs=True),
    "scores": lambda x, d, v: [*xops.logprobs(x, d, temperature=v, return_entropy=True), xops.scale_durations(d + 1, total=d[:, 0])],
}

def outcome(case, place):
    data, v = place(x).requires_grad_(), torch.tensor(0.7, requires_grad=True)
    results = list(case(data, place(d), v))
    losses = [r.nan_to_num(0, 0, 0).square().sum() for r in results if r.requires_grad]
    if losses:
        sum(losses).backward()
    return results, [g for g in (data.grad, v.grad) if g is not None]

for placement in (Replicate(), Shard(0)):
    def place(t):
        return distribute_tensor(t.clone(), mesh, [placement])
    for name, case in cases.items():
        (results, gradients), expected = outcome(case, place), outcome(case, torch.clone)
        assert all(r.placements == (placement,) for r in results), name
        got = [t.full_tensor() if hasattr(t, "placements") else t for t in (*results, *gradients)]
        torch.testing.assert_close(got, [*expected[0], *expected[1]], msg=lambda m: name + m)

sharded = distribute_tensor(x, mesh, [Shard(0)])
with CommDebugMode() as seen:
    xops.expand(sharded, d), xops.categorical(logits=sharded, seed=1, check=False)
assert seen.get_total_counts() == 0

def spoilt(t, value):
    t = t.clone()
    t[3, 0] = value
    return t

def by_rows(t):
    return distribute_tensor(t, mesh, [Shard(0)])

nan = by_rows(spoilt(x, torch.nan))
for words, call in {
    "Row 3, 0 of logits": lambda: xops.categorical(logits=nan, seed=1),
    "Row 3, 0 of logits holds": lambda: xops.verify_draft(nan, d[:, 1:], seed=1),
    "Row 3 of scores": lambda: xops.monotonic_durations(nan.mT),
    "durations.3, 0. is -1": lambda: xops.pool_by_duration(sharded, spoilt(d, -1)),
    "durations.3, 0. is -2": lambda: xops.scale_durations(by_rows(spoilt(d, -2))),
    "top_k.3, 0. is -2": lambda: xops.filter_logits(sharded, top_k=spoilt(d, -2)),
    "generated.3, 0, 0. is 9": lambda: xops.next_token(sharded, generated=spoilt(d, 9)[..., None]),
    r"exactly one for each row: \\(5, 4\\)": lambda: xops.categorical(logits=sharded, seed=[[1, 2, 3, 4]]),
    "at most 64 bits": lambda: xops.verify_draft(sharded, d[:, 1:], seed=[1, 2, 3, 2**70, 4], check=False),
}.items():
    with pytest.raises(ValueError, match=words):
        call()

# Each rank has one row.
flat = torch.zeros(2, 1000)
assert torch.equal(xops.adjust_logits(by_rows(flat), bitmask=[None, None]).full_tensor(), flat)
for seed in ([5], [5, 6]):
    drawn = xops.categorical(logits=by_rows(flat), seed=seed).full_tensor()
    assert torch.equal(drawn, xops.categorical(logits=flat, seed=seed))

torch.manual_seed(mesh.get_rank())
drawn = xops.categorical(logits=distribute_tensor(x, mesh)).to_local()
both = [torch.empty_like(drawn) for _ in range(2)]
torch.distributed.all_gather(both, drawn)
assert torch.equal(*both)
assert torch.equal(xops.expand(x, distribute_tensor(d, mesh, [Shard(0)])), xops.expand(x, d))

for refused in (
    lambda: xops.categorical(logits=distribute_tensor(x, mesh, [Shard(2)]), seed=0),
    lambda: xops.select(sharded, 0, 1),
    lambda: xops.as_strided(sharded, [2], [1]),
    lambda: xops.expand(sharded, [1] * 5),
):
    with pytest.raises(ValueError, match="redistribute"):
        refused()
print("agreed")
torch.distributed.destroy_process_group()
"""


def test_replicated_and_batch_sharded_equal_the_whole(tmp_path):
    (tmp_path / "ranks.py").write_text(SCRIPT)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run("-m", "torch.distributed.run", *launch, tmp_path / "ranks.py").count("agreed") == 2
