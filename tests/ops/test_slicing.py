import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import native
from harness.machine import compiles
from harness.native import BFLOAT16, values
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import patterns, slicings
from support import (
    DTYPES,
    assert_close,
    assert_same,
    gradients,
    layouts,
    random_bits,
    run_code,
    tensor,
)

import xops
from xops import interop, reference


def counting(shape):
    return np.arange(np.prod(shape, dtype=int), dtype="f4").reshape(shape)


@pytest.mark.parametrize("shape", [(2, 4), (4, 40)], ids=str)
def test_a_signalling_nan_keeps_its_bits(path, shape):
    x = np.ndarray(shape, BFLOAT16, np.zeros(2 * np.prod(shape) + 1, "u1"), offset=1)
    x.view("u2")[...] = 0x7F81
    for axis in (0, 1):
        traced = jax.jit(lambda x, i, axis=axis: xops.select(x, axis, i))
        for got in (xops.select(x, axis, 1), traced(x.copy(), 1)):
            assert_same(got, x.take(1, axis))
        assert_same(traced(np.ones_like(x), 99), np.full_like(x.take(1, axis), np.nan))
    many = jax.jit(jax.vmap(lambda row, i: xops.select(row, 0, i)))
    assert_same(many(x.copy(), np.zeros(len(x), int)), x[:, 0])
    assert_same(xops.expand(x, [1] * len(x), max_len=5)[: len(x)], x)


@given(slicings(), st.sampled_from(DTYPES))
def test_slices_equal_numpys(frameworks, path, case, dtype):
    x = random_bits(np.random.default_rng(0), case[0], dtype)
    for name in frameworks:
        got = xops.strided_slice(tensor(name, x), *case[1:])
        assert_same(got, reference.strided_slice(x, *case[1:]), name)


@settings(max_examples=200)
@given(slicings())
def test_views_equal_numpys(mutable, case):
    x = counting(case[0])
    expected = reference.strided_slice(x, *case[1:])
    assert_same(xops.strided_slice(tensor(mutable, x), *case[1:], copy=None), expected, mutable)


@settings(max_examples=200)
@given(patterns(negative=False))
def test_strided_views_equal_the_reference(mutable, case):
    x = counting(case[0])
    view = xops.as_strided(tensor(mutable, x), *case[1:], copy=False)
    assert_close(view, reference.as_strided(x, *case[1:]), 0)


@pytest.mark.needs("tensorflow")
@given(slicings(open_ends=False, every_axis=True))
def test_slices_equal_tensorflows(case):
    tf, x = native.load("tensorflow"), tensor("tensorflow", counting(case[0]))
    starts, ends, strides = (tf.constant(v, tf.int64) for v in case[2:])
    # Its size overflows on a stride near the limits.
    strides = tf.clip_by_value(strides, -99, 99)
    assert_same(xops.strided_slice(x, *case[1:]), tf.strided_slice(x, starts, ends, strides))


@pytest.mark.needs("paddle")
@given(slicings(open_ends=False, every_axis=True))
def test_slices_equal_paddles(case):
    shape, axes, starts, ends, strides = case
    # Its size overflows on a stride near the limits.
    strides = np.clip(strides, -99, 99).tolist()
    x = tensor("paddle", counting(shape))
    theirs = native.load("paddle").strided_slice(x, axes, starts, ends, strides)
    assert_same(xops.strided_slice(x, axes, starts, ends, strides), values(theirs))


@given(patterns(), st.sampled_from(DTYPES))
def test_patterns_equal_the_reference(frameworks, path, case, dtype):
    x = random_bits(np.random.default_rng(0), case[0], dtype)
    for name in frameworks:
        got = xops.as_strided(tensor(name, x), *case[1:])
        assert_same(got, reference.as_strided(x, *case[1:]), name)


@pytest.mark.needs("torch")
@given(patterns(negative=False), st.data())
def test_patterns_and_select_equal_torchs(case, data):
    x = tensor("torch", counting(case[0]))
    assert_same(xops.as_strided(x, *case[1:]), values(x.as_strided(*case[1:])))
    dim = data.draw(st.integers(-x.ndim, x.ndim - 1))
    index = data.draw(st.integers(-x.shape[dim], x.shape[dim] - 1))
    assert_same(xops.select(x, dim, index), values(x.select(dim, index)))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, BFLOAT16])
def test_every_layout(framework, path, dtype):
    x = (counting((3, 4, 5)) + 1).astype(dtype)
    for view in layouts(framework, x).values():
        assert_close(
            xops.strided_slice(view, [1, 2], [1, None], [9, 0], [2, -2]), x[:, 1::2, :0:-2], 0
        )
        assert_same(
            xops.select(view, 1, -1),
            x[:, -1] if dtype != np.complex64 else values(view)[:, -1].astype(dtype),
        )
        assert_close(
            xops.as_strided(view, (2, 3), (7, 2), 4), x.ravel()[[[4, 6, 8], [11, 13, 15]]], 0
        )


def test_bounds_that_others_get_wrong(path):
    x = np.arange(5)
    assert xops.strided_slice(x, [0], [3], [1], [-2]).tolist() == [3]
    assert xops.strided_slice(x, [0], [-6], [-7], [-1]).tolist() == []
    assert xops.strided_slice(x, [0], [4], [2**31 - 1], [-1]).tolist() == []
    assert xops.strided_slice(x, [0], [-(10**30)], [10**30], [10**30]).tolist() == [0]


def test_bounds_may_be_tensors_of_any_framework(framework):
    bounds = [tensor(framework, [value]) for value in (0, 1, 9, 2)]
    assert xops.strided_slice(np.arange(5), *bounds).tolist() == [1, 3]
    assert xops.strided_slice(np.arange(5), *([b[0]] for b in bounds), copy=False).tolist() == [
        1,
        3,
    ]
    assert xops.select(np.arange(5), 0, tensor(framework, -2)) == 3


def test_select_drops_one_axis_only(framework, path):
    x = counting((4, 5, 1, 3))
    assert_same(xops.select(tensor(framework, x), 1, 2), x[:, 2], framework)
    assert_same(xops.select(tensor(framework, x[0, :, 0, 0]), 0, -1), x[0, -1, 0, 0], framework)


@pytest.mark.parametrize("dtype", ["f4", "i4", "u1", bool, BFLOAT16])
def test_a_traced_index_is_filled_as_jax_fills(dtype):
    x, indices = jnp.arange(6).reshape(2, 3).astype(dtype), jnp.array([-4, -3, 2, 3, 2**31 - 1])
    got = jax.jit(jax.vmap(lambda i: xops.select(x, 1, i)))(indices)
    assert_close(got, jnp.take(x, indices, 1, mode="fill").T, 0)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize(
    ("op", "args", "error", "words"),
    [
        (xops.strided_slice, ([0], [0], [2], [0]), ValueError, r"strides\[0\] is 0"),
        (xops.strided_slice, ([1, -1], [0, 0], [2, 2]), ValueError, "axis 1 twice"),
        (xops.strided_slice, ([2], [0], [2]), IndexError, "axes is 2"),
        (xops.strided_slice, ([0], [0, 1], [2]), ValueError, "one of each"),
        (xops.strided_slice, ([0], [0.5], [2]), TypeError, "starts is 0.5"),
        (xops.strided_slice, (0, 0, 2), TypeError, "list of integers"),
        (xops.select, (1, 4), IndexError, "index is 4 on axis 1 of size 4"),
        (xops.select, (1, -5), IndexError, "from -4 to 3"),
        (xops.select, (0, 2**70), IndexError, "index"),
        (xops.select, (0, 1.0), TypeError, "index"),
        (xops.select, (0, [0, 1]), TypeError, "index"),
        (xops.select, (2, 0), IndexError, "dim is 2"),
        (xops.as_strided, ((13,), (1,)), ValueError, "elements 0 to 12"),
        (xops.as_strided, ((2,), (-1,)), ValueError, "elements -1 to 0"),
        (xops.as_strided, ((), (), 12), ValueError, "within the 12"),
        (xops.as_strided, ((3, 3), (2**63, -(2**63))), ValueError, "within the 12"),
        (xops.as_strided, ((-1,), (1,)), ValueError, "0 or more"),
        (xops.as_strided, ((2, 2), (1,)), ValueError, "one of each"),
        (xops.as_strided, ((2**40, 2**40), (0, 0)), ValueError, "too large to index"),
    ],
)
def test_bad_arguments(op, args, error, words, copy):
    with pytest.raises(error, match=words):
        op(np.ones((3, 4)), *args, copy=copy)


def test_a_huge_copy_is_refused_but_its_view_is_free(path):
    with pytest.raises(MemoryError, match="GiB"):
        xops.as_strided(np.ones(1), (2**40,), (0,))
    assert xops.as_strided(np.ones(1), (2**40,), (0,), copy=False).shape == (2**40,)


def test_traced_bounds_are_refused():
    with pytest.raises(TypeError, match="starts is traced"):
        jax.jit(lambda i: xops.strided_slice(jnp.ones(3), [0], [i], [3]))(1)


VIEWS = [
    (lambda x, **o: xops.strided_slice(x, [1], [1], [9], [2], **o), np.s_[:, 1::2]),
    (lambda x, **o: xops.select(x, 0, -1, **o), np.s_[-1]),
    (lambda x, **o: xops.as_strided(x, (3,), (4,), 1, **o), np.s_[:, 1]),
]


@pytest.mark.parametrize(("op", "index"), VIEWS)
def test_a_view_writes_through_and_compiles_nothing(mutable, op, index):
    whole = tensor(mutable, np.zeros((5, 4), "f4"))
    with compiles() as seen:
        view = op(whole[2:], copy=False)
    view[...] = 1
    expected = np.zeros((5, 4), "f4")
    expected[2:][index] = 1
    assert_same(whole, expected)
    assert not seen
    assert not interop.shares_memory(op(whole[2:]), whole)


@pytest.mark.parametrize(("op", "index"), VIEWS)
def test_where_there_is_no_view(frameworks, op, index):
    x = counting((3, 4))
    for given_x in [x.tolist(), *(tensor(n, x) for n in {"jax", "tensorflow"} & set(frameworks))]:
        with pytest.raises(ValueError, match="copy is False, but"):
            op(given_x, copy=False)
        assert_close(op(given_x, copy=None), x[index], 0)


def test_as_strided_counts_in_row_major_order_whatever_the_memory(mutable):
    x = tensor(mutable, counting((3, 4))).T
    with pytest.raises(ValueError, match="row-major"):
        xops.as_strided(x, (2,), (1,), copy=False)
    assert values(xops.as_strided(x, (2,), (1,), copy=None)).tolist() == [0, 4]


def test_a_view_follows_its_bounds_and_shape_from_call_to_call(mutable):
    starts = [1]
    for size, start in ((5, 1), (5, 2), (7, 2), (5, 1)):
        starts[0] = start
        view = xops.strided_slice(tensor(mutable, counting((size,))), [0], starts, [-1], copy=False)
        assert_same(view, counting((size,))[start:-1])
    for like_one in (1.0, True):
        with pytest.raises(TypeError, match="starts is"):
            xops.strided_slice(tensor(mutable, counting((5,))), [0], [like_one], [-1], copy=False)


@pytest.mark.needs("torch")
def test_a_view_leaves_a_traced_size_open():
    from torch.fx.experimental.proxy_tensor import make_fx

    def inner(x):
        return xops.strided_slice(x, [0], [1], [-1], copy=False)

    short, long = (tensor("torch", counting((size,))) for size in (5, 9))
    inner(short)
    assert_same(make_fx(inner, tracing_mode="symbolic")(short)(long), counting((9,))[1:-1])


@pytest.mark.needs("torch")
def test_torch_has_no_reversed_view():
    with pytest.raises(ValueError, match="negative strides"):
        xops.strided_slice(tensor("torch", [1, 2]), [0], [None], [None], [-1], copy=False)


@pytest.mark.parametrize("copy", [True, None])
@pytest.mark.parametrize(
    "op",
    [
        lambda m, x, **o: m.strided_slice(x, [0, 1], [1, None], [9, None], [1, -2], **o),
        lambda m, x, **o: m.select(x, 1, -2, **o),
        lambda m, x, **o: m.as_strided(x, (4, 3), (2, 1), 1, **o),
        lambda m, x, **o: m.as_strided(x, (2, 2, 3), (-1, 0, 4), 2, **o),
    ],
    ids=["slice", "select", "overlapping", "reversed and repeated"],
)
def test_gradients_add_up_where_elements_repeat(differentiable, path, op, copy):
    sources = op(reference, np.arange(12).reshape(3, 4))
    cotangent = counting(sources.shape) + 1
    x = np.ones((3, 4), "f4")
    (got,) = gradients(differentiable, lambda x: op(xops, x, copy=copy), [x], cotangent)
    assert_close(got, np.bincount(sources.ravel(), cotangent.ravel(), 12).reshape(3, 4), 0)


def test_loops_compile_once(framework, path):
    array = counting((9, 16))
    x = tensor(framework, array)
    for op in (
        lambda m, x, i: m.select(x, 0, i),
        lambda m, x, i: m.strided_slice(x, [1], [i], [i + 4]),
        lambda m, x, i: m.as_strided(x, (2, 3), (16, 1), 5 * i),
    ):
        op(xops, x, 0)
        with compiles() as seen:
            results = [op(xops, x, i) for i in range(9)]
        assert not seen
        for i, result in enumerate(results):
            assert_same(result, op(reference, array, i))


@pytest.mark.parametrize(
    ("shape", "strides", "gathers"),
    [
        ((2, 3), (14, 2), False),
        ((7, 5), (1, 7), False),
        ((3, 4), (0, -2), False),
        ((3, 3), (1, 1), True),
    ],
)
def test_only_overlap_needs_a_gather(shape, strides, gathers):
    lowered = jax.jit(lambda x: xops.as_strided(x, shape, strides, 6)).lower(jnp.ones((6, 7)))
    assert ("gather" in lowered.as_text()) == gathers


@pytest.mark.optimised
def test_nothing_outside_the_tensor_is_read():
    # The tensor fills one page between two that fault when touched.
    run_code("""
        import ctypes, mmap, numpy as np, xops
        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
        for start in (0, 2 * page):
            address = ctypes.c_void_p(memory.ctypes.data + start)
            assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
        x = memory[page : 2 * page].view("f4")
        x[:] = np.arange(x.size)
        for view in (x, x[1:], x[::-1], x[3:-1:7], x[-1:]):
            for stride in (1, -1, 3, -5, 2**63 - 1):
                assert (xops.strided_slice(view, [0], [None], [None], [stride]) == view[::stride]).all()
        for rows in (3, 11):
            grid = x[x.size % rows :].reshape(rows, -1)
            assert (xops.select(grid, 1, -1) == grid[:, -1]).all()
            assert xops.expand(grid, [2] * rows, max_len=99)[2 * rows - 1, -1] == x[-1]
            assert xops.pool_by_duration(grid, [1] * rows)[-1, -1] == x[-1]
    """)


@pytest.mark.parametrize("copy", [True, None, False])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, **o: xops.as_strided(x, (3,), (1,), **o),
        lambda x, **o: xops.select(x, 0, 0, **o),
        lambda x, **o: xops.strided_slice(x, [1], [0], [3], **o),
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_mask_is_never_dropped_and_a_matrix_is_an_array(op, copy):
    x = np.array([[1.0, 2, 3]])
    with pytest.raises(TypeError, match="lose its mask"):
        op(np.ma.array(x, mask=[[0, 1, 0]]), copy=copy)
    assert_same(op(np.matrix(x), copy=copy), op(x))
