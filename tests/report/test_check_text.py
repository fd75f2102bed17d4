import io
import json

import pytest
from rich.console import Console

from kvaudit.core.results import PROPERTIES
from kvaudit.report.text import render
from tests.report.results import HIGH, MEDIUM, PAIR, awkward_results, checked


def shown(result, width=80):
    page = io.StringIO()
    render(result, Console(file=page, width=width, color_system=None))
    return page.getvalue()


def words(result):
    return " ".join(shown(result).split())


@pytest.mark.parametrize(
    ("result", "headline"),
    [
        (checked(), "CLEAN  the probes found no fault"),
        (checked(HIGH, MEDIUM, doubts=("why",)), "FINDINGS  2 faults"),
        (checked(doubts=("why",)), "INCONCLUSIVE  "),
        (checked(waived=(HIGH,)), "CLEAN  the probes found no new fault in these keys, 1 waived"),
    ],
)
def test_the_verdict_comes_first(result, headline):
    assert shown(result).startswith(headline)


@pytest.mark.parametrize("width", [20, 80, 200])
def test_a_pair_is_never_wrapped_cut_or_reordered(width):
    lines = shown(checked(HIGH), width).splitlines()
    pasted = [json.loads(line) for line in lines if line.lstrip().startswith("{")]
    assert [list(request.items()) for request in pasted] == [list(r.items()) for r in PAIR]


def test_a_pair_says_which_keys_to_compare():
    assert "With block size 32, keys[1] of these two requests are equal, but must differ" in words(
        checked(HIGH)
    )


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize(("outcome", "mark"), [("fail", "FAIL"), ("waived", "waived")])
def test_the_widest_table_fits_80_columns_with_nothing_cut(width, outcome, mark):
    fields = ["tokens", "lora_name", "a_field_with_a_very_long_name", "模型模型模型"]
    table = {field: dict.fromkeys(PROPERTIES, outcome) for field in fields}
    lines = shown(checked(table=table), width).split("\n\n")[1].splitlines()
    assert max(map(len, lines)) <= 80
    cells = [word for field in fields for word in (field, *[mark] * len(PROPERTIES))]
    assert " ".join(lines).split() == [*PROPERTIES, *cells]


def test_marks_differ_without_colour_and_only_failures_get_a_legend():
    table = {
        "tokens": {"hashed": "pass", "tagged": "fail", "strong": "waived"},
        "salt": {"hashed": "untested", "tagged": "pass"},
    }
    text = words(checked(table=table))
    assert "tokens ok FAIL waived salt ? ok - (? not tested, - does not apply)" in text
    assert [name for name, meaning in PROPERTIES.items() if meaning in text] == ["tagged", "strong"]


def test_an_installed_engine_is_compared_with_the_built_in_schemes():
    both = "match vllm-0.19 (vLLM 0.19 to 0.28) and vllm-0.29 (vLLM 0.29 to 0.30)."
    assert both in words(checked(equals=("vllm-0.19", "vllm-0.29")))
    assert "no built-in scheme" in words(checked(equals=()))
    assert "Its keys" not in words(checked())


def test_nothing_that_limits_the_verdict_is_left_out():
    limits = {"stale_waivers": ("key-drift",), "untested": ("media",), "doubts": ("few keys",)}
    text = words(checked(waived=(MEDIUM,), notes=("slow",), **limits))
    for part in (
        "1 waived finding, 1 stale waiver",
        "Waived: - weak-key (tokens): Keys have 64 bits.",
        "The waiver key-drift is stale",
        "Not tested: - media",
        "Doubt: few keys",
        "Note: slow",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("changes", "scheme"),
    [
        ({"subject": "untagged"}, "untagged"),
        ({"subject": "vllm 0.30.0", "equals": ("vllm-0.29",)}, "vllm-0.29"),
        ({"subject": "vllm 9.0", "equals": ()}, None),
        ({"subject": "vllm-0.19"}, None),  # its root is random
        ({"subject": "keys.py:block_keys"}, None),
    ],
)
def test_hash_is_suggested_only_where_it_would_work(changes, scheme):
    suggested = [line.strip() for line in shown(checked(HIGH, **changes)).splitlines()]
    expected = [f"kvaudit hash {scheme} --requests - --block-size 32"] if scheme else []
    assert [line for line in suggested if line.startswith("kvaudit hash")] == expected


@pytest.mark.parametrize("result", awkward_results())
def test_names_cannot_steer_the_terminal(result):
    text = shown(result, 200)
    assert text.replace("\n", "").isprintable()
    assert "[bold]" in text
