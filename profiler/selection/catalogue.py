"""Apply a Selection: which instances are offered a problem, and which of them accept it."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NoReturn

from ckprof.instances import BuiltInstance, Instance, Target, by_name
from ckprof.instances.library.config import SIGNATURES, load_config
from ckprof.instances.library.families import FAMILIES
from ckprof.instances.library.plugins import load_plugin
from ckprof.instances.library.registry import CPU_POOL, registered
from ckprof.instances.library.spaces import MOST_LISTED, Places, Space
from ckprof.ops import InputError, Problem, Signature
from ckprof.ops.errors import choose
from ckprof.ops.fused import KINDS
from ckprof.profiler.core.offers import Candidates, Offer
from ckprof.profiler.core.settings import Selection
from ckprof.profiler.selection.splits import Choice, split_choices

# The combinations of a large space that its search starts from.
_SAMPLE = 16


@dataclass(frozen=True)
class Listed:
    """An instance, where it came from, and the plugin file that holds it if one does."""

    instance: Instance
    pool: str
    plugin: str = ""
    space: Space | None = None


@dataclass(frozen=True)
class _Broken(Instance):
    """A plugin that failed to say how it splits. Trying it gives it a row with the cause."""

    plugin: Instance
    error: Exception

    @property
    def name(self) -> str:
        return self.plugin.name

    def why_not(self, problem: Problem, target: Target) -> str | None:
        raise self.error

    def prepare(self, *tensors: object, **more: object) -> NoReturn:
        raise self.error


def pools_on(target: Target, selection: Selection) -> tuple[str, ...]:
    return (CPU_POOL,) if target.kind == "cpu" else selection.pools


class Catalogue:
    """Loads the selection's plugins and config files, so it may run users' code."""

    def __init__(self, selection: Selection, pools: Sequence[str]) -> None:
        self._selection = selection
        self._pools = pools
        configs = [load_config(path) for path in selection.configs]
        self._lines = [line for lines, _ in configs for line in lines]
        self._left_out = [reason for _, reasons in configs for reason in reasons]
        loaded = [(own, str(path)) for path in selection.plugins for own in load_plugin(path)]
        self._spaces = {own: path for own, path in loaded if isinstance(own, Space)}
        self._plugins = [Listed(i, "plugin", path) for i, path in loaded if isinstance(i, Instance)]
        for plugin in self._plugins:
            if _built(plugin.instance.name) not in (None, plugin.instance):
                raise InputError(f"{plugin.plugin}: {plugin.instance.name} is a built-in's name")
        self._indices = {int(text) for text in selection.instances if text.isdecimal()}
        self._patterns = [text for text in selection.instances if not text.isdecimal()]
        self._named = list(filter(None, map(_built, self._patterns)))
        known = dict.fromkeys([*FAMILIES, *(own.family for own, _ in loaded)])
        self._families = {choose("family", family, known) for family in selection.families}

    def check_patterns(self) -> list[str]:
        """Refuse an `--instance` that names nothing. Returns warnings about other such filters."""
        pools = f"the {' or '.join(self._pools)} pool"
        for pattern in self._patterns:
            if not self._exists(pattern):
                for space in self._spaces:
                    if pattern.startswith(f"{space.name}-"):
                        raise InputError(
                            f"--instance {pattern!r} matches no combination of {space.name};"
                            f" the first is {space.name_at(next(space.drawn()))}"
                        )
                if "-" in pattern and not re.search(r"[*?\[]", pattern):
                    by_name(pattern)
                raise InputError(
                    f"--instance {pattern!r} matches nothing in {pools};"
                    " `ckprof instances` lists the names"
                )
        unused = (pattern for pattern in self._selection.excludes if not self._exists(pattern))
        warnings = self._left_out + [
            f"--exclude {pattern!r} matches no instance" for pattern in unused
        ]
        return warnings + [
            f"--family {family} has no instance in {pools}"
            for family in sorted(self._families)
            if all(instance.family != family for instance in self._everything())
        ]

    def _exists(self, pattern: str) -> bool:
        # There are thousands of fused signatures: try only those that the pattern hints at.
        words = re.findall("[a-z]{3,}", pattern)
        kinds = [kind for kind in KINDS if any(word in kind for word in words)]
        return any(
            _matches(name, [pattern]) for space in self._spaces for name in _names(space, pattern)
        ) or any(_matches(instance.name, [pattern]) for instance in self._everything(kinds))

    def _everything(self, kinds: Sequence[str] = ()) -> Iterator[Instance]:
        signatures = (replace(s, fused=kind) for kind in (None, *kinds) for s in SIGNATURES)
        yield from (space.at(next(space.drawn())) for space in self._spaces)
        yield from (item.instance for signature in signatures for item in self._all(signature))

    def _all(self, signature: Signature) -> list[Listed]:
        own = filter(None, (line.instance_for(signature) for line in self._lines))
        unique: dict[str, Listed] = {}
        for item in (
            *(Listed(i, pool) for pool in self._pools for i in registered(pool, signature)),
            *(Listed(instance, "config") for instance in own),
            *(Listed(instance, "named") for instance in self._named),
            *self._plugins,
        ):
            unique.setdefault(item.instance.name, item)
        return list(unique.values())

    def listed(
        self, signature: Signature, takes: Callable[[Listed], bool] = lambda _: True
    ) -> list[Listed]:
        """What the filters leave, before `--instance` chooses among it.

        A large space gives a sample of the combinations that `takes` allows.
        """
        members = (item for space in self._spaces for item in self._members(space, takes))
        return [*filter(self._passes, self._all(signature)), *members]

    def _passes(self, item: Listed) -> bool:
        names = (item.instance.name, *([item.space.name] if item.space else []))
        excluded = any(_matches(name, self._selection.excludes) for name in names)
        return not excluded and (not self._families or item.instance.family in self._families)

    def _members(self, space: Space, takes: Callable[[Listed], bool]) -> list[Listed]:
        def items(chosen: Iterable[Places]) -> Iterator[Listed]:
            path = self._spaces[space]
            return filter(
                self._passes, (Listed(space.at(p), "plugin", path, space) for p in chosen)
            )

        if space.size <= MOST_LISTED:
            return list(items(space.drawn()))
        matching = (p for p in space.drawn() if _matches(space.name_at(p), self._patterns))
        found = [
            *itertools.islice(filter(takes, items(space.drawn())), _SAMPLE),
            *itertools.islice(filter(takes, items(matching if self._patterns else ())), _SAMPLE),
            *items(filter(None, map(space.places_of, self._patterns))),
        ]
        # If all decline, one says why.
        found = found or list(itertools.islice(items(space.drawn()), 1))
        return list({item.instance.name: item for item in found}.values())

    def member(self, name: str) -> Listed | None:
        """The combination of a space that has this name."""
        for space, path in self._spaces.items():
            if places := space.places_of(name):
                return Listed(space.at(places), "plugin", path, space)
        return None

    def chooses(self, offer: Offer) -> bool:
        """Whether `--instance` leaves it in. A space's name stands for all of it."""
        named = _matches(offer.name, self._patterns) or (
            bool(offer.space) and _matches(offer.space, self._patterns)
        )
        return named or offer.index in self._indices or not self._selection.instances

    def offer(
        self, item: Listed, problem: Problem, target: Target, factor: int | None
    ) -> Offer | None:
        """An unlisted instance's, at this factor or its own, unless it or a filter declines."""
        if not self._passes(item):
            return None
        for _, offer in self._answers(item, problem, target, [factor] if factor else ()):
            if factor in (None, offer.split_k):
                return None if offer.why_not else offer
        return None

    def candidates(self, problem: Problem, target: Target, chosen: bool = True) -> Candidates:
        """Ask each instance, in order. `chosen` applies `--instance`."""
        offers, built, accepting = [], {}, 0
        factors = self._factors(problem.signature)
        for item in self.listed(
            problem.signature, lambda i: bool(self.offer(i, problem, target, None))
        ):
            also = factors.get(item.instance.name, ())
            for instance, offer in self._answers(item, problem, target, also):
                if not offer.why_not:
                    offer, accepting = replace(offer, index=accepting), accepting + 1
                if not chosen or self.chooses(offer):
                    offers.append(offer)
                    if isinstance(instance, BuiltInstance) and not (offer.why_not or item.plugin):
                        built[offer.key] = instance
        return Candidates(problem, offers, built)

    def _factors(self, signature: Signature) -> dict[str, list[int]]:
        """Those that config lines ask for, by instance."""
        factors: dict[str, list[int]] = {}
        for line in self._lines:
            if line.factors and (instance := line.instance_for(signature)):
                factors.setdefault(instance.name, []).extend(line.factors)
        return factors

    def instances_of(self, candidates: Candidates, target: Target) -> dict[str, Instance]:
        """By key. A plugin's objects are not sent between processes, so they are made here."""
        names = {offer.name for offer in candidates.offers if offer.plugin and not offer.why_not}
        plugins = [item for item in self._plugins if item.instance.name in names]
        plugins += filter(None, map(self.member, names))
        answers = (a for item in plugins for a in self._answers(item, candidates.problem, target))
        return {**candidates.built, **{offer.key: instance for instance, offer in answers}}

    def _answers(
        self, item: Listed, problem: Problem, target: Target, also: Collection[int] = ()
    ) -> Iterator[tuple[Instance, Offer]]:
        """One for each split factor that the selection asks of this instance."""
        whole, chosen = item.instance, self._selection
        asked = 1 if problem.direction == "fwd" else chosen.split_k
        guard = (Exception,) if item.plugin else ()
        try:
            choices = split_choices(whole, problem, target, asked, chosen.max_workspace, also)
        except guard as error:
            choices = [Choice(_Broken(whole, error))]
        for instance, factor, auto, why_not in choices:
            workspace = 0
            # A plugin that raises here raises again when it is tried, and gets its row then.
            with contextlib.suppress(*guard):
                why_not = why_not or instance.why_not(problem, target)
                workspace = 0 if why_not else instance.workspace_bytes(problem, target)
            why_not = why_not or self._filtered(instance, workspace)
            facts = (whole.name, whole.family, item.pool, item.plugin, whole.deterministic)
            space = item.space.name if item.space else ""
            yield instance, Offer(*facts, why_not, workspace, None, factor, auto, space=space)

    def _filtered(self, instance: Instance, workspace_bytes: int) -> str | None:
        chosen = self._selection
        if chosen.deterministic and not instance.deterministic:
            return "it is not deterministic"
        if chosen.max_workspace is not None and workspace_bytes > chosen.max_workspace:
            return f"it needs a workspace of {workspace_bytes} bytes"
        narrow = isinstance(instance, BuiltInstance) and instance.algorithm.offset_bits != 64
        if chosen.wide_index and narrow:
            return "it uses 32-bit offsets"
        return None


def _names(space: Space, pattern: str) -> Iterator[str]:
    """Those of a space that may match."""
    yield from (space.name, *([pattern] if space.places_of(pattern) else []))
    yield from map(space.name_at, space.drawn())


def _built(name: str) -> Instance | None:
    try:
        return by_name(name)
    except InputError:
        return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A name may be spelt another way, with a field at its default for one, and still be exact."""
    return any(
        name == pattern or fnmatchcase(name, pattern) or name == _canonical(pattern)
        for pattern in patterns
    )


@functools.cache
def _canonical(pattern: str) -> str | None:
    instance = _built(pattern)
    return instance.name if instance else None
