"""Turns the `suite` of a cohort file into a `Suite`."""

import inspect
from collections.abc import Mapping, Sequence

from handoff_gate_cohorts.cohort import Cohort, Given
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.suites.case_files import cases_suite, names_cases
from handoff_gate_harness.suites.cases import Case, CaseSuite
from handoff_gate_harness.suites.protocol import Suite
from handoff_gate_harness.user_code.fingerprints import fingerprint
from handoff_gate_harness.user_code.loading import blamed_on, load_object

SUITES = {
    "appworld": "handoff_gate_harness.suites.appworld:AppWorldSuite",
    "bfcl": "handoff_gate_harness.suites.bfcl:BfclSuite",
    "gaia": "handoff_gate_harness.suites.gaia:GaiaSuite",
    "tau": "handoff_gate_harness.suites.tau:TauSuite",
}


def load_suite(cohort: Cohort) -> Suite:
    given = cohort.suite.value if isinstance(cohort.suite, Given) else None
    if isinstance(given, list) and all(isinstance(row, Mapping) for row in given):
        return cases_suite(cohort, given)
    if names_cases(cohort.suite):
        return cases_suite(cohort)
    if cohort.judge:
        raise InputError(
            f"Suite {cohort.suite} has its own judge; remove `judge`, which is for a file of cases."
        )
    reference = SUITES.get(cohort.suite, cohort.suite)
    if ":" not in reference and not isinstance(reference, Given):
        raise InputError(
            f"Unknown suite '{reference}'; use one of {', '.join(SUITES)}, a file of cases, or module:name."
        )
    found = load_object(reference, cohort.folder)
    if callable(found):
        signature, options = inspect.signature(found), dict(cohort.suite_options)
        if "cohort_folder" in signature.parameters:
            options["cohort_folder"] = cohort.folder
        try:
            signature.bind(**options)
        except TypeError as error:
            raise InputError(f"Suite {cohort.suite}: {error}; correct [suite_options].") from None
        with blamed_on(f"Suite {cohort.suite}"):
            found = found(**options)
    if isinstance(found, Sequence) and all(isinstance(case, Case) for case in found):
        return CaseSuite(found)
    if isinstance(found, list) and isinstance(reference, Given):
        raise InputError(
            'compare(): give every case as a dict, as in {"input": "Hi", ...}, or every one as a Case.'
        )
    if not isinstance(found, Suite):
        raise InputError(f"'{reference}' is a {type(found).__name__}; name a Suite or a list of Case.")
    if cohort.suite not in SUITES:
        vars(found)["source_fingerprint"] = fingerprint(reference, cohort.folder)  # It may be frozen.
    return found
