from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_pipeline.stages.aggregate.training.search import draw_trials

SPACES = [
    {"a": list(range(9)), "b": list("uvwxyz")},
    {"a": {"low": 1e-5, "high": 1e-2}, "n": {"min": 2, "max": 9}, "b": "u, v"},
]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.sampled_from(SPACES), st.integers(1, 30), st.integers(0, 20), st.integers(0, 99))
def test_more_trials_keep_the_earlier_ones(space, count, more, seed):
    few, many = (draw_trials(space, ["n"], each, seed) for each in (count, count + more))
    assert len(few) == count and all(trial in many for trial in few)


def test_a_small_grid_is_tried_whole_and_a_large_one_sampled():
    assert draw_trials({"a": [1, 2], "b": 3}, [], None, 0) == [{"a": 1, "b": 3}, {"a": 2, "b": 3}]
    assert len({str(trial) for trial in draw_trials(SPACES[0], [], None, 0)}) == 20


def test_ranges_keep_their_bounds_type_and_scale():
    trials = draw_trials(SPACES[1] | {"c": {"from": 0, "to": 1}}, ["n"], 400, 0)
    assert {trial["n"] for trial in trials} == set(range(2, 10)) and {trial["b"] for trial in trials} == {"u", "v"}
    assert all(1e-5 <= trial["a"] <= 1e-2 for trial in trials) and 100 < sum(t["a"] < 1e-4 for t in trials) < 170
    assert 160 < sum(0 < trial["c"] < 0.5 for trial in trials) < 240
