from .delegation.rules import Handoff as Handoff
from .delegation.tools import call_model_tool as call_model_tool
from .delegation.tools import read_profile_tool as read_profile_tool
from .scripted import Call as Call
from .scripted import ScriptedModel as ScriptedModel
