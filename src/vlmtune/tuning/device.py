"""The device, its precision and its memory."""

import ctypes
import os
import platform
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from vlmtune.console import notice
from vlmtune.families.registry import overflows_float16
from vlmtune.findings import Finding, InputError
from vlmtune.settings.schema import Settings
from vlmtune.tuning.loading import load_config
from vlmtune.tuning.sources import model_source

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -3, -4, -8


def find_device(settings: Settings) -> torch.device:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if settings.device in ("auto", "cuda") and not available["cuda"]:
        _refuse_unusable_gpu([str(each.message) for each in complaints if "driver" in str(each.message)])
    kind = (
        next(name for name in available if available[name]) if settings.device == "auto" else settings.device
    )
    if not available[kind]:
        fix = "Check the driver and the build of torch, or leave device at auto."
        raise InputError(Finding("no-device", f"torch finds no {kind} device.", fix))
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        message = f"There are more ranks on this machine than its {torch.cuda.device_count()} GPUs."
        raise InputError(Finding("no-device", message, "Start one rank for each GPU."))
    return torch.device("cuda", index)


def _refuse_unusable_gpu(complaints: list[str]) -> None:
    """torch complains only once in a process, but counts the GPUs through NVML even if CUDA cannot start."""
    if not complaints and torch.cuda.device_count():
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            complaints = [str(error)]
    if complaints:
        message = f"torch, built for CUDA {torch.version.cuda}, cannot use the GPU: {complaints[0][:300]}"
        fix = "Update the driver, or install a build of torch for its CUDA. To do without, set device cpu."
        raise InputError(Finding("no-device", message, fix))


def find_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        if not _overflows_float16(settings):
            return torch.float16
        # Emulated, it is about as slow as float32, and takes half the memory.
        return torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float32
    return torch.bfloat16 if device.type == "mps" or cpu_has_bfloat16() else torch.float32


def _overflows_float16(settings: Settings) -> bool:
    if settings.task == "grounding" or not (settings.model_local_path or settings.model_id):
        return False
    return overflows_float16(load_config(model_source(settings), settings.config_overrides))


def cpu_has_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def prepare_device(settings: Settings, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new shape, and nearly every row and generated token has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if settings.tf32 is not None:
            torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = settings.tf32
        use_expandable_segments()
    elif settings.tf32:
        notice(f"tf32 has no effect on {device.type}.")
    if device.type == "cpu":
        # oneDNN, and torch above it, keep 1,024 kernels each, and every new length of a pack brings dozens.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "96")
    if platform.libc_ver()[0] == "glibc":
        _tune_allocator(settings, device)


def use_expandable_segments() -> None:
    """Each pack has a new length, and blocks of fixed sizes would leave gaps. The user's own choice stands."""
    is_chosen = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    is_supported = sys.platform == "linux" and "microsoft" not in platform.release() and not torch.version.hip
    if is_supported and not is_chosen:
        # Private, but the variables are read too early for a program that has already used the GPU.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def _tune_allocator(settings: Settings, device: torch.device) -> None:
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    if device.type == "cpu":
        # glibc returns each large tensor to the kernel, and every step then pays for fresh zeroed pages.
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_ARENA_MAX, 1)
    if settings.parallel not in (None, "ddp"):
        # A sharding engine frees large tensors all the time, and their holes would outgrow what it saves.
        mallopt(M_MMAP_MAX, 2**16)
        mallopt(M_MMAP_THRESHOLD, 2**18)


def release_memory() -> None:
    """Gives back to the system what glibc was told to keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def reset_peak_memory(device: torch.device) -> None:
    """So that loading and the self-test do not count, where the device allows it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "mps":
        torch.mps.empty_cache()


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()  # it holds on to what was freed
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    words = (
        "out of memory",
        "can't allocate memory",
        "_ALLOC_FAILED",
        "ALLOCATION_FAILED",
        "Invalid buffer size",
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def moved(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`dtype` applies to floating-point tensors only. A copy to CUDA is queued, and not waited for."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(
        device, dtype if tensor.is_floating_point() else None, non_blocking=device.type == "cuda"
    )


def pinned(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """For a worker thread to call, so that `moved` has nothing to copy on the training thread."""
    if device.type != "cuda":
        return values
    with torch.cuda.device(device):  # a new thread is on the first GPU, and would open a context there
        return {name: v.pin_memory() if isinstance(v, torch.Tensor) else v for name, v in values.items()}


def to_device(
    values: dict[str, Any], device: torch.device, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    return {name: moved(v, device, dtype) if isinstance(v, torch.Tensor) else v for name, v in values.items()}
