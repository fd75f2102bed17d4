"""Prints the token ids that vLLM's OpenAI server makes of request bodies; null where it refuses.

python -m tests.engines.real.vllm_renderer JOB.json, a list of {"model", "template", "bodies"}.
A body for another endpoint is given as {"url", "body"}.
"""

import asyncio
import json
import sys
from inspect import signature
from pathlib import Path
from unittest.mock import MagicMock

from tests.engines.real import vllm_cpu


async def render(model, template, bodies):
    from vllm.config import ModelConfig, VllmConfig
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.renderers import renderer_from_config
    from vllm.renderers.online_renderer import OnlineRenderer

    config = ModelConfig(model=model, max_model_len=8192)
    renderer = renderer_from_config(VllmConfig(model_config=config))
    settings = {"chat_template": template, "chat_template_content_format": "auto"}
    if "chat_template" not in signature(OnlineRenderer).parameters:  # from 0.36
        from vllm.renderers.types import ChatTemplateConfig

        renderer.set_chat_template_config(ChatTemplateConfig(**settings))
        settings = {}
    server = OnlineRenderer(
        config, renderer, request_logger=None, enable_auto_tools=True, **settings
    )
    answers = []
    for body in bodies:
        try:
            url, body = body.get("url"), body.get("body", body)
            if url == "/v1/responses":
                inputs = [(await server.render_responses(ResponsesRequest(**body))).engine_input]
            elif url == "/v1/messages":
                request = AnthropicMessagesRequest(model="base", max_tokens=2000, **body)
                chat = AnthropicServingMessages.to_chat_completion_request(request)
                _, inputs = await server.render_chat(chat)
            elif "messages" in body:
                _, inputs = await server.render_chat(ChatCompletionRequest(**body))
            else:
                inputs = await server.render_completion(CompletionRequest(**body))
            answers.append([each["prompt_token_ids"] for each in inputs])
        except Exception as error:
            print(repr(error), file=sys.stderr)
            answers.append(None)
    return answers


if __name__ == "__main__":
    vllm_cpu.install()
    sys.modules["meteorjson"] = MagicMock()  # 0.36 writes its replies with it
    jobs = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([asyncio.run(render(**job)) for job in jobs]))
