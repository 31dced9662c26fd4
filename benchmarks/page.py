"""Time the rendering of a large run, and the opening of its page in headless Chromium.

    python benchmarks/page.py opcov-out

The stored run's models and cases are repeated under new names, to 1,000 models and 200,000 cases.
"""

import math
import resource
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from opcov import Run
from opcov.formats.runfile import read_run
from opcov.records.run import RunRecord
from opcov.results.what_ifs import with_rankings

MODELS, CASES, OPS = 1000, 200_000, 250


def enlarged(run: RunRecord) -> RunRecord:
    def repeated(rows):
        return tuple(replace(row, model=f"{row.model}-{n}") for n in range(copies) for row in rows)

    copies, verdicts = math.ceil(MODELS / len(run.traces)), run.verdicts
    extra = (
        replace(verdicts[n % len(verdicts)], case=str(n), op=f"op{n % OPS}")
        for n in range(CASES - len(verdicts))
    )
    tables = {"traces": repeated(run.traces), "models": repeated(run.models)}
    return replace(run, **tables, verdicts=(*verdicts, *extra))


def main(stored: Path) -> None:
    document = enlarged(read_run(stored))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        start = time.perf_counter()
        Run(with_rankings(document, {})).save(folder)
        rendered, path = time.perf_counter() - start, Path(folder, "report.html")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.screenshot()
        opened, size = time.perf_counter() - start, path.stat().st_size
        start = time.perf_counter()
        page.get_by_role("searchbox", name="Search").fill("a")
        page.screenshot()
        searched = time.perf_counter() - start
    print(f"{len(document.traces)} models and {len(document.verdicts):,} cases")
    print(f"ranked and rendered in {rendered:.1f} s and {peak:.2f} GiB")
    print(f"the {size / 1e6:.1f} MB page opens in {opened:.2f} s")
    print(f"a search that matches most of it takes {searched:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
