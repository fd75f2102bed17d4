"""Pages out of a caller's pool, as raw bytes, without needing torch."""

from __future__ import annotations

import sys
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.errors import InputError
from kvaudit.stores.snapshot.shard import DTYPES, PageFormat


class Pool(Protocol):
    """A torch tensor, a NumPy array, or anything that gives one for a list of rows."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


def copy_out(pool: Pool, rows: list[int]) -> tuple[PageFormat, memoryview]:
    """The format of these pages, and their bytes: row-major, little-endian, in host memory."""
    if _is_tensor(pool):
        dtype, pages = _from_tensor(pool, rows)
    elif _is_tensor(taken := pool[rows]):
        dtype, pages = _from_tensor(taken, slice(None))
    else:
        pages = np.asarray(taken)
        dtype = _safetensors_name(pages.dtype.name)
    if pages.shape[:1] != (len(rows),) or not pages.size:
        raise InputError("pool: does not give one page for each row")
    pages = np.ascontiguousarray(pages, pages.dtype.newbyteorder("<"))
    page = PageFormat(dtype, pages.shape[1:], pages.nbytes // len(rows))
    return page, pages.reshape(-1).view(np.uint8).data


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def _from_tensor(tensor: Any, rows: list[int] | slice) -> tuple[str, NDArray[Any]]:
    dtype = _safetensors_name(str(tensor.dtype).removeprefix("torch."))
    # Integers can be gathered on every device, and NumPy has them; neither is true of fp8.
    integers = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return dtype, tensor.detach().view(integers)[rows].cpu().numpy()


def _safetensors_name(name: str) -> str:
    if name not in DTYPES:
        raise InputError(f"pool: {name} cannot be stored; pass a view of it as uint8")
    return DTYPES[name][0]
