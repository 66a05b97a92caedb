"""Matching a config's rules against the names of modules, within limits of time."""

import fnmatch
import re
import time
from collections.abc import Iterable

import regex

from trtq.checkpoint.scheme import DEFAULT_EXCLUSIONS, ROOTS, Rule, is_regex
from trtq.core.findings import Fault, Findings
from trtq.util.messages import brief

MAX_PATTERN_LENGTH = 4096
# No limit may depend on the machine's load. Globs and plain names cannot backtrack far, so their
# trials are counted. Regular expressions can, so they are limited in CPU time.
MAX_GLOB_TRIALS = 50_000_000  # of one glob on one name
_TRIALS_TO_COMPILE = 500  # what compiling a glob costs, in trials
MAX_PATTERN_SECONDS = 0.5  # for one regular expression on one name
MAX_MATCHING_SECONDS = 20.0  # for all of them on all names
_MAX_REPEATS = 1000  # compiling `(a{999}){999}` unrolls it

_ROOT = re.compile(
    r"(\^?)(?:model\\?\.language_model|language_model\\?\.model|language_model|backbone|model)"
    r"\\?\.(?=layers|embed|norm)"
)


class Matcher:
    """It finds the first rule that matches a name, and remembers which rules matched nothing.

    Names and prefixes are looked up, so that 22,000 rules cost no more than one.
    """

    def __init__(self, rules: Iterable[Rule], root: str, findings: Findings) -> None:
        self._rules = list(rules)
        self._unused = {i for i, rule in enumerate(self._rules) if rule.key != DEFAULT_EXCLUSIONS}
        self._names: dict[str, list[int]] = {}
        self._prefixes: dict[str, list[int]] = {}
        self._globs: list[tuple[int, regex.Pattern[str]]] = []
        self._regexes: list[tuple[int, regex.Pattern[str]]] = []
        self._glob_trials = 0
        self._regex_seconds = 0.0
        for index, rule in enumerate(self._rules):
            for pattern in _spellings(rule, root):
                try:
                    self._add(index, pattern, rule)
                except (regex.error, RecursionError, OverflowError) as error:
                    self._unused.discard(index)
                    findings.add(
                        "pattern-invalid",
                        f"{brief(rule.text)} in `{rule.key}` is not a regular expression: {error}.",
                    )
                    break
        self._lengths = sorted({len(prefix) for prefix in self._prefixes})
        self._stems: dict[str, tuple[list[int], bool]] = {}

    def _add(self, index: int, pattern: str, rule: Rule) -> None:
        how = rule.how
        if how == "glob" and not re.search(r"[*?\[]", pattern.rstrip("*")):
            how, pattern = ("prefix" if pattern.endswith("*") else "exact"), pattern.rstrip("*")
        if how == "subtree" and not re.search(r"[*?\[]", pattern):
            how = "parent"
        if how in ("component", "skip") and pattern.startswith(ROOTS) and not is_regex(pattern):
            how = "parent"  # a full name matches at the start or not at all
        if how in ("exact", "parent"):
            self._names.setdefault(pattern, []).append(index)
        if how in ("prefix", "parent"):
            prefix = f"{pattern}." if how == "parent" else pattern
            self._prefixes.setdefault(prefix, []).append(index)
        if how in ("exact", "parent", "prefix"):
            return
        repeats = 1
        for count in re.findall(r"\{(\d{1,12})", pattern):
            repeats *= max(int(count), 1)
        if len(pattern) > MAX_PATTERN_LENGTH or repeats > _MAX_REPEATS:
            raise Fault("pattern-too-slow", f"{brief(rule.text)} in `{rule.key}` is too large.")
        source = {
            "glob": rf"\A(?:{fnmatch.translate(pattern)})",
            "subtree": rf"\A(?:{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')})",
            "match": rf"\A(?:{pattern})",
            "search": pattern,
            "component": rf"(?:\A|\.){re.escape(pattern)}(?:\.|\Z)",
            "skip": rf"\A(?:{pattern})(?:(?<=\.)|(?=\.|\Z))|{re.escape(pattern)}\Z",
        }[how]
        if how in ("glob", "subtree", "component") or not is_regex(pattern):
            self._count_trials(_TRIALS_TO_COMPILE)
            self._globs.append((index, regex.compile(source)))
        else:
            start = time.thread_time()
            self._regexes.append((index, regex.compile(source)))
            self._count_seconds(start)

    def _count_trials(self, count: int) -> None:
        self._glob_trials += count
        if self._glob_trials > MAX_GLOB_TRIALS:
            raise Fault(
                "pattern-too-slow",
                f"The config has too many globs: over {MAX_GLOB_TRIALS:,} trials on its modules.",
            )

    def _count_seconds(self, start: float) -> None:
        self._regex_seconds += time.thread_time() - start
        if self._regex_seconds > MAX_MATCHING_SECONDS:
            raise Fault(
                "pattern-too-slow",
                f"The config's regular expressions took over {MAX_MATCHING_SECONDS:.0f} s of CPU "
                "time to match.",
            )

    def _regex_hits(self, name: str) -> list[int]:
        hits, start = [], time.thread_time()
        for index, pattern in self._regexes:
            try:
                if pattern.search(name, timeout=MAX_PATTERN_SECONDS):  # it counts CPU time too
                    hits.append(index)
            except TimeoutError:
                rule = self._rules[index]
                raise Fault(
                    "pattern-too-slow",
                    f"{brief(rule.text)} in `{rule.key}` took over {MAX_PATTERN_SECONDS} s "
                    f"of CPU time to match {name}.",
                ) from None
        self._count_seconds(start)
        return hits

    def _prefix_hits(self, name: str, longer_than: int) -> list[int]:
        return [
            index
            for length in self._lengths
            if longer_than < length <= len(name)
            for index in self._prefixes.get(name[:length], ())
        ]

    def match(self, name: str) -> Rule | None:
        # The experts of a layer share a long stem, whose prefixes are looked up once.
        stem = name[: name.find(".experts.") + 1]
        if stem not in self._stems:
            inside = name[: len(stem) + 1] if stem else ""
            reaches_in = any(prefix.startswith(inside) for prefix in self._prefixes)
            self._stems[stem] = self._prefix_hits(stem, -1), reaches_in
        above, reaches_in = self._stems[stem]
        hits = above + self._names.get(name, [])
        if reaches_in:
            hits += self._prefix_hits(name, len(stem))
        if self._globs:
            self._count_trials(len(self._globs))
            hits += [index for index, glob in self._globs if glob.search(name)]
        if self._regexes:
            hits += self._regex_hits(name)
        if not hits:
            return None
        self._unused.difference_update(hits)
        return self._rules[min(hits)]

    def forget(self, rules: Iterable[Rule]) -> None:
        """These rules no longer count as unused."""
        given = set(rules)
        self._unused = {index for index in self._unused if self._rules[index] not in given}

    def unused(self) -> list[Rule]:
        return [self._rules[index] for index in sorted(self._unused)]


def _spellings(rule: Rule, root: str) -> list[str]:
    """A pattern as written, and under the name that this checkpoint gives its decoder."""
    spellings = [rule.pattern]
    if found := _ROOT.match(rule.pattern):
        rest = rule.pattern[found.end() :]
        spellings.append(
            found[1] + (re.escape(root) if rule.how in ("match", "search") else root) + rest
        )
        if rest in ("embed_tokens", "embeddings"):
            spellings += [f"{root}embed_tokens", f"{root}embeddings"]
    elif rule.pattern.removeprefix("language_model.") in ("lm_head", "lm_head*"):
        spellings += ["lm_head", "language_model.lm_head"]
    return list(dict.fromkeys(spellings))
