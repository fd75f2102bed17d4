"""The example connectors of vLLM and TensorRT-LLM. Their keys leave out adapter and salt."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.stores.layout import Layout, Site, Sizes, peek
from kvaudit.stores.target import Destination, Upgrade


@dataclass(frozen=True, repr=False)
class ExampleForm(Form):
    scheme: ClassVar[str]
    folder: str = ""

    def allows(self, scheme: Scheme) -> bool:
        return scheme.name == self.scheme

    def under(self, scheme: Scheme, suffix: str) -> Form:
        return self


class ExampleLayout(Layout):
    scheme: str

    @abstractmethod
    def is_whole(self, file: BinaryIO) -> bool | None:
        """Sizes vary, so each file must show it. None if it cannot."""

    def damaged(self, site: Site, sizes: Sizes) -> Mask:
        wrong = sizes <= 0
        for row in np.flatnonzero(~wrong).tolist():
            wrong[row] = peek(site.root, site.entries.name(row), self.is_whole) is False
        return wrong

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        refusal = (
            f"No later scheme exists for {self.title}, so there is nothing to migrate to. Remove "
            "the unsafe entries with `kvaudit invalidate`, and give each adapter and each tenant "
            "a folder of its own."
        )
        if upgrade.new.name != self.scheme:
            raise InputError(f"--to {upgrade.new.name}: {refusal}")
        return Destination(super().destination(site, upgrade).reform, refusals=(refusal,))
