from .comparison.report import Report as Report
from .comparison.report import report as report
from .errors import InputError as InputError
from .record import EpisodeRecord as EpisodeRecord
from .routing.observation import RoutingChoice as RoutingChoice
from .routing.observation import RoutingObservation as RoutingObservation
from .routing.report import RoutingReport as RoutingReport
