from .errors import InputError as InputError
from .record import EpisodeRecord as EpisodeRecord
