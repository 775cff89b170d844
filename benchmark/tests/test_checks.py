"""Each row's check takes a right answer, and refuses one in which a single token is wrong."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comparison import catalogue
from comparison.data import DEEPSEEK, QWEN, Model
from comparison.measure import Entry, Outputs, measure, our_entry
from comparison.results import Result, Target, Timing
from comparison.rows import layer, moving, routing
from comparison.settings import Failure, Settings

SMALL = Settings({}, (), "cpu", threads=1, turns=1, is_small=True)


def assert_strict(check: Callable[[Outputs], None], right: Outputs) -> None:
    check(right)
    for index, output in enumerate(right):
        # Another row's values, and a value that was never written.
        misplaced, unwritten = output.clone(), output.clone()
        misplaced[0] = next(row for row in output if not torch.equal(row, output[0]))
        unwritten.view(-1)[-1] = math.nan if output.is_floating_point() else -1
        for wrong in (misplaced, unwritten):
            with pytest.raises(Failure):
                check([*right[:index], wrong, *right[index + 1 :]])


@pytest.mark.parametrize("model", [DEEPSEEK, QWEN])
def test_routing(model: Model) -> None:
    data = routing.Data(model, 32, sorts=True)
    for can_wait in (False, True):
        for form in data.forms(can_wait).values():
            assert_strict(data.check, form(data.logits, *data.bias.values()))


def test_moving() -> None:
    data = moving.Data(SMALL, 64)
    assert_strict(data.check_permute, [data.input[data.sources]])
    assert_strict(data.check_unpermute, [moving.bags(data.rows, data.positions, data.weights)])


def test_layer() -> None:
    data = layer.Data(SMALL, 32)
    assert_strict(data.check(16), layer._pytorch(data, 16, torch.float32, "linear").outputs())


def test_a_ratio_pairs_the_samples_of_a_turn() -> None:
    result = Result("", {"a": Timing("a", "", {}, [2, 9]), "b": Timing("b", "", {}, [1, 3])})
    result.ratio("a", "b")
    result.ratio("absent", "b")
    assert [figure.values for figure in result.figures] == [[2, 3]]
    assert Target(2).is_met(3) and not Target(2).is_met(1) and not Target(at_most=2).is_met(3)


def test_an_earlier_build_is_timed_beside_ours_unless_it_fails() -> None:
    def entry(name: str, seconds: dict[str, float]) -> Entry:
        def make(library: str) -> SimpleNamespace:
            if library not in seconds:
                raise Failure("unknown format")
            return SimpleNamespace(time=lambda *_: seconds[library], outputs=list, memory=int)

        return our_entry(name, "", make, lambda _: None, 1)

    entries = [entry("old", {"ours": 2, "earlier": 3}), entry("new", {"ours": 1})]
    result = measure(replace(SMALL, libraries={"earlier": Path()}), "", entries)
    assert [(it.name, it.values) for it in result.figures] == [("earlier / old", [1.5])]
    assert [*measure(SMALL, "", entries).timings] == ["old", "new"]


def test_a_word_chooses_up_to_a_hyphen() -> None:
    assert catalogue.choose("cpu", ["permute", "layer-1"]) == ["layer-1", "permute"]
    with pytest.raises(Failure, match="no row called `lay`"):
        catalogue.choose("cpu", ["lay"])
