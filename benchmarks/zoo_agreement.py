"""Compare the bundled zoo's statuses on torchax with plain scripts, for models drawn at random.

    python benchmarks/zoo_agreement.py RUN FOLDER

RUN is the output of `opcov check 'zoo:*' --mode eager`. The plain side is `live.py`. Its results
are kept in FOLDER, so a run that was cut off goes on where it was.
"""

import functools
import random
import sys
from collections import Counter
from pathlib import Path

from agreement import kept, run_live

from opcov.formats.runfile import read_run
from opcov.runtime.environments import resolve_backend

COUNT, SEED, _AT_ONCE = 60, 15, 10


def main(run: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [row for row in read_run(run).models if row.view == ("torchax", "eager")]
    drawn = random.Random(SEED).sample([row for row in rows if row.status != "untraced"], COUNT)
    tally = Counter[tuple[str, str]]()
    for start in range(0, COUNT, _AT_ONCE):
        some = drawn[start : start + _AT_ONCE]
        names = [row.model for row in some]
        plain = functools.partial(run_live, resolve_backend("torchax"), "eager", "float32", names)
        for row, (_, result, detail) in zip(
            some, kept(folder / f"{start}.json", plain), strict=True
        ):
            tally[row.status, result] += 1
            if row.status != ("ready" if result == "right" else "blocked"):
                why = [f"{each.op}: {each.detail}" for each in row.blockers] or row.reason
                print(f"{row.model} is {row.status}, and live: {result} {detail!r}; {why}")
    for (status, result), count in sorted(tally.items()):
        print(f"{count} {status}, and live: {result}")
    print(f"{sum(row.model.endswith('.generate') for row in drawn)} are generation loops")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
