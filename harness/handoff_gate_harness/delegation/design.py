"""What a study will do, worked out and checked before any episode runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from handoff_gate_cohorts.cohort import FLOOR_ARM, Cohort
from handoff_gate_cohorts.delegation import CARD_FLAVOURS, DelegationSpec, PeerSpec
from handoff_gate_evals.delegation.split import ONE_IN, split_tasks
from handoff_gate_evals.delegation.study import FEWEST_TASKS, Profile, Study, read_study
from handoff_gate_evals.delegation.tagger import Taxonomy, load_taxonomy
from handoff_gate_evals.display.formats import counted, listed
from handoff_gate_evals.errors import InputError
from handoff_gate_harness.delegation.cards import card_path
from handoff_gate_harness.models.prices import Tariff
from handoff_gate_harness.suites.loading import load_suite
from handoff_gate_harness.suites.protocol import Suite, Task
from handoff_gate_harness.user_code.loading import load_object


@dataclass(frozen=True, kw_only=True)
class Design:
    cohort: Cohort
    spec: DelegationSpec
    """With `conditions` and `orchestrators` spelled out, and each peer's price filled in."""
    taxonomy: Taxonomy
    earlier_folder: Path | None
    earlier: Study | None
    """The study that `cards_from` names."""

    def study(self, suite: Suite, tasks: Sequence[Task]) -> Study:
        """Splits `tasks`, which are all that the run has prepared."""
        spec, name, warnings = self.spec, self.cohort.suite, []
        own = suite.tasks(self.cohort.tasks) if spec.profile_tasks else tasks
        if self.earlier:
            stage_1 = self.earlier.stage_1
        elif spec.profile_tasks:
            stage_1 = [task.id for task in suite.tasks(spec.profile_tasks)]
        else:
            split = split_tasks({task.id: task.stratum for task in own}, suite=name, seed=spec.seed)
            if not (stage_1 := split.stage_1):
                raise InputError(
                    f"No stratum has {ONE_IN} tasks, so Stage 1 would get none; "
                    "add tasks, or set profile_tasks or cards_from under [delegation]."
                )
            if split.unprofiled:
                warnings.append(
                    f"Stage 1 has no task of {listed(list(map(str, split.unprofiled)))}: too few."
                )
        profiled_suite = self.earlier.profiled_suite if self.earlier else name
        seen = set(stage_1) if profiled_suite == name else set()
        stage_2 = [task.id for task in own if task.id not in seen]
        if not stage_2:
            raise InputError(
                "Every task is a profiling task, which leaves none for Stage 2; list other `tasks`."
            )
        if len(stage_1) < FEWEST_TASKS:
            warnings.append(
                f"Stage 1 has {counted(len(stage_1), 'task')}; ranking a peer takes {FEWEST_TASKS}."
            )
        return Study(
            suite=name,
            profiled_suite=profiled_suite,
            graph=spec.graph,
            scripted=spec.scripted,
            tagger_version=self.taxonomy.version,
            skills=self.taxonomy.skills,
            conditions=spec.conditions,
            stage_1=stage_1,
            stage_2=stage_2,
            profiled=self.earlier is not None,
            pool=[self._profile(peer) for peer in spec.pool],
            warnings=warnings,
        )

    def _profile(self, peer: PeerSpec) -> Profile:
        known = {each.name: each for each in self.earlier.pool} if self.earlier else {}
        price = Tariff(peer.model.name, peer.price, peer.model.base_url).price()
        return Profile(
            name=peer.name,
            vendor=peer.vendor,
            tier=peer.tier,
            model=peer.model.name,
            input_price=price.input if price else None,
            output_price=price.output if price else None,
            cached_input_price=price.cached_input if price else None,
            cache_write_price=price.cache_write if price else None,
            **known[peer.name].model_dump(include={"tasks", "passes", "skills"}) if known else {},
        )


def design(cohort: Cohort, arms: Sequence[str]) -> Design:
    """Works out what a delegation study is to play. `arms` keeps only the named conditions and arms."""
    assert cohort.delegation is not None
    spec, conditions = cohort.delegation, list(cohort.delegation.chosen_conditions)
    known = [*conditions, *cohort.arms]
    if clash := [name for name in cohort.arms if spec.reserves(name)]:
        raise InputError(f"The arm name {clash[0]!r} belongs to the delegation study; rename that arm.")
    for name in filter(None, [*arms, cohort.baseline]):
        if name not in known and (name != FLOOR_ARM or name == cohort.baseline):
            raise InputError(f"{cohort.name} has no arm {name!r}; choose from {', '.join(known)}.")
    if arms:
        if not set(arms) & set(conditions):
            raise InputError(f"--arms names no condition; add one of {', '.join(conditions)}.")
        conditions = [name for name in conditions if name in arms]
        cohort = cohort.model_copy(update={"arms": {n: arm for n, arm in cohort.arms.items() if n in arms}})
    pool = [p.model_copy(update={"price": p.price or cohort.prices.get(p.model.name)}) for p in spec.pool]
    orchestrators = list(dict.fromkeys(spec.orchestrators or spec.peers))
    spec = spec.model_copy(update={"conditions": conditions, "orchestrators": orchestrators, "pool": pool})

    taxonomy = load_taxonomy(_beside(cohort, spec.taxonomy))
    _check_models(cohort, spec, taxonomy)
    _check_plugins(cohort, spec)
    folder = _beside(cohort, spec.cards_from)
    earlier = _earlier_study(folder, spec, taxonomy) if folder else None
    return Design(cohort=cohort, spec=spec, taxonomy=taxonomy, earlier_folder=folder, earlier=earlier)


def _beside(cohort: Cohort, path: str | None) -> Path | None:
    return Path(cohort.folder or "", Path(path).expanduser()) if path else None


def _check_models(cohort: Cohort, spec: DelegationSpec, taxonomy: Taxonomy) -> None:
    if cohort.arms and len(spec.orchestrators) > 1:
        raise InputError(
            "Plain arms pair with one orchestrator; name one in `orchestrators`, or remove [arms]."
        )
    if (
        not spec.scripted
        and cohort.model.scripted
        and not cohort.user_model
        and load_suite(cohort).needs_user
    ):
        raise InputError("Real peers need a real simulated user; set user_model in the cohort file.")
    for peer in spec.pool:
        if unknown := [skill for skill in peer.strengths if skill not in ("default", *taxonomy.skills)]:
            raise InputError(
                f"{peer.name} has a strength in {unknown[0]!r}; use default or {', '.join(taxonomy.skills)}."
            )


def _check_plugins(cohort: Cohort, spec: DelegationSpec) -> None:
    for condition in spec.chosen_conditions.values():
        builder = None if condition.cards in CARD_FLAVOURS else condition.cards
        for reference in filter(None, (condition.policy, builder)):
            if not callable(load_object(reference, cohort.folder)):
                raise InputError(f"{reference} is not a function; name one as module:function.")


def _earlier_study(folder: Path, spec: DelegationSpec, taxonomy: Taxonomy) -> Study:
    study = read_study(folder)
    if study is None or not study.profiled:
        raise InputError(
            f"{folder} holds no finished Stage 1; set cards_from to the folder of a run that does."
        )
    if (study.tagger_version, study.skills) != (taxonomy.version, taxonomy.skills):
        raise InputError(f"{folder} was tagged by another taxonomy ({study.tagger_version}); use that one.")
    models = {peer.name: peer.model for peer in study.pool}
    flavours = {condition.cards for condition in spec.chosen_conditions.values()}
    for peer in spec.pool:
        if models.get(peer.name) != peer.model.name:
            raise InputError(f"{folder} did not profile {peer.name} as {peer.model.name}; remove cards_from.")
        for flavour, key, given in (
            ("rubric", "its `rubric`", peer.rubric),
            ("judges", "`judges`", spec.judges),
        ):
            if flavour in flavours and not given and not (folder / card_path(flavour, peer.name)).exists():
                raise InputError(
                    f"{folder} has no {flavour} card for {peer.name}; set {key}, or list `conditions`."
                )
    return study
