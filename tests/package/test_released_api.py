"""The names that release 0.1.0 exported or showed in its manual, which programs may rely on."""

import inspect
from importlib import import_module

import pytest

NAMES = {
    "kvaudit": "CheckResult Finding InputError KvauditError NotEnoughEvidence OperationFailed "
    "PurgeResult Request Request.of RollbackResult ScanResult ScanResult.exit_code Scheme check "
    "get_scheme invalidate migrate purge rollback scan verify write_snapshot",
    "kvaudit.core.scope": "Scope.of",
    "kvaudit.testing": "assert_keys_sound",
    "kvaudit.integrations.vllm": "Export snapshot watch LeftOut.NO_EVENT LeftOut.UNEXPLAINED "
    "LeftOut.AMBIGUOUS LeftOut.POISONED",
    "kvaudit.runtime": "Completion KVCache KVCacheManager Model PageShape ReuseScope "
    "TinyTransformer Usage generate generate_uncached",
}
PARAMETERS = {
    ("kvaudit", "rollback"): "target",
    ("kvaudit", "purge"): "target",
    ("kvaudit", "get_scheme"): "spec",
    ("kvaudit", "write_snapshot"): "path pool index scheme block_size layout pages_per_shard",
    ("kvaudit", "ScanResult"): "findings entries actions from_scheme to_scheme block_size pictures",
    ("kvaudit", "CheckResult"): "findings table waived untested",
    ("kvaudit", "Finding"): "rule scheme message locations namespaces impact example",
    ("kvaudit.testing", "assert_keys_sound"): "function fields lock",
    ("kvaudit.integrations.vllm", "snapshot"): "llm path events adapter_paths",
    ("kvaudit.integrations.vllm", "Export"): "path scheme pages left_out",
    ("kvaudit.runtime", "KVCacheManager.create_kv_cache"): "reuse_scope tokens priority",
    ("kvaudit.runtime", "KVCacheManager.probe_reuse"): "reuse_scope tokens",
    ("kvaudit.runtime", "KVCache.resize"): "capacity history_length",
}


def find(module, name):
    if module == "kvaudit.runtime":
        pytest.importorskip("torch")
    found = import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_still_there(module):
    assert all(find(module, name) for name in NAMES[module].split())


@pytest.mark.parametrize(("module", "name"), PARAMETERS)
def test_parameters_and_fields_keep_their_names(module, name):
    now = inspect.signature(find(module, name)).parameters
    assert set(PARAMETERS[module, name].split()) <= set(now)
