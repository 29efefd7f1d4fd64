"""Running an experiment in this process."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from phalanx.aggregators.defence import Defence
from phalanx.core.errors import InputError
from phalanx.core.parts import Trait
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings, deal
from phalanx.data.read import Loaded, load
from phalanx.data.settings import DataSettings
from phalanx.experiment.alone import Comparison
from phalanx.experiment.file import table_of, with_value
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.result import Result
from phalanx.experiment.schema import Experiment
from phalanx.experiment.training import Options, Row, Training
from phalanx.protocols.plan import Parties
from phalanx.runners.adversary import Adversary
from phalanx.runners.cluster.connection import Cluster, joined
from phalanx.runners.insiders import Insiders
from phalanx.runners.neighbours import Neighbourhood
from phalanx.runners.private import keep_ledger
from phalanx.runners.simulation import Simulation
from phalanx.runners.timed import on_clock


def run(
    experiment: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    callback: Callable[[Row], object] | None = None,
    ray: str | Cluster | None = None,
) -> Result:
    """Run an experiment file, or the same tables given as a dictionary.

    With `ray`, the parties are spread over the Ray cluster at that address.

    >>> result = run({"rounds": 50, "data": {"train": "builtin:iris", "scale": "standard"}})
    >>> result.summary["status"]
    'finished'
    """
    table = table_of(experiment, overrides)
    options = options_for(out, resume, callback)
    with joined(ray) as cluster:
        return prepare(*with_data(table), options, cluster).run()


def with_data(
    table: Mapping[str, Any], load: Callable[[DataSettings], Loaded] = load
) -> tuple[Experiment, Loaded]:
    """The experiment that `table` describes, and its rows."""
    declared = DataSettings.make(table.get("data", {}))
    if declared.party is None:
        return Experiment.make(table), load(declared)
    data = load(declared)
    assert isinstance(data.train, Sequence)
    if "count" not in Parties.make(table.get("parties", {})).model_fields_set:
        table = with_value(table, "parties.count", len(data.train))
    return Experiment.make(table), data


def options_for(
    out: str | PathLike[str] | None, resume: bool, callback: Callable[[Row], object] | None = None
) -> Options:
    """Refuses a folder that holds something else, before any work is done."""
    if out is None:
        if resume:
            raise InputError("resuming needs the run's folder: give --out")
        return Options(callback=callback)
    folder = RunFolder(Path(out))
    if not resume:
        folder.check_unused()
    return Options(folder, resume, callback=callback)


def prepare(
    experiment: Experiment, data: Loaded, options: Options, cluster: Cluster | None = None
) -> Training:
    """Deal the rows among simulated parties and set the run up."""
    key, count = Key.from_seed(experiment.seed), experiment.parties.count
    holdings = deal(
        data.train, data.test, experiment.data, count, count - experiment.attackers, key
    )
    reported = options.folder is not None and options.report
    comparison = Comparison(experiment, holdings, _summary_of, reported)
    training = _simulation(experiment, holdings, replace(options, appendix=comparison), cluster)
    for note in training.agreement.schema.notes:
        logging.getLogger("phalanx").warning(note)
    return training


def _summary_of(experiment: Experiment, holdings: Holdings) -> dict[str, Any]:
    return _simulation(experiment, holdings, Options()).run().summary


def _simulation(
    experiment: Experiment, holdings: Holdings, options: Options, cluster: Cluster | None = None
) -> Training:
    key, count = Key.from_seed(experiment.seed), experiment.parties.count
    defence = Defence(experiment.aggregator, experiment.parties.byzantine, key)
    adversary = None
    if experiment.attack is not None and experiment.attackers:
        adversary = Adversary(experiment.attack, count, defence, key)
    privacy = experiment.privacy
    # A checksum would tell whether a given row was among the data.
    if options.folder is not None and not (privacy and privacy.noisy):
        fingerprint = f"{holdings.fingerprint():08x}"
        options = replace(options, fingerprint=fingerprint, minimum=privacy is None)
    if experiment.clock is not None:
        runner = on_clock(experiment.clock, experiment, holdings, key, adversary)
    else:
        kind: type[Simulation] = Simulation if experiment.topology is None else Neighbourhood
        kind = Insiders if Trait.AUDITS in experiment.method.offers() else kind
        runner = kind(experiment, holdings, key, adversary)
    if cluster is not None:
        from phalanx.runners.cluster.spread import SpreadSite  # needs the ray extra

        runner.site = SpreadSite(runner.site, cluster)
    if options.folder is not None:
        keep_ledger(runner.site, options.folder.path)
    cohort = experiment.method.cohort_size(count)
    runner.assess_at_most(experiment.eval_parties or max(cohort, 1000))
    return Training(experiment, runner, defence, key, options)
