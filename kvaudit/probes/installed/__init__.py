"""Calls the key code of an installed engine. `worker.py` runs these in the engine's environment.

kvaudit is not there, so they import only the standard library, the engine and each other. Each
engine's module has two functions:

- `setup(options)` takes the options that were given. It returns `release` and `reach`, and where
  keys depend on them, `algo`, this process's `root` as hex and the version of `python`. It may add
  the `fields` that this build takes, the `kind` of its keys, and what stays `untested`.
- `block_keys(request, block_size)` spells keys as the built-in schemes do: hex, then the suffix.

None of them computes a hash or decides which field goes into one. Where the engine no longer looks
as expected they give up, because a guess could pass a release that is broken.
"""
