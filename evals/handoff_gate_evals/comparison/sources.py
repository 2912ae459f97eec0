"""Run folders and scorecards, read into one shape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from handoff_gate_evals.comparison.columns import check_columns, plain_heading
from handoff_gate_evals.comparison.episodes import KEY, Json, from_records
from handoff_gate_evals.comparison.scorecard import first_spellings, read_scorecard
from handoff_gate_evals.delegation.study import STUDY_FILE
from handoff_gate_evals.display.formats import counted, listed, one_line
from handoff_gate_evals.errors import InputError
from handoff_gate_evals.records.episode import FLOOR_ARM, EpisodeRecord
from handoff_gate_evals.records.run_folder import MANIFEST, iter_records, read_manifest

SCRIPTED_NOTE = "Scripted model: this run shows the mechanism, not a model's ability."
TEST_SPLIT_NOTE = (
    "Some tasks are from AppWorld's test splits, where its rules forbid tuning and error analysis."
)
USUAL_BASELINES = ("baseline", "control", "simple", "single", "single_agent")


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    path: Path
    episodes: pd.DataFrame
    """With the columns `folder`, `stored_task` and `stored_repeat`, which find an episode's trace."""
    arms: list[str]
    """Those with episodes, in the order in which they are shown, without the floor and an ablation's."""
    suite: str | None = None
    cohort: Json = field(default_factory=dict)
    """A run's resolved cohort."""
    baseline: str | None = None
    ablation_of: str | None = None
    notes: list[str] = field(default_factory=list)
    unfinished: int = 0
    """Episodes that were planned and have no record."""
    study_records: list[EpisodeRecord] | None = None
    """All the records of a delegation study. No other run's are kept."""
    is_test: bool = False
    """Whether every task must pass, so that one arm needs no other."""
    is_scorecard: bool = False
    header: Sequence[str] = ()
    """A scorecard's own column names."""
    names_its_arms: bool = True

    def settings_of(self, arm: str) -> Json:
        """How the cohort sets an arm up, without its fixes. It is empty for a scorecard."""
        settings = self.cohort.get("arms", {}).get(arm) or {}
        return {name: value for name, value in settings.items() if name != "fixes" and value}

    def named_baseline(self, wanted: str | None) -> str | None:
        by_name = {arm.casefold(): arm for arm in self.arms}
        choices = (wanted, self.baseline, *USUAL_BASELINES)
        found = (name if name in self.arms else by_name.get(name.casefold()) for name in choices if name)
        return next(filter(None, found), None)


def read_sources(paths: Sequence[Path], columns: Mapping[str, str]) -> list[Source]:
    if not paths:
        raise InputError("Nothing to report on; name a run folder or a scorecard.")
    chosen = check_columns(columns)
    sources = [_read(path, chosen, arm) for path, arm in zip(paths, _arm_names(paths), strict=True)]
    header = [name for source in sources for name in source.header if name]
    for ours, theirs in chosen.items():
        if plain_heading(theirs) not in map(plain_heading, header):
            choices = one_line(listed(list(dict.fromkeys(header)), 12)) or "none"
            raise InputError(
                f"--column {ours}: no file has a column '{one_line(theirs, 40)}'; they have {choices}."
            )
    return sources if len(sources) == 1 else _spelled_alike(sources)


def _arm_names(paths: Sequence[Path]) -> list[str]:
    """The files' names. Where two are alike, as AppWorld's are, the nearest folders that tell them apart."""
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    folders = zip(*(reversed(path.absolute().parent.parts) for path in paths), strict=False)
    return next((list(names) for names in (stems, *folders) if len(set(names)) == len(paths)), stems)


def combined(sources: list[Source]) -> list[Source]:
    """The suites of one study become one source, and so do files that each hold some of the arms."""
    arms = [arm for source in sources for arm in source.arms]
    if len(sources) > 1 and all(source.study_records is not None for source in sources):
        return [_joined(list(_by_suite(distinctly_named(sources))))]
    if len(sources) > 1 and len(set(arms)) == len(arms) and any(len(source.arms) == 1 for source in sources):
        return [_joined(sources)]
    if len(sources) == 1 and sources[0].is_scorecard and sources[0].names_its_arms and len(arms) < 2:
        only = one_line(arms[0] if arms else FLOOR_ARM, 40)
        raise InputError(
            f"{sources[0].path}, column arm: '{only}' is the only arm, so there is nothing to compare; "
            "add the other arm's rows, or name its file too."
        )
    return sources


def distinctly_named(sources: Sequence[Source]) -> list[Source]:
    for names in ([s.name for s in sources], [s.path.resolve().name for s in sources]):
        if len(set(names)) == len(names):
            break
    else:
        names = [f"{source.name} ({place})" for place, source in enumerate(sources, 1)]
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]


def _spelled_alike(sources: list[Source]) -> list[Source]:
    """Letter case tells no names apart within a scorecard, and so none between it and another source."""
    for column in ("task", "arm"):
        spellings: dict[str, str] = {}
        for place, source in sorted(enumerate(sources), key=lambda each: each[1].is_scorecard):
            new = first_spellings(source.episodes[column], spellings)
            if source.is_scorecard and len(set(new.values())) == len(new):
                episodes = source.episodes.assign(**{column: source.episodes[column].map(new).astype(object)})
                arms = [new[arm] for arm in source.arms] if column == "arm" else source.arms
                sources[place] = replace(source, episodes=episodes, arms=arms)
    return sources


def _read(path: Path, chosen: Mapping[str, str], arm: str) -> Source:
    try:
        is_folder = path.is_dir()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}; check the path.") from error
    if is_folder or path.name == MANIFEST:
        source = _run(path if is_folder else path.parent)
    else:
        source = _scorecard(path, chosen, arm)
    notes, episodes = list(source.notes), source.episodes
    if episodes["scripted"].any():
        notes.insert(0, SCRIPTED_NOTE)
    if episodes["split"].isin(["test_normal", "test_challenge"]).any() and "forbid" not in " ".join(notes):
        notes.append(TEST_SPLIT_NOTE)
    return replace(source, notes=list(dict.fromkeys(notes)))


def _scorecard(path: Path, chosen: Mapping[str, str], own_arm: str) -> Source:
    episodes, notes, header, names_its_arms = read_scorecard(path, chosen, own_arm)
    return Source(
        name=path.stem if names_its_arms else own_arm,
        path=path,
        episodes=episodes.assign(folder=None, stored_task=None, stored_repeat=0),
        arms=[arm for arm in episodes["arm"].unique() if arm != FLOOR_ARM],
        notes=notes,
        is_scorecard=True,
        header=header,
        names_its_arms=names_its_arms,
    )


def _run(folder: Path) -> Source:
    manifest = read_manifest(folder)
    if (folder / STUDY_FILE).exists():
        from handoff_gate_evals.delegation.section import is_compared

        kept = list(iter_records(folder))
        episodes, stored = from_records(filter(is_compared, kept)), len(kept)
    else:
        kept, episodes = None, from_records(iter_records(folder))
        stored = len(episodes)
    if not stored:
        raise InputError(f"{folder} has no finished episode yet; run again with --out {folder} to resume.")

    own = manifest.cohort.get("arms", ()) if manifest.ablation_of else None
    present = dict.fromkeys(episodes["arm"].unique())
    arms = [arm for arm in dict.fromkeys([*manifest.arms, *present]) if arm in present and arm != FLOOR_ARM]
    notes = [*[SCRIPTED_NOTE] * manifest.scripted, *manifest.notes]
    if unfinished := max(0, (manifest.planned_episodes or 0) - stored):
        notes.append(f"Unfinished: {counted(unfinished, 'episode')} still to run. The same --out resumes.")
    tasks = manifest.cohort.get("tasks") or ()
    order = np.lexsort(
        [episodes["repeat"].tolist(), _ranks(episodes["arm"], arms), _ranks(episodes["task"], tasks)]
    )
    episodes = episodes.take(order).reset_index(drop=True)
    return Source(
        name=manifest.name,
        path=folder,
        episodes=episodes.assign(
            folder=str(folder), stored_task=episodes["task"], stored_repeat=episodes["repeat"]
        ),
        suite=manifest.suite,
        cohort=manifest.cohort,
        arms=[arm for arm in arms if own is None or arm in own],
        baseline=manifest.baseline,
        ablation_of=manifest.ablation_of,
        notes=notes,
        unfinished=unfinished,
        study_records=kept,
        is_test=manifest.is_test,
    )


def _ranks(column: "pd.Series[str]", first: Iterable[str]) -> list[int]:
    names = column.tolist()
    ranks = {name: rank for rank, name in enumerate(dict.fromkeys([*first, *sorted(set(names))]))}
    return [ranks[name] for name in names]


def _by_suite(studies: Sequence[Source]) -> Iterator[Source]:
    """Suites share no task. A second study of one suite repeats the first's tasks, and adds no new ones."""
    seen: dict[str | None, tuple[str, int]] = {}
    for study in studies:
        name, repeats = seen.get(study.suite, (study.name, 0))
        episodes = study.episodes
        episodes = episodes.assign(task=name + "/" + episodes["task"], repeat=episodes["repeat"] + repeats)
        seen[study.suite] = name, max(episodes["repeat"], default=repeats - 1) + 1
        yield replace(study, episodes=episodes)


def _joined(sources: Sequence[Source]) -> Source:
    episodes = pd.concat([source.episodes for source in sources], ignore_index=True)
    return replace(
        sources[0],
        name=" + ".join(dict.fromkeys(source.name for source in sources)),
        episodes=episodes.drop_duplicates(KEY, ignore_index=True),  # each run has its own floor
        arms=list(dict.fromkeys(arm for source in sources for arm in source.arms)),
        notes=list(dict.fromkeys(note for source in sources for note in source.notes)),
        cohort=sources[0].cohort | {"arms": _arms_of(sources)},
        unfinished=sum(source.unfinished for source in sources),
    )


def _arms_of(sources: Sequence[Source]) -> Json:
    """Each arm's settings, with the model of its own cohort, since the cohorts may differ in that."""
    return {
        arm: settings | {"model": settings.get("model") or source.cohort.get("model")}
        for source in sources
        for arm in source.arms
        if (settings := source.settings_of(arm))
    }
