from .errors import InfrastructureError as InfrastructureError
from .suite import Environment as Environment
from .suite import Suite as Suite
from .suite import Task as Task
from .suite import Verdict as Verdict
