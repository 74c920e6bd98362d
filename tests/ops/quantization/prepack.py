"""Writes prepacked.npz with onnxruntime's own packer, which needs torch."""

from pathlib import Path

import numpy as np

if __name__ == "__main__":
    from onnxruntime.quantization.cuda_quantizer import _pack_weights_for_cuda_mixed_gemm as prepack

    codes = np.random.default_rng(0).integers(0, 256, (16, 128), np.uint8)
    plain = {4: codes[:, ::2] >> 4 | codes[:, 1::2] & 0xF0, 8: codes}
    found = {
        f"bits_{bits}_layout_{layout}": prepack(plain[bits], *codes.shape, bits, architecture).view(np.uint8)
        for bits in plain
        for layout, architecture in ((1, 80), (2, 90))
    }
    np.savez(Path(__file__).with_name("prepacked.npz"), codes=codes, **found)
