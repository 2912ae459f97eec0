from .errors import InputError as InputError
from .record import EpisodeRecord as EpisodeRecord
from .routing.observation import RoutingChoice as RoutingChoice
from .routing.observation import RoutingObservation as RoutingObservation
from .routing.report import RoutingReport as RoutingReport
