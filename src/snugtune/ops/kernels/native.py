"""The kernels' programs for a CPU, which are C. The machine's own compiler builds them once, for its own processor."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from snugtune.ops.kernels.proof import Reads, Writes
from snugtune.spec.cache import cache_folder

_SOURCES = Path(__file__).with_name("c")
# OpenMP's library is the one that torch has loaded, so both use the same threads.
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp")
# A program may look at the place of an optional last tensor.
_ABSENT = (0,) * 5
# What a program returns when it fails, as numbered in vectors.h.
_OUT_OF_MEMORY, _BAD_INDEX = 1, 2


@cache
def _library() -> ctypes.CDLL | str:
    """The compiled library, or the reason why there is none."""
    # Elsewhere torch has another OpenMP library than gcc's. On a Mac, merely calling gcc can open an installer.
    if platform.system() != "Linux":
        return "the kernels for a CPU are built only on Linux"
    # As in make, CC may have several words, such as "ccache gcc".
    words, sources = os.environ.get("CC", "").split() or ["gcc"], sorted(_SOURCES.glob("*.[ch]"))
    compiler = " ".join(words)
    try:
        # These name the compiler and the processor's instructions, since a cache may be shared among machines.
        macros = subprocess.run(
            [*words, *_FLAGS, "-dM", "-E", "-"], input=b"", capture_output=True, check=True
        ).stdout
        digest = hashlib.sha256(b"".join([macros, *(each.read_bytes() for each in sources)])).hexdigest()
        path = cache_folder("kernels") / f"{digest[:32]}.so"
        with suppress(OSError):
            return ctypes.CDLL(str(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            files, draft = [each for each in sources if each.suffix == ".c"], Path(folder, path.name)
            command = [*words, *_FLAGS, "-shared", "-fPIC", *map(str, files), "-lm", "-o", str(draft)]
            subprocess.run(command, capture_output=True, check=True)
            draft.replace(path)
        return ctypes.CDLL(str(path))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").strip().split("\n")
        said = next((each[each.index("error") :] for each in lines if "error" in each), lines[0])
        return f"{compiler} cannot build the kernels for a CPU ({said[:120]})"
    except OSError as error:
        return f"the kernels for a CPU need {compiler} and a cache that can be written ({error.strerror or error})"


def why_not_native() -> str | None:
    return library if isinstance(library := _library(), str) else None


def has_program(name: str) -> bool:
    """Also true where there is no library, so that launching fails and the run reports why."""
    return isinstance(library := _library(), str) or hasattr(library, name)


def launch(name: str, reads: Reads, writes: Writes, *options: float) -> None:
    if isinstance(library := _library(), str):
        raise OSError(library)
    # A norm's weight may be stored in 16 bits.
    tensors = [
        each.float() if each is not None and each.dim() == 1 and each.is_floating_point() else each
        for each in reads
    ]
    fields = [field for each in (*tensors, *writes, None) for field in _fields_of(each)]
    arguments = (ctypes.c_int64 * len(fields))(*fields), (ctypes.c_double * len(options))(*options)
    status = getattr(library, name)(*arguments, torch.get_num_threads())
    if status == _OUT_OF_MEMORY:
        raise MemoryError
    if status == _BAD_INDEX:
        raise IndexError("a label is outside the model's vocabulary")


def _fields_of(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """The fields of the struct `Tensor` in vectors.h."""
    if tensor is None:
        return _ABSENT
    (rows, *sizes), (stride, *strides), width = tensor.shape, tensor.stride(), 1
    is_dense = bool(sizes) or stride == 1
    for size, step in zip(sizes[::-1], strides[::-1], strict=True):
        is_dense, width = is_dense and (size == 1 or step == width), width * size
    if tensor.dtype not in (torch.float32, torch.int64) or not is_dense:
        raise TypeError(f"a program cannot take {tensor.dtype} with the strides {tensor.stride()}")
    return tensor.data_ptr(), rows, stride, width, tensor.shape[-1]
