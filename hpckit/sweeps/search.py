"""Optuna chooses values and stops trials. The journal is the only storage, and each worker replays it in memory."""

import math
import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from hpckit.runs.trials import Trials
from hpckit.spec.sweep import Param

_COMBINATION = "(combination)"


class Search:
    def __init__(self, trials: Trials) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore")
        self.trials, self.spec = trials, trials.spec
        self.space = {name: _distribution(param) for name, param in self.spec.params.items()}
        if self.spec.combinations:
            self.space[_COMBINATION] = CategoricalDistribution(range(len(self.spec.combinations)))
        if asha := self.spec.asha:
            pruner = optuna.pruners.SuccessiveHalvingPruner(asha.min_step, asha.factor)
            self._ladder = self._study(optuna.samplers.RandomSampler(), pruner)
        self._climbers: dict[int, optuna.Trial] = {}
        self._verdicts: dict[tuple[int, int], bool] = {}
        self._replayed = 0

    def _study(self, sampler: optuna.samplers.BaseSampler, pruner: Any = None) -> optuna.Study:
        is_max = self.trials.metric and self.trials.metric.goal == "max"
        return optuna.create_study(direction="maximize" if is_max else "minimize", sampler=sampler, pruner=pruner)

    def choose(self, number: int) -> tuple[dict[str, str], dict[str, float]]:
        """The values as the program gets them, and as Optuna has them. Under `random` they depend on the seed alone."""
        seed, is_tpe = (self.spec.seed * 1_000_003 + number) % 2**32, self.spec.method == "tpe"
        sampler = optuna.samplers.TPESampler(seed=seed) if is_tpe else optuna.samplers.RandomSampler(seed)
        study = self._study(sampler)
        study.add_trials(filter(None, map(self._as_finished, sorted(self.trials.journal.trials))) if is_tpe else ())
        point = study.ask(self.space).params
        values = dict(self.spec.combinations[point[_COMBINATION]]) if self.spec.combinations else {}
        for name, param in self.spec.params.items():
            values[name] = f"{point[name]:.6g}" if param.is_continuous else param.at(point[name])
        return values, point

    def _as_finished(self, number: int) -> optuna.trial.FrozenTrial | None:
        entry, value, state = self.trials.entry(number), self.trials.value(number), self.trials.state(number)
        if "point" not in entry or value is None or state not in ("COMPLETED", "PRUNED"):
            return None
        known: dict[str, Any] = {"params": entry["point"], "distributions": self.space}
        if state == "COMPLETED" and math.isfinite(value):
            return optuna.trial.create_trial(value=value, **known)
        reached = {entry.get("stopped_at") or 0: value if math.isfinite(value) else math.nan}
        return optuna.trial.create_trial(state=optuna.trial.TrialState.PRUNED, intermediate_values=reached, **known)

    def is_to_stop(self, number: int, rung: int, value: float) -> bool:
        """A trial that repeats a rung after a restart gets the verdict that it had."""
        self._replay()
        if (number, rung) not in self._verdicts:
            self.trials.journal.add(trial=number, rung=rung, value=repr(value))
            self._replay()
        return self._verdicts[number, rung]

    def _replay(self) -> None:
        while report := self.trials.journal.rungs[self._replayed : self._replayed + 3]:
            number, rung, value = int(report[0]), int(report[1]), report[2]
            climber = self._climbers.get(number) or self._climbers.setdefault(number, self._ladder.ask())
            climber.report(value, rung)
            self._verdicts.setdefault((number, rung), climber.should_prune())
            self._replayed += 3


def _distribution(param: Param) -> BaseDistribution:
    """Choices and whole numbers go by their index, so that each keeps its spelling."""
    if param.is_continuous:
        return FloatDistribution(param.low, param.high, log=param.kind == "log_uniform")
    return CategoricalDistribution(range(param.size)) if param.kind == "choice" else IntDistribution(0, param.size - 1)
