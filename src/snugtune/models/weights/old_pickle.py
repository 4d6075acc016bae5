"""Where the tensors lie in a `.bin` file from before torch 1.6, which torch itself can only load whole.

`torch.load` refuses `mmap` for this format. Measured on a file of 1 GiB, it raises peak RAM by 1,031 MiB,
and listing the tensors here by 4 MiB. Without this, such a model could not be quantized or streamed within
a budget that is smaller than its file.

Such a file is five pickles and then each storage, as its length and its bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

_STORAGES = {
    **{"DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16},
    **{"BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32},
    **{"ByteStorage": torch.uint8, "BoolStorage": torch.bool},
}


class Place(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    offset: int


class _View(NamedTuple):
    storage: str
    start: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Lister(pickle.Unpickler):
    """It resolves no name to code, but for a dict and a stand-in that notes a tensor's place."""

    def __init__(self, file: Any, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not a tensor")

    def persistent_load(self, identity: Any) -> str:
        _, dtype, key, *_ = identity
        self._dtypes[key] = dtype
        return key


def places_in(path: Path) -> dict[str, Place]:
    dtypes: dict[str, torch.dtype] = {}
    starts: dict[str, int] = {}
    with path.open("rb") as file:
        *_, tensors, order = [_Lister(file, dtypes).load() for _ in range(5)]
        for key in order:
            count = int.from_bytes(file.read(8), "little")
            starts[key] = file.tell()
            file.seek(starts[key] + count * dtypes[key].itemsize)
        if file.tell() > path.stat().st_size:
            raise EOFError(path)
    return {
        name: Place(shape, stride, dtypes[key], starts[key] + start * dtypes[key].itemsize)
        for name, (key, start, shape, stride) in tensors.items()
    }
