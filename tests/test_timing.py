"""`opwright.timing`, on a clock that only the rivals move. No test here depends on a real time."""

import itertools
import mmap
from types import SimpleNamespace

import pytest

from opwright import timing


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(now=0.0, waited=0.0, calls=0)

    def rival(seconds, waiting=0.0):
        """A function that takes `seconds()`, and waits for a core for that share of it."""

        def call():
            state.now += (taken := seconds())
            state.waited += waiting * taken
            state.calls += 1

        return call

    clock = SimpleNamespace(perf_counter=lambda: state.now, sleep=lambda seconds: None)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "_seconds_waited", lambda: state.waited)
    state.rival = rival
    return state


def erratic():
    return itertools.cycle([0.01, 0.05, 0.2]).__next__


def test_a_steady_ratio(machine):
    timings = timing.compare({"a": machine.rival(lambda: 3e-5), "b": machine.rival(lambda: 6e-5)})
    assert timings
    assert timings.seconds == pytest.approx({"a": 3e-5, "b": 6e-5})
    assert timings.text("a", "b") == "a takes 0.50 times as long as b"


def test_a_wide_spread_gives_no_figure(machine):
    timings = timing.compare({"a": machine.rival(erratic()), "b": machine.rival(lambda: 0.01)})
    assert not timings
    assert list(timings.seconds) == ["b"]
    assert timings.ratio("a", "b") is None
    assert timings.text("a", "b") == f"a against b: {timing.TOO_BUSY}"


def test_it_measures_again(machine):
    at_first = erratic()
    rivals = {"a": machine.rival(lambda: at_first() if machine.calls < 70 else 0.01)}
    assert not timing.compare(rivals, attempts=1)
    assert timing.compare(rivals).seconds == pytest.approx({"a": 0.01})


def test_steady_times_on_shared_cores_give_no_figure(machine):
    assert timing.compare({"a": machine.rival(lambda: 0.008, waiting=0.5)}).seconds == {}


def test_page_faults_are_counted():
    def touch_fresh_pages():
        with mmap.mmap(-1, 50 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = bytes(50)

    rivals = {"fresh": touch_fresh_pages, "none": lambda: None}
    faults = timing.compare(rivals, rounds=3, attempts=1).page_faults
    assert faults == pytest.approx({"fresh": 50, "none": 0}, abs=2)


def test_mistakes_are_named(machine):
    with pytest.raises(TypeError, match="'a' is a float: pass `lambda"):
        timing.compare({"a": 1.0})
    with pytest.raises(ValueError, match="at least one rival"):
        timing.compare({})
    with pytest.raises(KeyError, match="'b' is none of the rivals: a"):
        timing.compare({"a": machine.rival(lambda: 0.01)}).ratio("a", "b")
