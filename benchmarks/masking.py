"""How much masking finds, how much it wrongly takes, and what it costs.

python -m benchmarks.masking [--texts 2000] [--seed 1] [--misses] [--presidio WHEEL]
"""

import argparse
import gzip
import json
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.settings import Privacy
from benchmarks import masking_presidio
from benchmarks.masking_texts import generate

PUBLIC = Path(__file__).parents[2] / "shared" / "data" / "pii" / "pl-pii-bench.jsonl.gz"
DECOYS = "decoys masked"
HELD_OUT = "held out"


@dataclass
class Score:
    masked: Counter[str] = field(default_factory=Counter)
    total: Counter[str] = field(default_factory=Counter)
    mistakes: list[str] = field(default_factory=list)

    def share(self, kind: str) -> float:
        return self.masked[kind] / self.total[kind]


def masked_positions(masker: Masker, text: str) -> set[int]:
    """Each text is masked on its own, with no key and no run around it."""
    scan, memory = masker.scan(msgspec.json.encode(text)), KnownValues()
    memory.learn(scan)
    snapshot = scan.snapshot.decode()
    spans = [(found.start, found.end) for found in masker.found(scan, memory)]
    in_text = [[len(json.loads(snapshot[:offset] + '"')) for offset in span] for span in spans]
    return {position for start, end in in_text for position in range(start, end)}


def score(records: Iterable[dict]) -> Score:
    """A value counts as masked if no letter or digit of it survives, and a decoy if any is touched."""
    masker, result = Masker(b"benchmark", Privacy()), Score()
    for record in records:
        text = record["text"]
        masked = masked_positions(masker, text)
        labels = [(label["type"], label) for label in record["entities"] if not label.get("keep")]
        for kind, label in labels + [(DECOYS, label) for label in record["decoys"]]:
            start, end = label["start"], label["end"]
            if kind != DECOYS:  # some labels take in their key, as in "PESEL: 123"
                start += text[start:end].find(": ") + 1
            hidden = [at in masked for at in range(start, end) if text[at].isalnum()]
            gone = any(hidden) if kind == DECOYS else all(hidden)
            result.total[kind] += 1
            result.masked[kind] += gone
            if gone == (kind == DECOYS):
                result.mistakes.append(f"{kind}: {text[max(start - 30, 0) : start]!r} {text[start:end]!r}")
    return result


def public_records(file: Path) -> list[dict]:
    return [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]


def print_scores(scores: dict[str, Score]) -> None:
    kinds = sorted({kind for result in scores.values() for kind in result.total})
    print(f"{'':16}" + "".join(f"{name:>17}" for name in scores))
    for kind in kinds:
        cells = (
            f"{s.share(kind):.1%} of {s.total[kind]:4}" if s.total[kind] else "" for s in scores.values()
        )
        print(f"{kind:16}" + "".join(f"{cell:>17}" for cell in cells))


def print_costs(count: int, seed: int) -> None:
    """CPU time to scan, learn and mask. Each value is new, so that no cache of values helps."""
    sentence = "Please check whether the order has shipped, and tell the customer when it should arrive. "
    row = {"sku": "A-1042", "status": "shipped", "quantity": 2, "price": 19.5, "updated": "2026-09-21"}
    dense = [record["text"] for record in generate("pl", count, seed)]
    payloads = {
        "prose, one email": [f"{sentence * 11} Write to user{n}@example.com." for n in range(count)],
        "JSON, one email": [{"email": f"user{n}@example.com", "items": [row] * 11} for n in range(count)],
        "JSON in a string": [
            json.dumps({"email": f"u{n}@example.com", "items": [row] * 9}) for n in range(count)
        ],
        "Polish, all personal": [" ".join(dense[n : n + 10]) for n in range(0, count, 10)],
    }
    masker = Masker(b"benchmark", Privacy())
    for name, values in payloads.items():
        snapshots = [msgspec.json.encode(value) for value in values]
        started = time.process_time()
        for snapshot in snapshots:
            scan, memory = masker.scan(snapshot), KnownValues()
            memory.learn(scan)
            masker.mask(scan, memory)
        print(f"{name:22}{(time.process_time() - started) * 1e9 / sum(map(len, snapshots)):8.1f} µs a KB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000, help="generated texts of each set")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--public", type=Path, default=PUBLIC, help="a labelled file like pl-pii-bench")
    parser.add_argument("--misses", action="store_true", help="list each mistake")
    parser.add_argument("--presidio", type=Path, help="the wheel of presidio-evaluator, for more English")
    options = parser.parse_args()
    scores = {"pl-pii-bench": score(public_records(options.public))} if options.public.is_file() else {}
    for language in ("en", "pl", "tr"):
        scores[language] = score(generate(language, options.texts, options.seed))
    scores["unlisted names"] = score(generate("en", options.texts, options.seed, unlisted=True))
    for name in ("Presidio", HELD_OUT) if options.presidio else ():
        texts = masking_presidio.generate(
            options.presidio, options.texts, options.seed, held_out=name == HELD_OUT
        )
        scores[name] = score(texts)
    print_scores(scores)
    scores.pop(HELD_OUT, None)
    print_costs(options.texts, options.seed)
    for name, result in scores.items() if options.misses else ():
        print(*(f"{name}  {mistake}" for mistake in sorted(set(result.mistakes))), sep="\n")


if __name__ == "__main__":
    main()
