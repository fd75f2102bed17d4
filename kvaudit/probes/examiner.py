"""Runs every probe on a key function, and turns the failures into findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import ne

from kvaudit.core.findings import CONSEQUENCES, Example, Finding, Impact
from kvaudit.core.results import Property
from kvaudit.core.scope import SECRET_FIELDS
from kvaudit.probes import strength
from kvaudit.probes.agreement import Comparer
from kvaudit.probes.contents import media_probes, token_probes
from kvaudit.probes.counterexamples import collisions, mismatch, shrink
from kvaudit.probes.fields import Record
from kvaudit.probes.kit import TOKENS, MustDiffer, MustMatch, Pair, ProbeKit
from kvaudit.probes.scopes import chain_probes, presence_probes, sameness_probes, scope_probes
from kvaudit.probes.scoreboard import Scoreboard
from kvaudit.probes.stability import Baseline
from kvaudit.probes.subject import NOT_RESTARTED, Answer, Subject, is_extreme

MISROUTING = (
    "The harm is misrouting: a request goes to a worker that does not hold its prefix. No page is "
    "shared unless that worker's own keys collide too."
)


class Examiner:
    def __init__(self, subject: Subject, kit: ProbeKit, against: Subject | None = None) -> None:
        self._subject, self._kit = subject, kit
        self._unhashed: set[str] = set()
        self.board = Scoreboard([*TOKENS, *kit.fields.kinds])
        self._comparer = against and Comparer(subject, against, kit, self.board)

    def run(self) -> Scoreboard:
        """Raises InputError for a subject that cannot be probed."""
        kit = self._kit
        first_key = self._subject.plain_keys(kit.request({}, kit.prompt(4)), kit.block_size)[0]
        if not self._is_repeatable():
            return self.board
        for probe in token_probes(kit):
            self._must_differ(probe)
        for probe in presence_probes(kit):
            self._presence(probe)
        media = media_probes(kit) if "mm" in kit.fields.kinds else ()
        for probe in chain(scope_probes(kit), chain_probes(kit, first_key), media):
            self._must_differ(probe)
        self._strength()
        self._linear_fields()
        for sameness in sameness_probes(kit):
            self._must_match(sameness)
        self.board.untested.update(_never_probed(kit))
        self.board.untested.update({line: line for line in self._subject.untested})
        return self.board

    def _is_repeatable(self) -> bool:
        board, baseline = self.board, Baseline(self._subject, self._kit)
        unrepeatable = baseline.repeated()
        for finding in unrepeatable or baseline.restarted():
            board.fail("stable", finding)
        board.mark("stable", board.rows, tested=self._subject.program is not None)
        if self._subject.program is None:
            board.untested["restart"] = NOT_RESTARTED
        if unrepeatable:
            board.doubts["unrepeatable"] = (
                "The same request gets different keys on each call, so nothing else could be "
                "probed."
            )
        return not unrepeatable

    def _presence(self, probe: MustDiffer) -> None:
        (name,) = probe.fields
        answers = self._ask(probe.requests, probe.block_size, probe.fields)
        self._compare(probe, answers)
        if refusal := next((a.refusal for a in answers if a.refusal), None):
            self.board.doubts[name] = f"The key function refused an ordinary {name}: {refusal}."
        elif all(answer == answers[1] for answer in answers[1:]):
            probe = replace(probe, difference=f"that differ in {name}, which the key leaves out,")
            self._record_collisions(probe, answers)
            self._unhashed.add(name)
            self.board.untested[name] = (
                f"The other probes of {name}, because the key leaves it out."
            )
            return
        self._record_collisions(probe, answers)

    def _must_differ(self, probe: MustDiffer) -> list[Answer]:
        # If tokens are unhashed or run together, any two edits would seem to cancel.
        blind = self.board.failed.get(("content-blind", frozenset(TOKENS)), {})
        is_pointless = probe.constructed and ("hashed" in blind or "framed" in blind)
        if is_pointless or not self._unhashed.isdisjoint(probe.fields):
            self.board.mark(probe.property, probe.fields, tested=False)
            return []
        answers = self._ask(probe.requests, probe.block_size, probe.fields)
        self._compare(probe, answers)
        self._record_collisions(probe, answers)
        return answers

    def _compare(self, probe: MustDiffer, answers: Sequence[Answer]) -> None:
        if self._comparer and probe.block_size == self._kit.block_size and not probe.constructed:
            self._comparer.compare(probe.requests, answers, probe.fields)

    def _record_collisions(self, probe: MustDiffer, answers: Sequence[Answer]) -> None:
        fields, size = self._kit.fields, probe.block_size
        self.board.mark(probe.property, probe.fields, tested=sum(bool(a.keys) for a in answers) > 1)
        if probe.only_with_first:
            first = set(answers[0].keys)
            answers = [each if first.intersection(each.keys) else Answer(()) for each in answers]
        for rule, found in collisions(fields, probe.requests, answers, size).items():

            def fails(pair: Pair, rule: str = rule) -> Example | None:
                return collisions(fields, pair, self._ask_pair(pair, size), size).get(rule)

            finding = self._collision(rule, probe, shrink(self._kit, found, fails))
            # A fault in hashing tokens shows in every probe, whatever property it tests.
            is_token_fault = finding.fields == TOKENS != probe.fields
            if is_token_fault and (rule, frozenset(TOKENS)) in self.board.failed:
                continue
            is_constructed = probe.constructed and _edits(found) > 1
            if not (is_constructed and any(map(is_extreme, found.requests))):
                own: Property = "hashed" if is_token_fault else probe.property
                self.board.fail(_property_shown(finding) or own, finding)
            if is_constructed:
                message = (
                    f"A collision can be constructed: requests {probe.difference} get one key."
                )
                self.board.fail("strong", replace(finding, rule="weak-key", message=message))

    def _collision(self, rule: str, probe: MustDiffer, example: Example) -> Finding:
        first, second = example.requests
        differing = [n for n in self._kit.fields.kinds if first.get(n) != second.get(n)]
        fields = tuple(name for name in probe.fields if name in differing) or TOKENS
        message = f"Requests {probe.difference} get one key."
        if fields == TOKENS != probe.fields:
            message = "Blocks with different tokens get one key."
        impact: Impact = "wrong output"
        if self._subject.routes_only:
            impact = "misrouting"
            message += f" {MISROUTING}"
        elif fields != TOKENS and set(SECRET_FIELDS).issuperset(differing):
            impact = "leak"
            message += f" {CONSEQUENCES[impact]}"
        elif example.blocks[0] and fields == TOKENS and probe.property == "hashed":
            message += " The key of a later block leaves out that earlier token."
        name = self._subject.name
        return Finding(rule, name, message, impact=impact, fields=fields, example=example)

    def _strength(self) -> None:
        kit = self._kit
        random_keys = self._random_keys({})
        paired = [a.keys for a in self._must_differ(strength.paired_edits(kit))]
        if not random_keys:
            self.board.doubts["strength"] = "The key function refused ordinary token ids."
            return
        # Requests with fields may be hashed by other code.
        scoped = self._random_keys(kit.fields.samples(kit.fields.kinds)) if kit.fields.kinds else []
        bits = min(filter(None, map(strength.fewest_bits, (random_keys, scoped))), default=0)
        if 0 < bits < strength.STRONG_BITS:
            message = f"Keys have {bits} bits at most, so a tenant can construct a collision."
        elif any(map(strength.is_linear, zip(*paired, strict=False))) and strength.is_fixed_width(
            random_keys
        ):
            message = "Keys are linear in the tokens, so a tenant can solve for a collision."
        else:
            return
        self._weak(message, TOKENS)

    def _linear_fields(self) -> None:
        linear: dict[str, None] = {}
        for probe in strength.paired_fields(self._kit):
            if not self._unhashed.isdisjoint(probe.fields):
                continue
            answers = self._ask(probe.requests, probe.block_size, probe.fields)
            blocks = zip(*(answer.keys for answer in answers), strict=False)
            if any(map(strength.is_mixed_linearly, blocks)):
                linear |= dict.fromkeys(probe.fields)
        if linear:
            *others, last = fields = tuple(name for name in self.board.rows if name in linear)
            self._weak(
                f"Keys are linear in {', '.join(others)} and {last}: a change to one moves the key "
                "by the same XOR or sum, whatever the rest is. So a tenant can solve for a "
                "collision.",
                fields,
            )

    def _weak(self, message: str, fields: tuple[str, ...]) -> None:
        finding = Finding("weak-key", self._subject.name, message, fields=fields)
        if self._subject.routes_only:
            finding = replace(finding, message=f"{message} {MISROUTING}", impact="misrouting")
        self.board.fail("strong", finding)

    def _random_keys(self, scope: Record) -> list[Sequence[str]]:
        """The keys of random prompts. Empty if too few prompts got keys."""
        answers = self._must_differ(strength.random_prompts(self._kit, scope))
        chains = [answer.keys for answer in answers if answer.keys]
        return chains if len(chains) >= strength.ENOUGH_DRAWS else []

    def _must_match(self, probe: MustMatch) -> None:
        size = self._kit.block_size

        def fails(pair: Pair) -> Example | None:
            return mismatch(pair, self._ask_pair(pair, size), size)

        if self._comparer:
            for pair in probe.pairs:
                self._comparer.compare(pair, self._ask_pair(pair, size), probe.fields)
        found = next(filter(None, map(fails, probe.pairs)), None)
        self.board.mark(probe.property, probe.fields, tested=not found)
        if found:
            example = shrink(self._kit, found, fails)
            fields = tuple(name for name in probe.fields if name in example.requests[1])
            finding = Finding(
                probe.rule, self._subject.name, probe.fault, fields=fields, example=example
            )
            self.board.fail(probe.property, finding)

    def _ask_pair(self, pair: Pair, size: int) -> list[Answer]:
        return self._subject.ask([(request, size) for request in pair])

    def _ask(self, requests: Sequence[Record], size: int, fields: tuple[str, ...]) -> list[Answer]:
        """Asks for the keys, and records refusals and wrong counts as untested or as doubts."""
        answers = self._subject.ask(
            [(request, size) for request in requests], may_crash=size != self._kit.block_size
        )
        for number, (request, answer) in enumerate(zip(requests, answers, strict=True)):
            problem = answer.refusal or self._subject.wrong_count(request, answer, size)
            if not problem:
                continue
            answers[number] = Answer((), problem)
            if size != self._kit.block_size:
                self.board.untested.setdefault("size", f"Blocks of {size}: {problem}.")
            elif answer.refusal:
                what = f"Refused values of {' or '.join(fields)}"
                self.board.untested.setdefault(problem.rpartition("(")[2], f"{what}: {problem}.")
            else:
                self.board.doubts.setdefault("count", f"Probing {fields[0]}, it {problem}.")
        return answers


def _property_shown(finding: Finding) -> Property | None:
    """The property that a finding breaks, if the probe of another property may have found it."""
    assert finding.example
    first, second = (
        [request[name] for name in finding.fields if name in request]
        for request in finding.example.requests
    )
    if finding.rule == "order-blind":
        return "ordered"
    return "tagged" if len(first) == 1 and first == second else None


def _edits(example: Example) -> int:
    return sum(map(ne, *(request["tokens"] for request in example.requests)))


def _never_probed(kit: ProbeKit) -> dict[str, str]:
    limits = {
        "inner": "Whether a longer key is built from a short hash (17 to 127 bits), unless that "
        "hash is a common one."
    }
    if not kit.fields.kinds:
        limits["fields"] = "Adapters and tenants. If the function takes any, list them in --fields."
    if kit.fields.kinds.get("salt") == "int":
        limits["salt id"] = "How a salt string becomes an integer id."
    if "mm" not in kit.fields.kinds:
        limits["digests"] = "Media, including forged media digests that equal ordinary tokens."
    return limits
