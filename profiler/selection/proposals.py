"""Which unregistered instances to try next on a problem, given the times so far.

From the fastest instances, walk from neighbour to neighbour towards what the surrogate expects
most of. Then pick a round from all that the walk met, each pick unlike those before it.
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property

from ckprof.instances import BuiltInstance, Target
from ckprof.instances.core.arguments import Table, leaves
from ckprof.instances.library.neighbours import estimate_us, neighbours
from ckprof.ops import Problem
from ckprof.profiler.core.offers import TUNED_POOL, Candidates, Offer
from ckprof.profiler.selection.catalogue import Catalogue, Listed
from ckprof.profiler.selection.splits import factors_near
from ckprof.profiler.selection.surrogate import Point, Surrogate

_STARTS = 3
# A family that is this much slower than the leader at its best is left alone.
_HOPELESS = 3.0
_WALKED = 12
# In standard deviations. The walk is careful, so that it does not stray into the unknown.
_DARING_WALK, _DARING_PICK = 0.0, 1.0


@dataclass(frozen=True, eq=False)
class _Node:
    """An instance at one split factor. Those of one `kin` have the same knobs."""

    item: Listed
    offer: Offer
    problem: Problem
    target: Target

    @property
    def kin(self) -> tuple[str, str]:
        return self.offer.family, self.offer.space

    @cached_property
    def point(self) -> Point:
        instance, split = self.item.instance, {" split_k": self.offer.split_k}
        if space := self.item.space:
            return Point(space.values_at(space.places_of(instance.name) or ()) | split)
        assert isinstance(instance, BuiltInstance)
        algorithm = instance.algorithm
        knobs = {spec.name: getattr(algorithm, spec.name) for spec in fields(algorithm)}
        guess_us = estimate_us(algorithm, self.problem, self.target, self.offer.split_k)
        return Point(knobs | split, guess_us)

    @cached_property
    def built(self) -> BuiltInstance | None:
        instance = self.item.instance
        if self.item.plugin or not isinstance(instance, BuiltInstance):
            return None
        forward = self.problem.direction == "fwd"
        return instance if forward else replace(instance, split_k=self.offer.split_k)

    @cached_property
    def launch(self) -> object:
        """Equal where two instances differ only in knobs that this problem leaves unused."""
        # An instance whose kernels cannot be listed says why when it is tried.
        with contextlib.suppress(Exception):
            if self.built and self.target.is_gpu:
                return tuple(
                    (call.key, call.programs, *_numbers(call.args))
                    for call in self.built.calls(self.problem, self.target)
                )
        return self.offer.key


def _numbers(arguments: object) -> Iterator[object]:
    for _, value in leaves(arguments):
        yield value.values.numpy().tobytes() if isinstance(value, Table) else repr(value)


class Proposer:
    """For one problem. With `tunes`, built-in instances have neighbours, and not only spaces."""

    def __init__(self, catalogue: Catalogue, problem: Problem, target: Target, tunes: bool) -> None:
        self._catalogue, self.problem, self._target = catalogue, problem, target
        self._tunes = tunes
        self._nodes: dict[str, _Node] = {}
        self._around: dict[str, list[_Node]] = {}
        self._asked: dict[tuple[str, int | None], _Node | None] = {}

    def propose(self, known: Candidates, times_us: Mapping[str, float], count: int) -> Candidates:
        """Up to `count` that are not `known`. `times_us` lacks those that failed."""
        tried = [node for offer in known.offers if (node := self._node_of(offer, known))]
        timed = sorted(
            (node for node in tried if node.offer.key in times_us),
            key=lambda node: times_us[node.offer.key],
        )
        kins = _by_kin(timed)
        surrogates = {
            kin: Surrogate([n.point for n in nodes], [times_us[n.offer.key] for n in nodes])
            for kin, nodes in kins.items()
        }
        # A user who registers a space wants its best, however far behind that is.
        limit_us = _HOPELESS * min(times_us.values(), default=0)
        leaders = (n for n, *_ in kins.values() if n.item.space or times_us[n.offer.key] < limit_us)
        starts = dict.fromkeys([*timed[:_STARTS], *leaders])
        met = self._walk(starts, {offer.key for offer in known.offers}, surrogates)
        picks = _picks(met, surrogates, count, {node.launch for node in timed[:count]})
        built = {node.offer.key: node.built for node in picks if node.built}
        return Candidates(self.problem, [node.offer for node in picks], built)

    def _node_of(self, offer: Offer, known: Candidates) -> _Node | None:
        if offer.key not in self._nodes:
            if offer.key in known.built and self._tunes:
                item = Listed(replace(known.built[offer.key], split_k=None), TUNED_POOL)
            elif member := offer.space and not offer.why_not and self._catalogue.member(offer.name):
                item = member
            else:
                return None
            self._nodes[offer.key] = _Node(item, offer, self.problem, self._target)
        return self._nodes[offer.key]

    def _walk(
        self, starts: Iterable[_Node], known: set[str], surrogates: Mapping[object, Surrogate]
    ) -> list[_Node]:
        met: dict[_Node, None] = {}
        unvisited: dict[_Node, float] = {}
        for _ in range(_WALKED):
            around = (other for node in starts for other in self._neighbours(node))
            fresh = [n for n in dict.fromkeys(around) if n not in met and n.offer.key not in known]
            met |= dict.fromkeys(fresh)
            for kin, nodes in _by_kin(fresh).items():
                unvisited |= _hopes(surrogates[kin], nodes, _DARING_WALK)
            if not unvisited:
                break
            starts = [best := min(unvisited, key=unvisited.__getitem__)]
            del unvisited[best]
        return list(met)

    def _neighbours(self, node: _Node) -> list[_Node]:
        if node.offer.key not in self._around:
            reached = itertools.starmap(self._reached, self._steps(node))
            self._around[node.offer.key] = list(filter(None, reached))
        return self._around[node.offer.key]

    def _reached(self, item: Listed, factor: int | None) -> _Node | None:
        """Unless the instance or a filter declines."""
        if (step := (item.instance.name, factor)) not in self._asked:
            offer = self._catalogue.offer(item, self.problem, self._target, factor)
            self._asked[step] = None
            if offer and (self._tunes or self._catalogue.chooses(offer)):
                fresh = _Node(item, offer, self.problem, self._target)
                self._asked[step] = self._nodes.setdefault(offer.key, fresh)
        return self._asked[step]

    def _steps(self, node: _Node) -> Iterator[tuple[Listed, int | None]]:
        item, instance = node.item, node.item.instance
        if space := item.space:
            for places in space.around(space.places_of(instance.name) or ()):
                yield replace(item, instance=space.at(places)), None
            return
        assert isinstance(instance, BuiltInstance)
        for other in neighbours(instance, self.problem, self._target):
            yield Listed(other, TUNED_POOL), None
        if splitting := instance.splitting(self.problem, self._target):
            yield from ((item, factor) for factor in factors_near(node.offer.split_k, splitting))


def _by_kin(nodes: Iterable[_Node]) -> dict[object, list[_Node]]:
    kins = defaultdict(list)
    for node in nodes:
        kins[node.kin].append(node)
    return dict(kins.items())


def _hopes(surrogate: Surrogate, nodes: list[_Node], daring: float) -> dict[_Node, float]:
    hopes = surrogate.hopes([node.point for node in nodes], daring)
    return dict(zip(nodes, hopes.tolist(), strict=True))


def _picks(
    met: list[_Node], surrogates: Mapping[object, Surrogate], count: int, launches: set[object]
) -> list[_Node]:
    """Spaces have half of a round, in turns. No pick repeats one of the `launches`."""
    hopes: dict[_Node, float] = {}
    for kin, nodes in _by_kin(met).items():
        hopes |= _hopes(surrogates[kin], nodes, _DARING_PICK)
    picks: list[_Node] = []
    while hopes and len(picks) < count:
        turns = Counter(node.kin for node in picks)
        owed = [node for node in hopes if node.item.space and 2 * len(picks) < count]
        best = min(owed or hopes, key=lambda n: (bool(owed) * turns[n.kin], hopes[n]))
        del hopes[best]
        if best.launch not in launches:
            launches.add(best.launch)
            picks.append(best)
            surrogates[best.kin].expect(best.point)
            if rest := [node for node in hopes if node.kin == best.kin]:
                hopes |= _hopes(surrogates[best.kin], rest, _DARING_PICK)
    return picks
