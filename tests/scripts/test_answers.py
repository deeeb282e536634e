from benchmarks import answers


def row(framework, name, median, first_call=None, role=None):
    return {
        "framework": framework,
        "name": name,
        "role": role or ("xops" if name == "xops" else "peer"),
        "median": median,
        "first_call": first_call or median,
        "compiles": int(first_call is not None),
    }


def case(title, *rows, nbytes=0, series=None, calls=1):
    return {"title": title, "rows": rows, "nbytes": nbytes, "series": series, "calls": calls}


def test_the_fastest_way_ignores_floors_and_rows_that_were_not_timed():
    found = case(
        "op",
        *(row("torch", "xops", 1), row("torch", "loop", 40), row("torch", "gather", 2.5)),
        *(row("torch", "fill", 0.1, role="floor"), row("torch", "wrong", None)),
        *(row("numpy", "xops", 3), row("numpy", "take", 2), row("jax", "xops", 1)),
    )
    assert answers.lines([found])[1:] == ["  op: xops in torch 2.5×; take in numpy 1.5×"]


def test_xops_wins_from_the_size_after_its_last_loss():
    peers = {"torch": (2, 0.5, 2, 2), "jax": (2, 2, 2, 2), "numpy": (2, 2, 2, 0.5)}
    sizes = [
        case(
            "op",
            *(r for n, t in peers.items() for r in (row(n, "xops", 1), row(n, "peer", t[i]))),
            nbytes=nbytes,
            series="op",
        )
        for i, nbytes in enumerate([102_400, 1_456_640, 18_300_000, 123_000_000])
    ]
    assert answers.lines(sizes[::-1])[-1] == (
        "  op, tried at 0.1 MB, 1.5 MB, 18 MB, 120 MB: "
        "from 18 MB in torch; at every size in jax; not at the largest in numpy"
    )


def test_every_framework_owes_the_shared_compile_less_its_rivals_own():
    found = case(
        "op",
        *(row("torch", "xops", 1, first_call=101), row("torch", "gather", 4)),
        *(row("jax", "xops", 1), row("jax", "jit", 2, first_call=62)),
        *(row("numpy", "xops", 1), row("numpy", "take", 0.5)),
        calls=3,
    )
    assert answers.lines([found])[-1] == "  op: torch 100, jax 120"


def test_a_candidate_is_compared_with_xops_even_where_a_peer_is_faster():
    rows = (
        row("torch", "xops", 2),
        row("torch", "gather", 1),
        row("torch", "mine", 24, role="candidate"),
    )
    assert answers.lines([case("op", *rows)])[-1] == "  op: mine is 12× slower in torch"
