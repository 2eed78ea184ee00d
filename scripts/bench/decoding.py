"""How often text in a code page is misread or refused, on translated messages of GNU programs."""

import argparse
import gettext
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from harness import print_table, reuters

from flowrt.errors import PermanentError
from flowrt.spec.decoding import text_of

GROUPS = {
    "Western": {"cp1252": "de fr es it pt nl sv da fi"},
    "Central European": {"cp1250": "pl cs sk hu sl hr", "iso8859-2": "pl cs"},
    "Turkish, Baltic": {"cp1254": "tr", "cp1257": "lt"},
    "Cyrillic, Greek": {"cp1251": "ru", "koi8-r": "ru", "cp866": "ru", "cp1253": "el"},
    "East Asian": {"cp932": "ja", "gbk": "zh_CN", "cp949": "ko"},
}
BORROWED = "it’s café £5 naïve Müller José – “so” São €9 20°C Señor Malmö Citroën crème ½"
PROGRAMS = ("coreutils", "glib20", "gtk30-properties", "apt", "gnupg2")
LENGTHS, SAMPLES = (20, 100, 3000), 40


def prose(locales: Path, language: str, encoding: str) -> str:
    messages: list[str] = []
    for program in PROGRAMS:
        catalog = vars(gettext.translation(program, locales, [language], fallback=True))
        messages += (text for key, text in catalog.get("_catalog", {}).items() if key)
    words = " ".join(each for each in messages if "%" not in each and "--" not in each).split()
    return " ".join(words).encode(encoding, "ignore").decode(encoding)


def pieces(text: str, length: int) -> Iterator[str]:
    starts = (text.find(" ", random.randrange(len(text) - length)) + 1 for _ in iter(int, 1))
    telling = (piece for at in starts if not (piece := text[at : at + length]).isascii())
    return (next(telling) for _ in range(SAMPLES))


def shares(samples: list[tuple[str, str]]) -> str:
    counts: Counter[str] = Counter()
    for text, encoding in samples:
        try:
            counts["misread"] += text_of(text.encode(encoding)) != text
        except PermanentError:
            counts["refused"] += 1
    return " / ".join(f"{counts[each] / len(samples):.1%}" for each in ("misread", "refused"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--locales", type=Path, default=Path("/usr/share/locale"))
    options = parser.parse_args()
    random.seed(7)
    rows = []
    for name, pages in GROUPS.items():
        texts = [
            (prose(options.locales, language, encoding), encoding)
            for encoding, languages in pages.items()
            for language in languages.split()
        ]
        cut = ([(each, page) for text, page in texts for each in pieces(text, n)] for n in LENGTHS)
        rows.append([name, *map(shares, cut)])
    titles = [each["title"].capitalize() for each in reuters(options.data) if each["title"]]
    words = BORROWED.split() * 5
    tables = (
        ["\n".join(f"{word} {each}" for each in random.sample(titles, 60)) for word in words]
        for _ in LENGTHS
    )
    cut = ([(each[:n], "cp1252") for each in table] for table, n in zip(tables, LENGTHS))
    rows.append(["English, a borrowed word a line", *map(shares, cut)])
    print_table(["misread / refused", *(f"{n:,} characters" for n in LENGTHS)], rows)


if __name__ == "__main__":
    main()
