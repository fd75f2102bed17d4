"""A tiny tokenizer, chat templates and request bodies."""

import json

from kvaudit.engines.vllm.chat import EVERY_RELEASE
from kvaudit.evidence import requests

TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% if documents %}documents: {{ documents | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'bad' %}{{ raise_exception(message.content) }}{% endif %}"
    "<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SYSTEM = {"role": "system", "content": "You answer questions about the weather, in one line."}


def read_tokenizer(name, template=None):
    return requests.Tokenizer.of(name, template, EVERY_RELEASE)


def write_tokenizer(folder, template=TEMPLATE):
    """A token a byte, so that tokens can be read as text. Plain text starts with <s>."""
    from tokenizers import Tokenizer, models, processors

    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>"]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def user(content):
    return {"role": "user", "content": content}


def chat(content="Will it rain in Oslo?", **fields):
    return {"messages": [SYSTEM, user(content)], **fields}


def tool(*properties):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in properties}}
    function = {"name": "weather", "description": "Looks it up.", "parameters": schema}
    return {"type": "function", "function": function}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def write_log(folder, *lines, name="log"):
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / name
