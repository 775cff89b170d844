"""Arrays on a GPU, as far as a double of the CUDA driver can show them."""

import ctypes
import os

import moeity
import numpy as np
import pytest
from moeity import _arrays

pytestmark = pytest.mark.skipif(
    "MOEITY_DOUBLE_DEVICES" not in os.environ,
    reason="needs the CUDA double, which .ci/steps/python loads",
)


class OnGpu:
    """A NumPy array's copy in device memory. Its capsule is the array's, with two changes."""

    def __init__(self, driver, array):
        self.driver, self.array, self.address = driver, array.copy(), ctypes.c_uint64()
        size = ctypes.c_size_t(array.nbytes)
        assert driver.cuMemAlloc_v2(ctypes.byref(self.address), size) == 0
        assert (
            driver.cuMemcpyHtoDAsync_v2(
                self.address, ctypes.c_void_p(self.array.ctypes.data), size, driver.stream
            )
            == 0
        )

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == -1
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_uint64 * 2).from_address(pointer(capsule, b"dltensor"))[:] = self.address.value, 2
        return capsule

    def read(self):
        to, size = ctypes.c_void_p(self.array.ctypes.data), ctypes.c_size_t(self.array.nbytes)
        assert self.driver.cuMemcpyDtoHAsync_v2(to, self.address, size, self.driver.stream) == 0
        assert self.driver.cuStreamSynchronize(self.driver.stream) == 0
        return self.array


def test_work_goes_to_the_current_stream_and_devices_do_not_mix(monkeypatch):
    driver, context = ctypes.CDLL("libcuda.so"), ctypes.c_void_p()
    driver.stream = ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert (
        driver.cuCtxPushCurrent_v2(context)
        == driver.cuStreamCreate(ctypes.byref(driver.stream), 1)
        == 0
    )
    monkeypatch.setattr(_arrays, "current_stream", lambda ordinal: driver.stream.value)

    moe, logits = moeity.Moe(moeity.Spec(8, 2)), np.random.default_rng(0).random((5, 8), np.float32)
    expected = moe.route(logits)
    ours, out = OnGpu(driver, logits), tuple(OnGpu(driver, np.zeros_like(it)) for it in expected)
    moe.route(ours, out=out)
    # The double runs only the stream that is waited for, so work on any other would not be done.
    assert all(np.array_equal(found.read(), it) for found, it in zip(out, expected, strict=True))
    with pytest.raises(ValueError, match="`bias` is on cpu, but `logits` is on cuda:0"):
        moe.route(ours, bias=logits[0], out=out)
    moe.sort(OnGpu(driver, expected[0] + 8), out={"positions": out[0]})
    with pytest.raises(ValueError, match="id out of range"):
        moe.check()
