"""A target's pages as raw bytes, with the layouts that they may be in."""

from kvaudit.stores.pages.sources import PageSource, page_source

__all__ = ["PageSource", "page_source"]
