"""Sends the calls of a model that a user's code made for itself through the meter, like any other."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from langchain_core.language_models import BaseChatModel

from handoff_gate_evals.errors import InputError
from handoff_gate_harness import compat
from handoff_gate_harness.models.meter import Meter
from handoff_gate_harness.models.metered import MeteredModel
from handoff_gate_harness.models.sending import SENDING

IN_EPISODE: ContextVar[bool] = ContextVar("in_episode", default=False)
"""False in a bare thread, which gets no context from the episode that starts it."""
NO_REQUESTS: ContextVar[str | None] = ContextVar("no_requests", default=None)
"""Where it is set, a provider's own client may send no request, and this says why."""
_WRAP: ContextVar[Callable[[BaseChatModel], MeteredModel] | None] = ContextVar("wrap", default=None)
_METER: ContextVar[Meter | None] = ContextVar("meter", default=None)
_open_meters: set[Meter] = set()

_MODEL_ADDRESS = re.compile(
    r"(/chat/completions|/openai/(responses|deployments/.+/embeddings)"
    r"|:((stream)?(generateContent|rawPredict)|(batch)?embedContents?)"  # Gemini and Vertex
    r"|/model/.+/(converse|invoke)(-stream|-with-response-stream)?)(\?|$)",  # Bedrock
    re.IGNORECASE,
)
_POSSIBLE_MODEL_ADDRESS = re.compile(
    r"/(v[12]|api)/(completions|responses|messages|chat|generate|embed|embeddings)(\?|$)"
)
"""Providers have these paths, and so has many a service that sends text messages or keeps a survey."""
_EMBEDS = re.compile(r"(/embed(dings)?|:(batch)?embedContents?|embed[^/]*/invoke)(\?|$)", re.IGNORECASE)


@contextmanager
def metering_own_models(model: Callable[..., MeteredModel], meter: Meter) -> Iterator[None]:
    """Within the block, and in the tasks and pools that it uses, each chat model reports to `meter`.

    `model` is `Player.model` for one task. A request to a provider that no chat model made cannot be counted,
    and `meter` is told of it.
    """
    wrapped: dict[int, tuple[BaseChatModel, MeteredModel]] = {}

    def wrap_once(own: BaseChatModel) -> MeteredModel:
        if id(own) not in wrapped:  # Holding the model keeps its id from being reused.
            wrapped[id(own)] = own, model(meter, own, in_users_graph=True, user_created=True)
        return wrapped[id(own)][1]

    with compat.patching():
        compat.divert_models(_metered)
        compat.keep_context_in_pools(_WRAP.get)
        compat.watch_requests(_note_request)
        token, meter_token = _WRAP.set(wrap_once), _METER.set(meter)
        _open_meters.add(meter)
        try:
            yield
        finally:
            _open_meters.discard(meter)
            _WRAP.reset(token)
            _METER.reset(meter_token)


def _metered(model: BaseChatModel) -> MeteredModel | None:
    """The model that is to take this one's call, if any."""
    wrap = _WRAP.get()
    return wrap(model) if wrap and not SENDING.get() and not isinstance(model, MeteredModel) else None


def _note_request(method: str, address: str, body: Any) -> None:
    if SENDING.get() or method != "POST" or not _is_for_a_model(address, body):
        return
    own = _METER.get()
    # A bare thread may serve any episode that is under way, so none of them can claim to know its use.
    suspects = [own] if own else [] if IN_EPISODE.get() else list(_open_meters)
    for meter in suspects:
        if _EMBEDS.search(address):
            meter.add_embeddings()
        elif not own:
            meter.add_stray_call()
        elif reason := NO_REQUESTS.get():
            raise InputError(reason)
        else:
            meter.add_unseen_call()


def _is_for_a_model(address: str, body: Any) -> bool:
    if _POSSIBLE_MODEL_ADDRESS.search(address):
        with suppress(ValueError, TypeError):
            text = body.decode() if hasattr(body, "decode") else body  # Bytes, or a payload of aiohttp's.
            return "model" in (text if isinstance(text, dict) else json.loads(text))
    return bool(_MODEL_ADDRESS.search(address))
