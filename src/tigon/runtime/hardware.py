"""The limits of each supported device. Real devices, tests and the cross-compiler all read this one table."""

import dataclasses
import re
from functools import partial

import torch

ACCELERATORS = ("cuda", "xpu", "npu")  # the types of device that run Triton; AMD's are "cuda" too


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a device supports, and the sizes at which each fast path pays off on it."""

    processors: int  # streaming multiprocessors, or compute units
    kernels: bool = True  # Triton can use its matrix units; if not, every op runs PyTorch code
    bf16: bool = True  # its matrix units take bf16; if not, PyTorch emulates that, and only with a bf16 result
    warp_size: int = 32
    max_threads: int = 1024  # of one program
    max_programs: int = 2**31 - 1  # of one launch
    max_grid_height: int = 65535  # programs along its second axis, and along its third
    shared_memory: int = 64 * 1024
    # Triton gives n stages of a matmul n buffers of shared memory. If not, n - 1: the stage in use is in registers.
    buffers_every_stage: bool = False
    descriptors: bool = False  # tiles can be moved by a copy engine, through tensor descriptors
    matches_cublas: bool = False  # a Triton matmul with descriptors is as fast as cuBLAS's
    beats_flash: bool = False  # the Triton attention kernels are faster than PyTorch's flash kernels
    dependent_launch: bool = False  # a kernel can start while the one before it ends, and wait for it inside
    caps_registers: bool = False  # a launch takes `maxnreg`
    zero_strides: bool = True  # a tile may be loaded with a stride of 0, which repeats a row
    fp8: torch.dtype | None = None  # the e4m3 type of its matrix units
    scaled_blocks: bool = False  # cuBLAS has an FP8 matmul with a scale for each block of 128
    exact_matmul: str = "ieee"  # the fastest `input_precision` of `tl.dot` that is as accurate as fp32
    max_block: int = 16384  # elements of a row that one program holds at a time
    bare_block: int = 16384  # the same, for a program that holds nothing but the row, in 4 bytes an element
    tile_growth: int = 1  # enlarges tiles in tests, since the interpreter's time goes by the number of programs
    matmul_tile: tuple[int, int, int] = (128, 128, 64)  # rows, columns and K of one 16-bit matrix step
    logit_tile: tuple[int, int] = (8192, 8192)  # tokens and classes of the smallest block worth a matmul
    worth_rebuilding: int = 2**22  # bytes of an activation from which backward recomputes it, and it is not saved
    # A layer's parameters times a batch's padding tokens, from which it pays to drop padding around each projection.
    worth_unpadding: int = 10**11
    fp8_width: int = 1024  # the fewest inputs and outputs of a linear layer at which FP8 saves more than its casts cost
    four_bit_tokens: int = 256  # up to here, bitsandbytes' fused matmul may be faster than dequantising first
    max_band_bytes: int = 2**30  # that attention's backward may spend on stored scores, to save two matmuls
    many_classes: int = 8192  # from here on, a pass over the logits costs more than a few over the hidden states


_KIB, _E4M3 = 1024, torch.float8_e4m3fn
_nvidia = partial(Limits, caps_registers=True, exact_matmul="tf32x3", bare_block=32768)
_roomy_nvidia = partial(_nvidia, shared_memory=227 * _KIB, buffers_every_stage=True, descriptors=True, fp8=_E4M3)
_amd = partial(Limits, warp_size=64, max_programs=(2**32 - 1) // 1024)  # HIP counts a launch's threads in 32 bits
_radeon = partial(_amd, warp_size=32)
_small_blocks = partial(Limits, max_block=4096, bare_block=4096)

# Each row is the card named beside it. A real device reports its own processors, and what else it can.
DEVICES: dict[str, Limits] = {
    "sm75": Limits(40, kernels=False, bf16=False),  # T4
    "sm80": _nvidia(108, shared_memory=163 * _KIB),  # A100
    "sm86": _nvidia(82, shared_memory=99 * _KIB),  # RTX 3090
    "sm89": _nvidia(128, shared_memory=99 * _KIB, fp8=_E4M3),  # RTX 4090
    "sm90": _roomy_nvidia(  # H100
        132, matches_cublas=True, beats_flash=True, dependent_launch=True, matmul_tile=(128, 256, 64), four_bit_tokens=4
    ),
    # B200. An epilogue may pass a tile's fp32 sums through shared memory, where Hopper's tile would not fit.
    "sm100": _roomy_nvidia(148),
    "sm120": _nvidia(170, shared_memory=99 * _KIB, fp8=_E4M3),  # RTX 5090
    "gfx90a": _amd(104),  # MI210
    "gfx942": _amd(304, fp8=torch.float8_e4m3fnuz),  # MI300X
    "gfx950": _amd(256, shared_memory=160 * _KIB, buffers_every_stage=True, fp8=_E4M3),  # MI355X
    "gfx1100": _radeon(48),  # RX 7900 XTX. HIP counts RDNA's compute units in pairs.
    "gfx1201": _radeon(32, fp8=_E4M3),  # RX 9070 XT
    "xpu": _small_blocks(64),  # Max 1550, one stack
    # 910B. One buffer holds every tile of a program, where a GPU also has registers.
    "ascend": _small_blocks(
        40, max_programs=65535, shared_memory=192 * _KIB, zero_strides=False, matmul_tile=(64, 64, 64)
    ),
}

TARGETS = [name for name in DEVICES if name.startswith(("sm", "gfx"))]  # those for which stock Triton compiles


def nvidia_row(major: int, minor: int, shared_memory: int) -> Limits:
    """The row nearest to a card of this compute capability."""
    if major < 8:
        return DEVICES["sm75"]
    if major == 8:
        return DEVICES["sm89" if minor >= 9 else "sm80" if shared_memory > 99 * _KIB else "sm86"]
    return DEVICES["sm90" if major == 9 else "sm100" if shared_memory >= 200 * _KIB else "sm120"]


def amd_row(architecture: str) -> Limits:
    """The row of the newest family that is no newer than this card. Its name is gfx, a version and two digits."""
    found = re.fullmatch(r"gfx(\d+)([0-9a-f]{2})", architecture)
    if found is None:
        return DEVICES["gfx90a"]  # the most cautious row
    major, model = int(found[1]), int(found[2], 16)
    if major >= 11:
        return DEVICES["gfx1100" if major == 11 else "gfx1201"]
    if major == 9 and (model in (0x08, 0x0A) or model >= 0x40):
        return DEVICES["gfx950" if model >= 0x50 else "gfx942" if model >= 0x40 else "gfx90a"]
    return dataclasses.replace(DEVICES["gfx90a"], kernels=False, bf16=False)  # Vega, RDNA1 and RDNA2: no matrix units
