"""`aggnn inspect` and `aggnn prepare`, which run no model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from aggnn.cli import printing
from aggnn.cli.options import DATASET_HELP, AsJson, ImageDirectory
from aggnn.data.layouts import open_dataset

_DRAW_HELP = "Draw up to 12 annotated images into this directory. Default: no drawings."
_CLEAN_HELP = "The paper's Original VG, CVG (the cleaning of Xu et al.) or DCVG (CVG with the paper's deep cleaning)."
_VOCABULARY_HELP = """A directory of alias lists and name lists. Default: no aliases, and the 150 most frequent classes
and 50 most frequent predicates."""


def inspect_dataset(
    data: Annotated[Path, Argument(metavar="DIR", help=DATASET_HELP)],
    images: ImageDirectory = None,
    draw: Annotated[Path | None, Option(metavar="DIR", help=_DRAW_HELP)] = None,
    json: AsJson = False,
) -> None:
    """Summarize a dataset, and check its boxes.

    Only `--draw` requires the images. Every command applies the same box checks to each split, predictions file and box
    file. They detect normalized coordinates, a COCO `bbox` in xyxy format, boxes that all lie outside their image, and
    boxes that extend far past the border, as they do if an image was downscaled and no size is declared.

    A problem is an error if it affects more than half of the images, or at least three and more than a tenth. The last
    one must affect most images, since cropping also causes it. Rarer cases produce a warning, because real datasets
    have stray boxes.

    Percentages appear as boxes that never exceed x = 100 or y = 100 in larger images. They are an error if at least 80%
    of the images are affected, their boxes span that range, and there are too many for chance (three of 800 x 600
    pixels). Weaker evidence produces a warning, as do coordinates from 0 to 1000.
    """
    dataset = open_dataset(data, images)
    summary = dataset.summary() | ({"faults": problems} if (problems := dataset.find_box_problems()) else {})
    (printing.print_json if json else printing.print_summary)(summary)
    if draw is not None:
        from aggnn.visualization.annotations import draw_annotations

        draw_annotations(dataset, draw)


def prepare_dataset(
    raw: Annotated[Path, Argument(metavar="RAW", help="The directory of Visual Genome 1.2 or 1.4.")],
    out: Annotated[Path, Option(metavar="DIR", help="The dataset directory to create.")],
    clean: Annotated[Literal["none", "cvg", "dcvg"], Option(help=_CLEAN_HELP)],
    vocabulary: Annotated[Path | None, Option(metavar="DIR", help=_VOCABULARY_HELP)] = None,
) -> None:
    """Convert Visual Genome to the VG150 layout.

    RAW contains `image_data.json`, `objects.json` and `relationships.json` (or `objects_v1_2.json` and
    `relationships_v1_2.json`), and the images in `VG_100K/` and `VG_100K_2/`. Without the images the listed sizes are
    used, some of which are wrong. The first 70% of the images become the training split, and `prepared.json` records
    what each rule changed.

    `--vocabulary` may contain four files. A line of `object_alias.txt` or `predicate_alias.txt` lists names that all
    become the first; `relationship_alias.txt` is read if the latter is absent. A line of `object_list.txt` or
    `predicate_list.txt` is a name to keep, and a number beside it is ignored. Names are separated by commas,
    semicolons, tabs or `|`, and may be quoted. The files have no header row, may end in `.csv` or `.tsv`, and may have
    comment lines that start with `#` and a space.

    `--clean none` lowercases the names and restricts the vocabulary. An object with several names takes the most
    frequent, and a relation that loses an endpoint or its predicate is dropped.

    `--clean cvg` also strips punctuation, applies the aliases, and drops boxes of at most 0.2% of the image. Two boxes
    merge if their overlap exceeds 0.9, or if they have a name in common and are nested or their overlap exceeds 0.6.
    Overlap here is the intersection over the enclosing rectangle.

    `--clean dcvg` adds three rules. A verb becomes its gerund if both occur (wears, wearing), except for passives,
    `has` and `is`. Singular and plural become the more frequent form, except for plurals with another meaning, such as
    glasses. In each image, `has`, `on` and `of` between a part and its whole become the most frequent of them there
    (eye of cat, cat has eye).
    """
    from aggnn.data.vg.prepare import prepare_visual_genome

    for description, count in prepare_visual_genome(raw, out, clean, vocabulary).items():
        printing.console.print(f"{count:>12,}  {description}")
