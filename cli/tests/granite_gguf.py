"""A layer of the real Granite, converted and quantised by llama.cpp, run by moeity and by ggml.

Usage: granite_gguf.py MOEITY LLAMA_CPP_PREFIX CONVERTER WORK_DIRECTORY
"""

import ctypes
import json
import shutil
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASE = Path(__file__).parents[2] / "tests/data/granite/layer12.safetensors"
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
LAYER, TOP_K = 12, 8
# Together they have every type that moeity runs.
MIXES = ["Q4_K_M", "Q5_K_S", "Q4_0", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"]
# Beside ggml in f32, on weights that it has expanded.
LIMITS = {"f32": 1e-4, "bf16": 1e-2, "int8": 3e-2}
# Beside its quantised products. For K types they round 256 activations to int8 by one scale, which
# puts them 5e-2 from its own f32.
ROUNDED_LIMIT = 1e-1
GGML_F32 = 0

Array = NDArray[Any]


class ContextParams(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


class FileParams(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("context", ctypes.POINTER(c_void_p))]


class Ggml:
    def __init__(self, prefix: Path) -> None:
        self.library = ctypes.CDLL(str(prefix / "lib/libggml-cpu.so"))
        self.library.ggml_cpu_init()

    def call(self, name: str, *arguments: Any) -> c_void_p:
        """Plain integers are passed as 64 bits."""
        function = getattr(self.library, name)
        function.restype = c_void_p
        return c_void_p(function(*(c_int64(it) if type(it) is int else it for it in arguments)))

    def data(self, tensor: c_void_p, kind: Any, shape: tuple[int, ...]) -> Array:
        start = ctypes.cast(self.call("ggml_get_data", tensor), ctypes.POINTER(kind))
        return np.ctypeslib.as_array(start, shape)

    def block(self, path: Path, hidden: Array, expand: bool) -> tuple[Array, Array]:
        """The ids and the output, by the operations of llama.cpp's `build_moe_ffn`."""
        weights = c_void_p()
        file = self.call(
            "gguf_init_from_file", c_char_p(bytes(path)), FileParams(False, ctypes.pointer(weights))
        )
        context = self.call("ggml_init", ContextParams(1 << 29, None, False))

        def op(name: str, *arguments: Any) -> c_void_p:
            return self.call(f"ggml_{name}", context, *arguments)

        def weight(name: str) -> c_void_p:
            tensor = self.call("ggml_get_tensor", weights, f"blk.0.ffn_{name}.weight".encode())
            return op("cast", tensor, c_int(GGML_F32)) if expand else tensor

        tokens, width = hidden.shape
        rows = op("new_tensor_2d", c_int(GGML_F32), width, tokens)
        self.data(rows, ctypes.c_float, hidden.shape)[:] = hidden
        scores = op("soft_max", op("mul_mat", weight("gate_inp"), rows))
        ids = op("cont", op("argsort_top_k", scores, c_int(TOP_K)))
        experts = (self.call("ggml_nelements", scores).value or 0) // tokens
        chosen = op("get_rows", op("reshape_3d", scores, 1, experts, tokens), ids)
        chosen = op("reshape_2d", chosen, TOP_K, tokens)
        chosen = op("reshape_3d", op("div", chosen, op("sum_rows", chosen)), 1, TOP_K, tokens)
        rows = op("reshape_3d", rows, width, 1, tokens)
        gate, up = (op("mul_mat_id", weight(name), rows, ids) for name in ["gate_exps", "up_exps"])
        down = op("mul_mat_id", weight("down_exps"), op("swiglu_split", gate, up), ids)
        output = op("mul", down, chosen)

        graph = op("new_graph")
        self.call("ggml_build_forward_expand", graph, output)
        op("graph_compute_with_ctx", graph, c_int(1))
        found_ids = self.data(ids, ctypes.c_int32, (tokens, TOP_K)).copy()
        summed = self.data(output, ctypes.c_float, (tokens, TOP_K, width)).sum(axis=1)
        self.call("gguf_free", file)
        self.call("ggml_free", weights)
        self.call("ggml_free", context)
        return found_ids, summed


def floats(path: str | Path, wanted: tuple[str, ...]) -> dict[str, Array]:
    """The bf16 tensors whose names start with one of `wanted`, as f32. NumPy has no bf16."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    words = np.memmap(path, np.uint16, "r", 8 + length)
    tensors = {}
    for name in (name for name in header if name.startswith(wanted)):
        start, end = header[name]["data_offsets"]
        assert header[name]["dtype"] == "BF16"
        bits = words[start // 2 : end // 2].astype(np.uint32) << 16
        tensors[name] = bits.view(np.float32).reshape(header[name]["shape"])
    return tensors


def save_one_layer(directory: Path) -> None:
    """Granite with only `LAYER`, as its layer 0, which saves converting the other 23."""
    directory.mkdir()
    for name in TOKENIZER:
        shutil.copyfile(hf_hub_download(MODEL, name), directory / name)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    (directory / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    wanted = (f"model.layers.{LAYER}.", "model.norm.", "model.embed_tokens.")
    tensors = floats(hf_hub_download(MODEL, "model.safetensors"), wanted)
    renamed = {name.replace(f".{LAYER}.", ".0."): tensor for name, tensor in tensors.items()}
    save_file(renamed, directory / "model.safetensors")


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, f"{command}\n{done.stderr[-3000:]}"
    return done.stdout


def worst(ours: Array, theirs: Array) -> float:
    return float((np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max())


def main(moeity: Path, llama: Path, converter: Path, work: Path) -> None:
    ggml, hidden = Ggml(llama), floats(CASE, ("hidden",))["hidden"]
    save_file({"hidden": hidden}, work / "in")

    def ours(model: Path, precision: str) -> tuple[dict[str, Array], list[str]]:
        flags = f"--layer 0 --backend cpu --ranks 2 --json --precision {precision}".split()
        files: list[str | Path] = ["--input", work / "in", "--output", work / "out"]
        report = json.loads(run(moeity, "run", "--model", model, *flags, *files))
        return load_file(work / "out"), report["formats"]

    whole = work / "bf16.gguf"
    if not whole.exists():
        save_one_layer(work / "layer")
        run(sys.executable, converter, work / "layer", "--outtype", "bf16", "--outfile", whole)
    formats = set()
    for mix in MIXES:
        path = work / f"{mix}.gguf"
        # The embedding is most of the file, and Q8_0 is the quickest to make.
        run(llama / "bin/llama-quantize", "--token-embedding-type", "q8_0", whole, path, mix, "2")
        (ids, exact), (_, rounded) = (ggml.block(path, hidden, it) for it in [True, False])
        for precision, limit in LIMITS.items():
            found, types = ours(path, precision)
            errors = [worst(found["output"], theirs) for theirs in [exact, rounded]]
            print(f"{mix} {types} {precision}: {errors[0]:.1e}, {errors[1]:.1e}", flush=True)
            assert (np.sort(found["ids"]) == np.sort(ids)).all()
            assert errors[0] < limit and errors[1] < ROUNDED_LIMIT
            formats |= set(types)
    assert len(formats) == 8, formats

    run(llama / "bin/llama-gguf-split", "--split-max-tensors", "3", path, work / "split")
    parts = sorted(work.glob("split-*.gguf"))
    assert len(parts) > 2 and (ours(parts[-1], "int8")[0]["output"] == found["output"]).all()
    print(f"{len(parts)} parts give the same output")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
