"""Opens a hosted model from its spec, and meets what each provider demands of a request."""

import os
import re
from itertools import groupby
from math import ceil
from typing import Any

import orjson
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from pydantic import ValidationError

from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.secrets.names import is_secret
from handoff_gate_evals.traces.json_text import encodable
from handoff_gate_harness import compat
from handoff_gate_harness.models.calls import ModelCall
from handoff_gate_harness.models.faults import provider_status
from handoff_gate_harness.models.sending import with_whole_streams
from handoff_gate_harness.secrets import Secrets

_FIRST_WITH_TOOLS_ONLY_IN_RESPONSES = (5, 6)
"""From gpt-5.6 on, Chat Completions refuses function tools unless reasoning is off."""
_ADDRESS_FIELDS = ("azure_endpoint", "base_url", "anthropic_api_url", "groq_api_base", "openrouter_api_base")
_CACHE_PROMPT = {"cache_control": {"type": "ephemeral"}}


def open_model(spec: ModelSpec, timeout: float) -> BaseChatModel:
    """Makes no request. The client's own retries are off, so that ours are the only ones."""
    if spec.name.endswith(":"):
        raise InputError(f"'{spec.name}' names no model; write provider:model, such as openai:gpt-4.1.")
    if keys := [name for name, value in spec.options.items() if is_secret(name, value)]:
        raise InputError(f"Model '{spec.name}' has a key in {keys[0]}; name its variable with api_key_env.")
    if spec.api_key_env and not os.environ.get(spec.api_key_env):
        raise InputError(f"Model '{spec.name}' has no key; set {spec.api_key_env}.")
    try:
        model: BaseChatModel = init_chat_model(spec.name, **_options(spec, timeout))
    except Exception as error:  # each provider has its own error for a missing key
        raise InputError(_explained(spec.name, error)) from None
    if _lacks_key(model):
        raise InputError(_no_key(spec.name))
    needed = {name: value for name, value in _needed_settings(model).items() if name not in spec.options}
    model = model.model_copy(update=needed)
    if compat.model_kind(model) == "anthropic-chat":  # Anthropic caches nothing unless it is asked to.
        model = model.model_copy(update={"model_kwargs": _CACHE_PROMPT | vars(model)["model_kwargs"]})
    if spec.name.startswith("openrouter:") and not spec.options.get("max_retries"):
        vars(model)["client"].sdk_configuration.retry_config = None  # Left unset, it retries for an hour.
    return with_whole_streams(model)


def _options(spec: ModelSpec, timeout: float) -> dict[str, Any]:
    """The arguments for `init_chat_model`. Our own time-out ends a try, so the client's must come later."""
    seconds, provider = ceil(timeout) + 1, spec.name.partition(":")[0]
    key = os.environ[spec.api_key_env] if spec.api_key_env else None
    options: dict[str, Any] = {
        "max_retries": 0,
        "timeout": seconds,
        "api_key": key,
        "base_url": spec.base_url,
    }
    if provider == "openrouter":
        options["timeout"] = 1000 * seconds
    elif provider == "ollama":  # It ignores the usual arguments.
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options["client_kwargs"] = {"timeout": seconds, "headers": headers}
    elif provider == "azure_openai" and "/openai" not in (spec.base_url or ""):
        options["azure_endpoint"] = options.pop("base_url")
    return {name: value for name, value in options.items() if value is not None} | spec.options


def server_address(model: BaseChatModel) -> str | None:
    """Where the model's requests go, if its settings or its client say so."""
    client = getattr(model, "root_client", None) or getattr(model, "client", None)
    found = (
        *(getattr(model, name, None) for name in _ADDRESS_FIELDS),
        getattr(client, "base_url", None),
        getattr(getattr(client, "meta", None), "endpoint_url", None),  # botocore's
    )
    return next((str(address) for address in found if address), None)


def switch_endpoint(call: ModelCall, error: Exception) -> bool:
    """Moves an OpenAI model to the Responses API if `error` says that the request belongs there.

    Returns whether it did.
    """
    model: Any = call.model
    if "v1/responses" not in str(error) or provider_status(error) not in (400, 404) or call.has_switched:
        return False
    if getattr(model, "use_responses_api", False) is False:  # Another provider, or the user's own choice.
        return False
    model.use_responses_api = call.has_switched = True
    return True


def encodable_messages(messages: list[BaseMessage]) -> list[BaseMessage]:
    """No client can send half an emoji, as a tool leaves when it cuts a text. It becomes a question mark."""
    return [
        message if _is_encodable(vars(message)) else message.model_copy(update=_encodable(vars(message)))
        for message in messages
    ]


def _is_encodable(fields: dict[str, Any]) -> bool:
    try:
        return bool(orjson.dumps(fields, default=id))
    except TypeError:
        return False


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_encodable(item) for item in value]
    return encodable(value) if isinstance(value, str) else value


def legal_messages(model: BaseChatModel, messages: list[BaseMessage], options: Any) -> list[BaseMessage]:
    """Takes images out of tool results where the model cannot have them there.

    In the Chat Completions protocol a tool result holds only text, so the images follow in a user message.
    A model that is not known to see gets a note in their place.
    """
    if not any(map(_images, messages)):
        return messages
    sees = (model.profile or {}).get("image_inputs")
    if sees is not False and not compat.uses_chat_completions(model, options):
        return messages
    note = "[The image follows.]" if sees else "[An image, which cannot be shown to this model.]"
    legal: list[BaseMessage] = []
    for _, run in groupby(messages, key=lambda message: message.type):
        images: list[Any] = []
        for message in run:
            images += (own := _images(message))
            legal.append(
                message.model_copy(update={"content": f"{message.text}\n{note}"}) if own else message
            )
        if images and sees:
            legal.append(HumanMessage(content=images))
    return legal


def _images(message: BaseMessage) -> list[Any]:
    if not isinstance(message, ToolMessage) or isinstance(message.content, str):
        return []
    return [block for block in message.content_blocks if block["type"] == "image"]


def _needed_settings(model: BaseChatModel) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if "stream_usage" in type(model).model_fields:
        settings["stream_usage"] = True  # Otherwise a stream has no usage.
    if compat.model_kind(model) == "openai-chat" and getattr(model, "reasoning_effort", None) != "none":
        number = re.match(r"gpt-(\d(?:\.\d+)?)(-|$)", vars(model)["model_name"])
        if number and tuple(map(int, number[1].split("."))) >= _FIRST_WITH_TOOLS_ONLY_IN_RESPONSES:
            settings["use_responses_api"] = True
    return settings


def _lacks_key(model: BaseChatModel) -> bool:
    """Anthropic's client finds out only at its first request."""
    key = getattr(model, "anthropic_api_key", None)
    return key is not None and not key.get_secret_value() and not os.environ.get("ANTHROPIC_AUTH_TOKEN")


def _explained(name: str, error: Exception) -> str:
    if isinstance(error, ValidationError):  # Its whole text quotes a piece of the settings, key and all.
        first = error.errors()[0]
        error = ValueError(" ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")]))
    text = str(error).lower()
    if "unable to infer" in text or "unsupported provider" in text:
        return f"Unknown model '{name}'; write provider:model, such as openai:gpt-4.1, or scripted."
    if "api_key" in text or "api key" in text:
        return _no_key(name)
    return f"Cannot open model '{name}': {Secrets().describe(error)}"


def _no_key(name: str) -> str:
    provider, colon, _ = name.partition(":")
    usual = {"google_genai": "GOOGLE", "mistralai": "MISTRAL"}.get(provider, provider.upper())
    return f"Model '{name}' has no key; set {f'{usual}_API_KEY' if colon else 'the key of its provider'}."
