"""Writes the two files that README.md describes. Every value comes from a format's own library."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import to_dtype
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).parent
E4M3, E8M0, F32 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float32
BYTES = torch.arange(256, dtype=torch.uint8)
# Where each ggml type has its f16 numbers.
HALVES = {
    "Q4_0": [0],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
}

Tensors = dict[str, Tensor]


def every_byte(cols: int) -> Tensor:
    """256 rows, in which each column has every byte once."""
    return torch.stack([BYTES[torch.randperm(256)] for _ in range(cols)], dim=1)


def random_bytes(rows: int, cols: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, (rows, cols), dtype=torch.uint8)


def digests(values: Tensor) -> Tensor:
    """For each row, the sum of bits times 2 * column + 1. Zeros are +0, and NaNs are one NaN."""
    assert values.dtype == F32
    bits = (values + 0.0).view(torch.int32).long() & 0xFFFFFFFF
    bits[values.isnan()] = 0x7FC00000
    return (bits * (2 * torch.arange(values.shape[1]) + 1)).sum(dim=1)


def by_transformers(codes: Tensor, scales: Tensor) -> Tensor:
    return Fp8Dequantize(None)._dequantize_one(codes, scales, F32)


def by_torchao(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return to_dtype(codes, scales.view(E8M0), dtype, 32, F32)


def by_modelopt(codes: Tensor, scales: Tensor, factor: Tensor) -> Tensor:
    tensor = NVFP4QTensor(torch.Size([codes.shape[0], 2 * codes.shape[1]]), F32, codes)
    return tensor.dequantize(F32, scale=scales, double_scale=factor, block_sizes={-1: 16})


def by_ct_nvfp4(codes: Tensor, scales: Tensor, divisor: Tensor) -> Tensor:
    """Its compressor's two steps, but in f32."""
    args = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    values = unpack_fp4_from_uint8(codes, codes.shape[0], 2 * codes.shape[1], F32)
    return dequantize(values, scales.float(), args=args, global_scale=divisor, dtype=F32)


def by_ct_int4(codes: Tensor, scales: Tensor, zero_points: Tensor | None) -> Tensor:
    rows, cols = codes.shape[0], 8 * codes.shape[1]
    state = {"weight_packed": codes, "weight_scale": scales.float()}
    state["weight_shape"] = torch.tensor([rows, cols])
    if zero_points is not None:
        state["weight_zero_point"] = zero_points
    args = QuantizationArgs(
        num_bits=4, group_size=cols // scales.shape[1], symmetric=zero_points is None
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    return PackedQuantizationCompressor.decompress(state, scheme)["weight"]


def every_code() -> Iterator[tuple[str, Tensors, Tensor]]:
    for name, halves in HALVES.items():
        kind = gguf.GGMLQuantizationType[name]
        blocks = every_byte(gguf.GGML_QUANT_SIZES[kind][1])
        for start in halves:
            # An infinite scale would hide its block's codes.
            high = blocks[:, start + 1]
            high[high & 0x7C == 0x7C] ^= 0x40
        with np.errstate(over="ignore"):
            values = gguf.dequantize(blocks.numpy(), kind)
        yield f"gguf_{kind.value}", {"codes": blocks}, torch.from_numpy(values)

    # Each row has every code, under a scale of its own.
    fp8 = BYTES.repeat(16, 1).view(E4M3)
    scales = torch.randn(16, 1) * torch.logspace(-30, 30, 16)[:, None]
    yield "fp8", {"codes": fp8, "scales": scales}, by_transformers(fp8, scales)
    fp8, exponents = every_byte(32).view(E4M3), BYTES[:, None]
    yield "mxfp8", {"codes": fp8, "scales": exponents}, by_torchao(fp8, exponents, E4M3)

    # Each row has every E2M1 code in both nibbles.
    nibbles = (BYTES[:16] | BYTES[:16].roll(5) << 4).repeat(256, 1)
    values = by_torchao(nibbles, exponents, torch.float4_e2m1fn_x2)
    yield "mxfp4", {"codes": nibbles, "scales": exponents}, values
    # The exponent 255 is a NaN, which transformers does not know.
    values = convert_moe_packed_tensors(nibbles[None, :255, None], exponents[None, :255], dtype=F32)
    yield "mxfp4_gpt_oss", {"codes": nibbles[:255], "scales": exponents[:255]}, values[0].T

    tensors = {"codes": nibbles, "scales": BYTES[:, None].repeat(1, 2).view(E4M3)}
    factor, divisor = torch.tensor([0.0371]), torch.tensor([1234.567])
    yield "nvfp4", tensors | {"factor": factor}, by_modelopt(*tensors.values(), factor[0])
    yield "nvfp4_ct", tensors | {"divisor": divisor}, by_ct_nvfp4(*tensors.values(), divisor)

    tensors = {"codes": nibbles.repeat(1, 2).view(torch.int32)}
    tensors["scales"] = torch.randn(256, 2).bfloat16()
    yield "int4", tensors, by_ct_int4(*tensors.values(), None)
    tensors = tensors | {"zero_points": every_byte(1).view(32, 8).view(torch.int32)}
    yield "int4_asymmetric", tensors, by_ct_int4(*tensors.values())


def ct(**weights: Any) -> dict[str, Any]:
    args = QuantizationArgs(**weights).model_dump(mode="json", exclude_none=True)
    group = {"targets": ["Linear"], "weights": args}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def dialects() -> Iterator[tuple[str, dict[str, Any], Tensors, Tensor]]:
    fp8, nibbles = (torch.randn(64, 64) * 60).to(E4M3), random_bytes(64, 32)
    blocks = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    exponents = random_bytes(4, 2, 115, 122)
    for name, key, scales in [
        ("block_bf16", "weight_scale_inv", (torch.rand(4, 2) / 200).bfloat16()),
        ("block_u8", "weight_scale_inv", exponents),
        ("block_e8m0", "scale", exponents.view(E8M0)),
    ]:
        yield name, blocks, {"weight": fp8, key: scales}, by_transformers(fp8, scales)

    # transformers needs whole blocks, so it gets a padded matrix.
    padded, scales = (torch.randn(128, 128) * 60).to(E4M3), torch.rand(2, 2) / 200
    tensors = {"weight": padded[:96, :96], "weight_scale_inv": scales}
    config = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    yield "block_partial", config, tensors, by_transformers(padded, scales)[:96, :96]

    scale = torch.tensor(0.003)
    tensors = {"weight": fp8, "weight_scale": scale, "input_scale": scale + 1}
    config = {"quant_method": "modelopt", "quant_algo": "FP8"}
    yield "tensor", config, tensors, by_transformers(fp8, scale[None, None])

    exponents = random_bytes(64, 2, 115, 122)
    tensors = {"weight": fp8, "weight_scale_inv": exponents}
    yield "mxfp8", {"quant_method": "mxfp8"}, tensors, by_torchao(fp8, exponents, E4M3)

    exponents = random_bytes(64, 2, 120, 125)
    tensors = {"weight": nibbles.view(torch.int8), "scale": exponents.view(E8M0)}
    yield "mxfp4_deepseek", blocks, tensors, by_transformers(*tensors.values())
    tensors = {"weight_packed": nibbles, "weight_scale": exponents}
    values = by_torchao(nibbles, exponents, torch.float4_e2m1fn_x2)
    yield "mxfp4_ct", ct(num_bits=4, type="float", group_size=32), tensors, values

    tensors = {
        "weight_packed": nibbles.view(torch.int32),
        "weight_scale": (torch.rand(64, 2) / 20).half(),
        "weight_zero_point": random_bytes(8, 8).view(torch.int32),
    }
    config = ct(num_bits=4, group_size=32, symmetric=False)
    yield "int4_asymmetric", config, tensors, by_ct_int4(*tensors.values())
    tensors = {"weight_packed": nibbles.view(torch.int32), "weight_scale": torch.rand(64, 1) / 20}
    config = ct(num_bits=4, strategy="channel")
    yield "int4_channel", config, tensors, by_ct_int4(*tensors.values(), None)


def named(case: str, tensors: Tensors) -> Tensors:
    return {f"{case}.{name}": tensor.contiguous().clone() for name, tensor in tensors.items()}


def main() -> None:
    torch.manual_seed(0)
    codes: Tensors = {}
    for case, tensors, values in every_code():
        codes |= named(case, tensors | {"digests": digests(values.contiguous())})
    save_file(codes, HERE / "codes.safetensors")

    matrices: Tensors = {}
    configs = {}
    for case, config, tensors, values in dialects():
        matrices |= named(case, tensors | {"values": values})
        configs[case] = config
    save_file(matrices, HERE / "dialects.safetensors", {"configs": json.dumps(configs)})


if __name__ == "__main__":
    main()
