"""Time `prepare`, and opening its result, on annotations of Visual Genome's size that are generated from a sample.

python bench/vg_scale.py RAW_SAMPLE [--vocabulary DIR] [--clean dcvg] [--fractions 0.1 1] [--keep DIR]
"""

import argparse
import random
import resource
import string
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, cycle, islice, pairwise
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from aggnn.data.json_io import read_json
from aggnn.data.layouts import open_dataset
from aggnn.data.statistics import compute_statistics
from aggnn.data.vg.prepare import prepare_visual_genome

IMAGES, OBJECTS, RELATIONS = 108_077, 3_800_000, 2_300_000
# Cleaning time grows with the number of distinct names, so this fraction of names gets a random extra word.
RARE_FRACTION = 0.02

Entry = dict[str, Any]


def generate_annotations(sample: Path, directory: Path, fraction: float) -> None:
    """Repeat the sample's images under new ids, each trimmed or padded so that the totals are exact."""
    rng = random.Random(0)
    count = round(IMAGES * fraction)

    def vary_name(name: str) -> str:
        return f"{''.join(rng.choices(string.ascii_lowercase, k=6))} {name}" if rng.random() < RARE_FRACTION else name

    def repeat_entries(key: str, total: int, vary: Callable[[Entry, int], Entry]) -> Iterator[Entry]:
        sources = list(islice(cycle(entry[key] for entry in read_json(sample / f"{key}.json", list[Entry])), count))
        stops = [0, *accumulate(map(len, sources))]
        quotas = pairwise(round(stop * total * fraction / stops[-1]) for stop in stops)
        for id, (source, (start, stop)) in enumerate(zip(sources, quotas, strict=True), 1):
            yield {"image_id": id, key: [vary(source[i % len(source)], i // len(source)) for i in range(stop - start)]}

    def vary_object(entry: Entry, repetition: int) -> Entry:
        return entry | {
            "object_id": entry["object_id"] + repetition * 10**8,
            "names": list(map(vary_name, entry["names"])),
        }

    def vary_relation(entry: Entry, repetition: int) -> Entry:
        return entry | {"predicate": vary_name(entry["predicate"])}

    images = islice(cycle(read_json(sample / "image_data.json", list[Entry])), count)
    directory.mkdir()
    write_array(directory / "image_data.json", (image | {"image_id": id} for id, image in enumerate(images, 1)))
    write_array(directory / "objects.json", repeat_entries("objects", OBJECTS, vary_object))
    write_array(directory / "relationships.json", repeat_entries("relationships", RELATIONS, vary_relation))


def write_array(path: Path, entries: Iterable[Entry]) -> None:
    with path.open("wb") as file:
        for index, entry in enumerate(entries):
            file.write((b", " if index else b"[") + msgspec.json.format(msgspec.json.encode(entry), indent=0))
        file.write(b"]")


def load_statistics(directory: Path) -> None:
    dataset = open_dataset(directory)
    compute_statistics(dataset.get_split("train"), dataset.vocabulary)


def measure_job(job: Callable[..., object], *arguments: object) -> tuple[float, float, float]:
    """Return the CPU seconds and wall seconds of `job`, and the process's peak memory in GB."""
    cpu, wall = time.process_time(), time.perf_counter()
    job(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - cpu, time.perf_counter() - wall, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample", type=Path, help="a directory of raw Visual Genome, such as its first 100 images")
    parser.add_argument("--vocabulary", type=Path, help="as for `aggnn prepare`")
    parser.add_argument("--clean", default="dcvg", choices=["none", "cvg", "dcvg"])
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.1, 1.0], help="of Visual Genome's size")
    parser.add_argument("--keep", type=Path, help="a new directory for the last fraction's prepared data")
    options = parser.parse_args()

    print("| job | images | raw JSON, MB | CPU, s | wall, s | peak memory, GB |\n|" + " --- |" * 6)
    # A fresh process for each job, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for index, fraction in enumerate(options.fractions, 1):
            with TemporaryDirectory() as work_directory:
                raw = Path(work_directory) / "raw"
                out = (
                    options.keep
                    if options.keep and index == len(options.fractions)
                    else Path(work_directory) / "prepared"
                )
                generate_annotations(options.sample, raw, fraction)
                size = f"{round(IMAGES * fraction):,} | {sum(p.stat().st_size for p in raw.iterdir()) / 1e6:,.0f}"
                for name, job in (
                    (
                        f"prepare --clean {options.clean}",
                        (prepare_visual_genome, raw, out, options.clean, options.vocabulary),
                    ),
                    ("open and count statistics", (load_statistics, out)),
                ):
                    cpu, wall, peak = pool.submit(measure_job, *job).result()
                    print(f"| {name} | {size} | {cpu:.2f} | {wall:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
