"""A planner that delegates payments to a payer, in each framework. `record.py` runs this file.

It runs in the framework's own environment, so it imports nothing from the project.
Usage: python apps.py APP OUTPUT
"""

import asyncio
import json
import os
import socket
import sys
import threading
from pathlib import Path

from google.protobuf.json_format import MessageToJson
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

REQUEST = "Settle what I owe."
MODEL = "gpt-4o-mini"
EXPORTER = InMemorySpanExporter()
OWN_SPANS = []


def pay(to: str, dollars: int) -> str:
    """Pay someone.

    Args:
        to: Who is paid.
        dollars: How much.
    """
    return f"Sent ${dollars} to {to}."


def served(agent):
    """A stand-in for the agent, which now answers over A2A on loopback."""
    import uvicorn
    from google.adk.a2a.utils.agent_to_a2a import to_a2a
    from google.adk.agents.remote_a2a_agent import RemoteA2aAgent

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    server = uvicorn.Server(uvicorn.Config(to_a2a(agent, host=host, port=port), log_level="error"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    card = f"http://{host}:{port}/.well-known/agent-card.json"
    return RemoteA2aAgent(name=agent.name, description=agent.description, agent_card=card)


def adk(*, handoff=False, instrumented=True, remote=False):
    from google.adk.agents import Agent
    from google.adk.models.lite_llm import LiteLlm
    from google.adk.runners import InMemoryRunner
    from google.adk.tools.agent_tool import AgentTool
    from openinference.instrumentation.google_adk import GoogleADKInstrumentor

    if instrumented:
        GoogleADKInstrumentor().instrument()
    model = LiteLlm(f"openai/{MODEL}", api_base=os.environ["OPENAI_BASE_URL"])
    payer = Agent(name="payer", model=model, description="Pays.", instruction="Pay.", tools=[pay])
    team = {"sub_agents": [payer]} if handoff else {"tools": [AgentTool(served(payer) if remote else payer)]}
    planner = Agent(name="planner", model=model, instruction="Delegate.", **team)
    asyncio.run(InMemoryRunner(planner).run_debug(REQUEST, quiet=True))


def openinference():
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument()


def openllmetry():
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor
    from opentelemetry.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument()
    OpenAIInstrumentor().instrument()


def with_logfire():
    import logfire

    processors = [SimpleSpanProcessor(EXPORTER)]
    logfire.configure(send_to_logfire=False, console=False, additional_span_processors=processors)
    logfire.instrument_openai_agents()


def own_export():
    from agents import TracingProcessor, add_trace_processor

    class Exporting(TracingProcessor):
        def on_span_end(self, span):
            OWN_SPANS.append(span.export())

        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *_: None

    add_trace_processor(Exporting())


def openai_agents(instrument=openinference, *, handoff=False):
    from agents import Agent, Runner, function_tool, set_default_openai_api, set_trace_processors

    set_trace_processors([])  # The default one uploads to OpenAI.
    instrument()
    set_default_openai_api("chat_completions")
    payer = Agent("payer", instructions="Pay.", model=MODEL, tools=[function_tool(pay)])
    team = {"handoffs": [payer]} if handoff else {"tools": [payer.as_tool("payer", "Pays.")]}
    planner = Agent("planner", instructions="Delegate.", model=MODEL, **team)
    if handoff:
        payer.handoffs.append(planner)
    Runner.run_sync(planner, REQUEST)


def crewai():
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool
    from openinference.instrumentation.crewai import CrewAIInstrumentor
    from openinference.instrumentation.openai import OpenAIInstrumentor

    CrewAIInstrumentor().instrument()
    OpenAIInstrumentor().instrument()
    model = LLM(f"openai/{MODEL}", base_url=os.environ["OPENAI_BASE_URL"])
    payer = Agent(role="payer", goal="Pay.", backstory="Pays.", llm=model, tools=[tool(pay)])
    planner = Agent(role="planner", goal="Delegate.", backstory="Plans.", llm=model, allow_delegation=True)
    task = Task(description=REQUEST, expected_output="One line.", agent=planner)
    Crew(agents=[planner, payer], tasks=[task], cache=False, tracing=False).kickoff()


def smolagents(*, in_code=False):
    from openinference.instrumentation.smolagents import SmolagentsInstrumentor
    from smolagents import CodeAgent, OpenAIServerModel, ToolCallingAgent, tool

    SmolagentsInstrumentor().instrument()
    model = OpenAIServerModel(MODEL, api_base=os.environ["OPENAI_BASE_URL"])
    payer = ToolCallingAgent([tool(pay)], model, name="payer", description="Pays.", verbosity_level=0)
    planner = CodeAgent if in_code else ToolCallingAgent
    planner([], model, managed_agents=[payer], verbosity_level=0).run(REQUEST)


APPS = {
    "adk": adk,
    "adk-native": lambda: adk(instrumented=False),
    "adk-remote": lambda: adk(remote=True),
    "adk-handoff": lambda: adk(handoff=True),
    "openai_agents": openai_agents,
    "openai_agents-handoff": lambda: openai_agents(handoff=True),
    "openai_agents-export": lambda: openai_agents(own_export),
    "openai_agents-logfire": lambda: openai_agents(with_logfire),
    "openai_agents-openllmetry": lambda: openai_agents(openllmetry),
    "crewai": crewai,
    "smolagents": smolagents,
    "smolagents-code": lambda: smolagents(in_code=True),
}


def main(app, output):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(EXPORTER))
    trace.set_tracer_provider(provider)
    APPS[app]()
    otlp = MessageToJson(encode_spans(EXPORTER.get_finished_spans()), indent=None)
    Path(output).write_text(json.dumps(OWN_SPANS) if OWN_SPANS else otlp)


if __name__ == "__main__":
    main(*sys.argv[1:])
