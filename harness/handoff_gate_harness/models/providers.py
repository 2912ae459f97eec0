"""Opens a hosted model from its spec."""

import os
from typing import Any

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel

from handoff_gate_cohorts.settings import ModelSpec
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.secrets import Secrets


def open_model(spec: ModelSpec, timeout: float) -> BaseChatModel:
    """Makes no request. The client's own retries are off, so that ours are the only ones."""
    if spec.name.endswith(":"):
        raise InputError(f"'{spec.name}' names no model; write provider:model, such as openai:gpt-4.1.")
    options: dict[str, Any] = {"max_retries": 0, "timeout": timeout, **spec.options}
    if spec.base_url:
        options["base_url"] = spec.base_url
    if spec.api_key_env:
        if not os.environ.get(spec.api_key_env):
            raise InputError(f"Model '{spec.name}' has no key; set {spec.api_key_env}.")
        options["api_key"] = os.environ[spec.api_key_env]
    try:
        model: BaseChatModel = init_chat_model(spec.name, **options)
    except Exception as error:  # each provider has its own error for a missing key
        raise InputError(_explained(spec.name, error)) from None
    if "stream_usage" in type(model).model_fields and "stream_usage" not in options:
        model = model.model_copy(update={"stream_usage": True})  # or a stream has no usage
    if _lacks_key(model):
        raise InputError(_no_key(spec.name))
    return model


def _lacks_key(model: BaseChatModel) -> bool:
    """Anthropic's client finds out only at its first request."""
    key = getattr(model, "anthropic_api_key", None)
    return key is not None and not key.get_secret_value() and not os.environ.get("ANTHROPIC_AUTH_TOKEN")


def _explained(name: str, error: Exception) -> str:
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
