from .cohort import CohortError as CohortError
from .loading import builtin_cohorts as builtin_cohorts
from .loading import load_cohort as load_cohort
