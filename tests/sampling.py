"""Keeps a few cases of a long replay in `make test`, and leaves the rest to `make matrix`."""

import pytest


def sampled(cases, *usual, name=str):
    """Return the cases for `parametrize`. Those whose name is not among `usual` are exhaustive."""
    cases = list(cases)
    assert set(usual) <= set(map(name, cases)), "one of the usual cases has gone"
    marks = [() if name(case) in usual else pytest.mark.exhaustive for case in cases]
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark)
        for case, mark in zip(cases, marks, strict=True)
    ]
