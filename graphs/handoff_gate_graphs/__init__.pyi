from .scripted import Call as Call
from .scripted import ScriptedModel as ScriptedModel
