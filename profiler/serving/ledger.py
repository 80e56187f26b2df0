"""All that was decided for a model. Its twin keeps this, and is connected by it."""

from dataclasses import dataclass, field

from torch import nn

from ckprof.profiler.serving.calls import Call
from ckprof.profiler.serving.modules import connect, is_plain
from ckprof.profiler.serving.route import Decision
from ckprof.profiler.serving.site import Site
from ckprof.profiler.serving.survey import Survey

_ATTRIBUTE = "_ckprof_ledger"


@dataclass
class Ledger:
    """By layer: its site, the calls that no instance computes, and the modules that it calls."""

    sites: dict[str, Site] = field(default_factory=dict)
    refusals: dict[str, dict[str, int]] = field(default_factory=dict)
    callees: dict[str, dict[str, None]] = field(default_factory=dict)

    def remind(self, survey: Survey) -> None:
        """A call that was seen in training keeps its gradients when it is seen in inference."""
        for name, site in self.sites.items():
            for call, use in survey.layers[name].uses.items():
                if decision := site.decisions.get(call):
                    use.need(*map(bool, decision.choices[1:]))

    def extended(self, survey: Survey, decided: dict[str, dict[Call, Decision]]) -> "Ledger":
        """A model that was accelerated before keeps what was decided for its other inputs."""
        ledger = Ledger({}, dict(self.refusals), dict(self.callees))
        for name in {**self.sites, **decided}:
            old = self.sites[name].decisions if name in self.sites else {}
            layer = survey.layers[name]
            if own := old | decided.get(name, {}):
                ledger.sites[name] = Site(own)
                ledger.callees[name] = ledger.callees.get(name, {}) | layer.callees
            if layer.refusals:
                ledger.refusals[name] = ledger.refusals.get(name, {}) | layer.refusals
        return ledger

    def attach(self, twin: nn.Module) -> None:
        modules = dict(twin.named_modules())
        winning = {
            name: site
            for name, site in self.sites.items()
            if name in modules and any(decision.has_winner for decision in site.decisions.values())
        }
        scopes = {name for name in winning if not is_plain(modules[name])}
        for name, site in winning.items():
            connect(modules[name], site)
        for name in {callee for scope in scopes for callee in self.callees[scope]} - scopes:
            if name in modules:
                connect(modules[name], None)
        vars(twin)[_ATTRIBUTE] = self


def ledger_of(module: nn.Module) -> Ledger | None:
    return vars(module).get(_ATTRIBUTE)
