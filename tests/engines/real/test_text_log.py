"""The tokens of request bodies, against those of vLLM's own renderer."""

import json

import pytest

from kvaudit import get_scheme
from kvaudit.engines.vllm.chat import rules_of
from kvaudit.evidence.requests import RequestLog, Tally, Tokenizer
from tests.engines.real.launch import run_python
from tests.evidence.text_logs import (
    SYSTEM,
    TEMPLATE,
    calling,
    chat,
    tool,
    user,
    write_log,
    write_tokenizer,
)

pytestmark = pytest.mark.engines

# It prints all that it is given, so any difference in a key or in its place shows.
ECHO = (
    "{{ tools | tojson }}{{ documents | tojson }}{{ enable_thinking }}{{ reasoning_effort }}"
    "{{ style }}{{ add_generation_prompt }}{{ messages | tojson }}{# content #}"
)
PARTS_OF = "{%% for m in %s %%}{%% for p in m.content %%}{%% endfor %%}{%% endfor %%}"
TEMPLATES = {
    "its own": None,
    "strings": ECHO,
    "developer": ECHO + "{# 'developer' #}",
    "parts": ECHO
    + "{% for m in messages[1:] %}{% for p in m['content'] %}{% endfor %}{% endfor %}",
    "parts in a macro": ECHO + "{% macro show(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
    "{% set all = messages %}{% for m in all | list %}{{ show(m.content) }}{% endfor %}",
    "parts by name": ECHO + "{% for p in content %}{% endfor %}",
    "no parts in a macro": ECHO + "{% macro f(content) %}{% for p in content %}{% endfor %}"
    "{% endmacro %}{% generation %}x{% endgeneration %}",
    "parts in a namespace": ECHO + "{% set ns = namespace(a=messages) %}" + PARTS_OF % "ns.a",
    "parts through a namespace": ECHO + "{% set ns = namespace() %}{% set ns.a = messages[1:] %}"
    "{% set b = ns.a | list %}" + PARTS_OF % "b",
    "another attribute": ECHO + "{% set ns = namespace(a=messages, b=[]) %}" + PARTS_OF % "ns.b",
    "a tuple": ECHO + "{% set (a,) = messages[:1] %}" + PARTS_OF % "messages",
}
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 258}
CONFIG |= {"max_position_embeddings": 8192}


def text(words, **others):
    return {"type": "text", "text": words, **others}


def after(*messages, **fields):
    return {"messages": [user("Hello"), *messages], **fields}


def responses(asked, **fields):
    return {"url": "/v1/responses", "body": {"input": asked, **fields}}


def messages(*turns, **fields):
    return {"url": "/v1/messages", "body": after(*turns, **fields)}


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def typed(*words, kind="input_text"):
    return [{"type": kind, "text": each} for each in words]


USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"day": 1, "city": "Å"}}
RESULT = {"type": "tool_result", "tool_use_id": "1"}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "s"}
BILLING = "x-anthropic-billing-header: cch=1"
FORWARDED = {"prompt_token_ids": [5, 6, 7]}
FUNCTION = {"name": "f", "arguments": "{}"}
BODIES = {
    "plain": chat("Blåbær 🙂 </s>"),
    "no generation prompt": chat(add_generation_prompt=False),
    "continued": after(
        {"role": "assistant", "content": "It will"},
        add_generation_prompt=False,
        continue_final_message=True,
    ),
    "special tokens": chat(add_special_tokens=True),
    "tools": chat(tools=[tool("city", "day"), tool("day", "city")]),
    "bare tool": chat(tools=[{"function": {"x": 1, "name": "f"}, "y": 2}]),
    "tool in another order": chat(
        tools=[{"function": {"strict": True, "parameters": {"b": 1.0, "a": 1e30}, "name": "f"}}]
    ),
    "deferred tool": chat(tools=[{"defer_loading": True, **tool("city")}]),
    "tool choice none": chat(tools=[tool("city")], tool_choice="none"),
    "documents": chat(documents=[{"title": "a", "text": "b"}, {"text": "c", "title": "d"}]),
    "variables": chat(chat_template_kwargs={"style": {"b": 1, "a": 2}, "unused": 1}),
    "unset variables": chat(chat_template_kwargs={"style": "auto", "enable_thinking": None}),
    "variables that fields outrank": chat(
        chat_template_kwargs={"add_generation_prompt": False, "documents": [{"a": "b"}]}
    ),
    "tools as a variable": chat(tools=[tool("a")], chat_template_kwargs={"tools": [{"b": 1}]}),
    "effort": chat(reasoning_effort="low"),
    "no effort": chat(reasoning_effort="none"),
    "effort and thinking": chat(
        reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}
    ),
    "parts": chat([text("a"), text(""), text("b")]),
    "part with more keys": chat([text("a", cache_control={"type": "ephemeral"})]),
    "thinking part": after(
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, text("b")]}
    ),
    "refusal": after({"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]}),
    "empty": chat(""),
    "names": after({"name": "ann", "x": 1, "task": "t", "content": "a", "role": "user"}),
    "other role": after({"role": "critic", "content": "a"}),
    "developer": after({"role": "developer", "content": [text("a"), text("b")]}, SYSTEM),
    "developer first": {
        "messages": [{"role": "developer", "content": "a", "name": "n"}, user("b")]
    },
    "reasoning": after({"role": "assistant", "content": "a", "reasoning_content": "b"}),
    "call": after(
        calling('{"day": 1, "city": "Oslo"}'),
        {"tool_call_id": "1", "role": "tool", "content": [text("a"), text("b")]},
    ),
    "call without arguments": after(calling("")),
    "call with broken arguments": after(calling('{"a"'), calling("[1]")),
    "call in another order": after(
        {
            "role": "assistant",
            "tool_calls": [
                {"index": 0, "function": FUNCTION | {"x": 1}, "type": "function", "id": "1"}
            ],
        }
    ),
    "no calls": after({"role": "assistant", "content": "a", "tool_calls": []}),
    "null calls": after({"role": "assistant", "content": "a", "tool_calls": None}),
    "truncated": chat(truncate_prompt_tokens=20),
    "truncated right": chat(truncate_prompt_tokens=20, truncation_side="right"),
    "truncated left": chat(
        truncate_prompt_tokens=9, truncation_side="left", add_special_tokens=True
    ),
    "forwarded ids": chat(kv_transfer_params=FORWARDED),
    "forwarded ids and echo": chat(kv_transfer_params=FORWARDED, echo="true"),
    "forwarded ids and no echo": chat(kv_transfer_params=FORWARDED, echo="false"),
    "forwarded ids and text": chat(kv_transfer_params=FORWARDED, return_prompt_text=True),
    "billing line": after({"role": "system", "content": f"{BILLING}\n{BILLING}\na"}),
    "billing parts": after(
        {"role": "system", "content": [text(f"{BILLING}\n"), text(f"{BILLING}\na", x=1), text("")]}
    ),
    "billing in other roles": after({"role": "developer", "content": BILLING}, user(BILLING)),
    "refusal as content": after({"role": "assistant", "content": None, "refusal": "a"}),
    "refusal beside an empty part": after(
        {"role": "assistant", "content": [text("")], "refusal": "a"}
    ),
    "responses": responses("Hello", instructions="Be brief.", add_generation_prompt=False),
    "responses, empty": responses("", instructions="", tools=[]),
    "responses, parts": responses([SYSTEM, user(typed("a", "", "b")) | {"type": "message"}]),
    "responses, developer": responses(
        [user("a"), {"role": "developer", "content": typed("b", "c")}], instructions="d"
    ),
    "responses, turns": responses(
        [
            user("a") | {"id": "1", "status": "completed"},
            said("b"),
            said(typed("c", kind="output_text"), type="message"),
            said(typed("d", kind="output_text"), type="message", id="2", status="completed"),
            said(""),
            said("e", type="message"),
        ]
    ),
    "responses, billing": responses(
        [{"role": "system", "content": typed(f"{BILLING}\na")}], instructions=f"{BILLING}\nb"
    ),
    "responses, effort": responses("a", reasoning={"effort": "low"}),
    "responses, no effort": responses("a", reasoning={"effort": "none"}),
    "responses, variables": responses(
        "a", chat_template_kwargs={"style": 1, "add_generation_prompt": False, "documents": []}
    ),
    "messages": messages(system="Be brief.", add_generation_prompt=False),
    "messages, blocks": messages(
        said([text("a", cache_control={"type": "ephemeral"})]),
        user([text("b"), text(""), text("c")]),
        system=[text(f"{BILLING}\nd"), text("e"), text("f")],
    ),
    "messages, billing": messages(system=f"{BILLING}\na"),
    "messages, empty": messages(said([]), user([text("")]), user(""), system="", tools=[]),
    "messages, thinking": messages(
        said([THOUGHT, {"type": "redacted_thinking", "data": "x"}, THOUGHT, text("a")]),
        user([THOUGHT, text("b")]),
        thinking={"type": "enabled", "budget_tokens": 1024},
    ),
    "messages, effort": messages(
        output_config={"effort": "low"},
        thinking={"type": "adaptive"},
        chat_template_kwargs={"style": 1},
    ),
    "messages, tools": messages(
        said([USE, USE | {"input": {}}]),
        user([text("a"), RESULT | {"content": [text("b"), text(""), text("c")]}, RESULT]),
        said([text("d"), USE]),
        user([RESULT | {"content": "e", "is_error": True}]),
        tools=[
            {"input_schema": {"properties": {}}, "name": "f", "strict": True},
            {"name": "g", "description": "h", "input_schema": {"type": "object", "a": 1}},
        ],
    ),
    "messages, no tool chosen": messages(
        tools=[{"name": "f", "input_schema": {}}], tool_choice={"type": "none"}
    ),
    "prompt": {"prompt": "Once upon a time"},
    "prompt without special tokens": {"prompt": "Once", "add_special_tokens": False},
    "prompts": {"prompt": ["Once", "Twice"]},
    "ids": {"prompt": [1, 2, 3]},
    "lists of ids": {"prompt": [[1, 2, 3], [4]], "truncate_prompt_tokens": 2},
    "prompt truncated": {"prompt": "Once upon", "truncate_prompt_tokens": 4},
    "prompt cut to one": {"prompt": "Once", "truncate_prompt_tokens": 1, "truncation_side": "left"},
    "ids truncated left": {
        "prompt": [256, 1, 2],
        "truncate_prompt_tokens": 2,
        "truncation_side": "left",
    },
    "prompt truncated left": {
        "prompt": "Once upon",
        "truncate_prompt_tokens": 4,
        "truncation_side": "left",
    },
}


@pytest.mark.parametrize("release", ["0.30.0", "0.31.0", "0.35.0", "0.36.0"])
def test_tokens_equal_those_of_the_server(release, tmp_path):
    model = write_tokenizer(tmp_path / "model", TEMPLATE)
    (model / "config.json").write_text(json.dumps(CONFIG))
    bodies = list(BODIES.values())
    jobs = [{"model": str(model), "template": t, "bodies": bodies} for t in TEMPLATES.values()]
    (tmp_path / "job.json").write_text(json.dumps(jobs))
    printed = run_python(
        "vllm", release, "-m", "tests.engines.real.vllm_renderer", tmp_path / "job.json"
    )
    log, rules = write_log(tmp_path, *bodies), rules_of(get_scheme(f"vllm@{release}"))

    for name, answers in zip(TEMPLATES, json.loads(printed.splitlines()[-1]), strict=True):
        (tmp_path / "template").write_text(TEMPLATES[name] or "")
        tokenizer = Tokenizer.of(model, TEMPLATES[name] and tmp_path / "template", rules)
        ours, tally = {}, Tally()
        for request in RequestLog([log], tokenizer=tokenizer).requests(tally):
            ours.setdefault(list(BODIES)[request.location.line - 1], []).append(
                request.tokens.tolist()
            )
        assert ours == dict(zip(BODIES, answers, strict=True)), name
