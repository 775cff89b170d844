"""A real model. The test of `plan` needs the command on the PATH."""

import json
import subprocess

import pytest
import torch
from conftest import DATA, ROOT
from moeity import Placement, Planner
from moeity.transformers import swap_moe_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.real
GREEDY = json.loads((DATA / "granite" / "greedy.json").read_text())


@pytest.fixture(scope="module")
def granite():
    model = AutoModelForCausalLM.from_pretrained(GREEDY["model"], dtype=torch.float32)
    return model, swap_moe_blocks(model)


def test_greedy_tokens_are_transformers_own(granite):
    for case in GREEDY["cases"]:
        found = granite[0].generate(
            torch.tensor([case["prompt_ids"]]), max_new_tokens=24, do_sample=False
        )
        assert found[0].tolist() == case["prompt_ids"] + case["continuation_ids"]


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_greedy_tokens_through_the_hook_are_transformers_own(is_compiled):
    model = AutoModelForCausalLM.from_pretrained(
        GREEDY["model"], dtype=torch.float32, experts_implementation="moeity"
    )
    options = {"max_new_tokens": 24, "do_sample": False}
    if is_compiled:
        model.forward = torch.compile(model.forward, fullgraph=True, dynamic=True)
        options |= {"cache_implementation": "static", "max_cache_len": 128}
    for case in GREEDY["cases"]:
        found = model.generate(torch.tensor([case["prompt_ids"]]), **options)
        assert found[0].tolist() == case["prompt_ids"] + case["continuation_ids"]
    # transformers' own experts would give a gradient.
    with pytest.raises(RuntimeError, match="moeity is for inference"):
        model.model(found[:, :1])


def test_a_plan_from_one_text_lowers_the_imbalance_on_another(granite, tmp_path):
    (model, swapped), tokenizer = granite, AutoTokenizer.from_pretrained(GREEDY["model"])

    def recording(*files):
        swapped.recorder.reset()
        swapped.recorder.start()
        for file in files:
            with torch.inference_mode():
                model.model(
                    tokenizer((ROOT / file).read_text(), return_tensors="pt").input_ids[:, :256]
                )
        return swapped.recorder.snapshot()

    recording("LICENSE-MIT", "examples/01-route.rs").save(tmp_path / "load.safetensors")
    command = "moeity plan load.safetensors --ranks 8 --slots 40 --output map.json"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    other, planner = (
        recording("tests/data/granite/prose.txt", "bindings/python/python/moeity/_eplb.py").logical,
        Planner(8, 40),
    )
    plain = Planner(8, 32).imbalance(other, Placement.trivial(24, 32, 8, 32))
    trivial = planner.imbalance(other, Placement.trivial(24, 32, 8, 40, 1))
    planned = planner.imbalance(other, Placement.load(tmp_path / "map.json", 8))
    print(
        f"imbalance on other text: {plain:.3f} split, {trivial:.3f} trivial, {planned:.3f} planned"
    )
    assert planned < min(plain, trivial) - 0.05
