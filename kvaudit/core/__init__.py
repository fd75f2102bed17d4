"""The types that all other packages share. Nothing here reads or writes a file.

scope: a request's adapter, salt, extra key and tags, as the request spells them.
namespace: what a scope means. Requests may share cached pages only within one namespace.
block: one namespace's token prefix, up to a block boundary.
page: the KV that was computed for a block.
scheme: how one generation of an engine (a range of its releases) turns a request into keys.
target: the cache that a command works on: a store, a snapshot, a listing or an event stream.
entry: one object in the target, such as a file. Its name contains a key.
evidence: the request logs, event streams and snapshot index that say which blocks exist.
"""
