"""Finding the label that a reply means, in time linear in its length."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from airflow_llm_batch.outputs.extraction import Invalid, without_reasoning

Words = tuple[str, ...]

_WRAPPING = " \t\r\n\"'`*.“”‘’«»。"
# Signs are words, since they tell C from C++, and -1 and 1.5 from 1.
_WORD = re.compile(
    r"(?<![\w-])-\d++(?:\.\d++)*+|\d++(?:\.\d++)++|[^\W_]++|[^\w\s\"'`*.,:;!?()\[\]{}<>/\\|“”‘’«»。、–—-]"
)
_CLAUSE_END = re.compile(r"[.,:;!?()\n。、–—]")
_NEGATIONS = frozenset({"not", "no", "non", "never", "neither", "nor", "cannot", "t", "without"})  # "t" ends "isn't"
_EVERYDAY = frozenset({"yes", "not", "none", "other", "one", "all", "any"})


class LabelFinder:
    def __init__(self, labels: Sequence[str]) -> None:
        self._by_spelling = {_fold(label): label for label in labels}
        self._exact = frozenset(labels)
        self._by_words: dict[Words, list[str]] = defaultdict(list)
        for label in labels:
            self._by_words[tuple(_WORD.findall(_fold(label)))].append(label)
        self._lengths = sorted({len(words) for words in self._by_words if words}, reverse=True)

    def find(self, reply: str) -> str:
        """The one label meant, in its declared spelling. Raises `Invalid` for none, several or a negated one."""
        if reply in self._exact:
            return reply
        text = _fold(without_reasoning(reply)).strip()
        for spelling in (text, text.strip(_WRAPPING)):
            if spelling in self._by_spelling:
                return self._by_spelling[spelling]
        mentions = list(self._mentions(text))
        named = list(dict.fromkeys(label for label, _ in mentions))
        if not named:
            raise Invalid("The reply names none of the labels.")
        if len(named) > 1:
            raise Invalid(f"The reply names several labels: {', '.join(map(repr, named[:5]))}.")
        if any(negated for _, negated in mentions):
            raise Invalid(f"The reply names the label {named[0]!r} after a negation.")
        return named[0]

    def _mentions(self, text: str) -> Iterator[tuple[str, bool]]:
        """Each label in the text, the longest where they overlap, and whether its clause has negated it."""
        words: list[str] = []
        opens_clause, end = [], 0
        for word in _WORD.finditer(text):
            opens_clause.append(not words or bool(_CLAUSE_END.search(text, end, word.start())))
            words.append(word.group())
            end = word.end()
        opens_clause.append(True)

        negated, covered = False, 0
        for at, first in enumerate(words):
            negated = negated and not opens_clause[at]
            found = next((w for n in self._lengths if (w := tuple(words[at : at + n])) in self._by_words), ())
            if len(found) == 1 and (first in _EVERYDAY or (len(first) <= 2 and first.isalnum())):
                # "I have no idea" does not answer "no", nor "a refund" option A.
                stands_alone = (opens_clause[at] or words[at - 1] == "is") and opens_clause[at + 1]
                found = found if stands_alone else ()
            if found and at + len(found) > covered:
                covered = at + len(found)
                yield from ((label, negated) for label in self._by_words[found])
            elif at >= covered and first in _NEGATIONS:
                negated = True


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()
