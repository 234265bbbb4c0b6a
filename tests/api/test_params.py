import pytest

from sphered.api import BadInput, Job
from sphered.api.params import checked_params


def driver(job, pairs: list[tuple[int, int]], right_key: str = "", loose=None, other: Job = None):
    pass


def test_params_take_the_types_of_their_annotations():
    given = {"Pairs": [[1, "2"]], "right-key": "id", "loose": [1]}
    assert checked_params(driver, given) == {"pairs": [(1, 2)], "right_key": "id", "loose": [1]}
    assert checked_params(lambda job, **rest: None, {"Any-Name": 1}) == {"Any-Name": 1}


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({}, "'pairs' is missing"),
        ({"pair": []}, "did you mean 'pairs'"),
        ({"zzz": 1}, "it takes pairs, right_key"),
        ({"pairs": [[1, "x"]]}, r"Expected `int`, got `str` at `pairs\[0\]\[1\]`"),
        ({"pairs": [], "PAIRS": []}, "twice"),
    ],
)
def test_wrong_params_are_named(given, complaint):
    with pytest.raises(BadInput, match=complaint):
        checked_params(driver, given)
