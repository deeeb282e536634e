"""Imports, forks and many processes. Each test starts its own."""

import concurrent.futures

import pytest
from support import free_port, run, run_code


def test_importing_touches_nothing():
    run_code("""
        import logging, os, sys
        os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
        import jax
        from jax._src import xla_bridge
        before = dict(os.environ), dict(jax.config.values), logging.root.level
        import xops
        from xops import interop
        assert not {"torch", "paddle", "tensorflow", "onnx", "equinox"} & set(sys.modules)
        assert not xla_bridge.backends_are_initialized()
        assert (dict(os.environ), logging.root.level) == before[::2]
        assert all(jax.config.values[name] == value for name, value in before[1].items())

        xops.expand([1.0], [2])
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        assert not {"torch", "paddle", "tensorflow"} & set(sys.modules)
        assert not jax.config.jax_enable_x64

        x, d = [[0.0, 2.0], [3.0, 1.0]], [1, 2]
        xops.select(x, 0, 1), xops.as_strided(x, [2], [3]), xops.strided_slice(x, [0], [0], [1])
        xops.alignment(d), xops.scale_durations(d), xops.pool_by_duration(x, d)
        xops.gaussian_expand(x, d), xops.filter_logits(x)
        xops.categorical(logits=x, temperature=2.0, return_logprobs=True)
        xops.monotonic_durations(x), xops.adjust_logits(x, generated=[[0], [1]], bias={0: 1})
        xops.next_token(x, logprobs=None), xops.verify_draft(x, [1])
        assert not xla_bridge.backends_are_initialized()
    """)


def test_the_users_preallocation_stands():
    code = (
        "import os, xops; xops.expand([1], [2]); print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    assert run_code(code, XLA_PYTHON_CLIENT_PREALLOCATE="true").split()[-1] == "true"


def test_the_public_fallbacks_of_private_jax_calls():
    run_code("""
        import jax, numpy as np, xops
        from interop import _private_jax
        from interop._memory import aligned_copy
        def gone():
            raise ImportError
        _private_jax._blocking_cpu = _private_jax._direct_put = gone
        assert _private_jax.host_device() == jax.devices("cpu")[0]
        assert _private_jax._chosen_put() is _private_jax._public_put
        x = aligned_copy(np.arange(2**18, dtype="f4").reshape(4, -1))
        shared = xops.interop.to(x, "jax")
        assert xops.interop.shares_memory(x, shared)
        held = [xops.expand(data, [1, 0, i, 2]) for data in (x, shared) for i in (1, 1, 1)]
        assert all((result == x[np.array([0, 2, 3, 3])]).all() for result in held)
    """)


def test_the_persistent_compile_cache_is_used(tmp_path):
    code = """
        import jax, xops
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        xops.categorical(logits=[1.0, 2.0, 3.0], seed=0)
        print("hits", sum(event.endswith("cache_hits") for event in hits))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "hits 0" in run_code(code, **cache)
    assert "hits 1" in run_code(code, **cache)


@pytest.mark.needs("torch")
def test_forked_workers_are_refused_and_spawned_ones_work(tmp_path):
    script = tmp_path / "loader.py"
    script.write_text("""
import torch, xops

def collate(items):
    return xops.expand(torch.tensor(items), [2] * len(items))

def batches(start):
    options = {"num_workers": 1, "multiprocessing_context": start, "timeout": 60}
    return [b.tolist() for b in torch.utils.data.DataLoader([1, 2], 2, collate_fn=collate, **options)]

if __name__ == "__main__":
    assert batches("fork") == [[1, 1, 2, 2]]
    collate([1])
    assert batches("spawn") == [[1, 1, 2, 2]]
    batches("fork")
""")
    assert "RuntimeError: xops cannot run in a process that was forked" in run(script, status=1)


def test_two_jax_processes():
    port = free_port()

    def process(rank):
        return run_code(
            f"""
            import jax, numpy as np, xops
            from jax.sharding import NamedSharding, PartitionSpec as P
            jax.distributed.initialize("127.0.0.1:{port}", 2, {rank}, coordinator_bind_address="127.0.0.1:{port}")
            mesh = jax.make_mesh((2,), ("m",))
            def spread(x, *axes):
                return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*axes)), x.__getitem__)
            x = np.random.default_rng(0).normal(size=(2, 512)).astype("f4")
            durations = np.array([[1] * 512, [2] * 512], "i4")
            frames = xops.expand(spread(x, "m"), spread(durations, "m"))
            assert (frames.addressable_data(0)[0] == xops.reference.expand(x, durations)[{rank}]).all()
            draws = xops.categorical(logits=spread(x, None, "m"), seed=3)
            assert draws.tolist() == xops.categorical(logits=x, seed=3).tolist()
            try:
                xops.expand(spread(x, "m"), spread(1 - durations, "m"))
            except ValueError as error:
                print(error)
            """,
            JAX_PLATFORMS="cpu",
            timeout=90,
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all("durations[1, 0] is -1" in output for output in pool.map(process, (0, 1)))


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_two_torchrun_ranks_have_one_processs_gradients(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import copy, torch, xops

class Model(torch.nn.Linear):
    def forward(self, x, durations):
        return xops.expand(super().forward(x), durations).square().sum()

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rank, model = torch.distributed.get_rank(), Model(4, 4)
x, durations = torch.randn(2, 3, 5, 4), torch.randint(0, 6, (2, 3, 5))
alone = copy.deepcopy(model)
(alone(x.flatten(0, 1), durations.flatten(0, 1)) / 2).backward()
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(x[rank], durations[rank]).backward()
torch.testing.assert_close(model.weight.grad, alone.weight.grad)
print("agreed")
torch.distributed.destroy_process_group()
""")
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert run("-m", "torch.distributed.run", *launch, script, timeout=120).count("agreed") == 2
