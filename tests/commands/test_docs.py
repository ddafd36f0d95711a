"""The examples, links and paths in the manual. Python blocks run, as do commands whose inputs exist; others parse."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
import typer
from PIL import Image

from aggnn.cli.commands import app

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*GUIDES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/reference/*.md"))]
IMAGE, DETR = "docs/photograph.jpg", "facebook/detr-resnet-50"


def read_code_blocks(page):
    """Return the language and the text of each fenced block in `page`."""
    matches = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for language, text in matches]


def run_examples(page, aggnn_command):
    """Run the examples of `page` in the working directory. A Python block that downloads DETR is only compiled."""
    namespace = {}
    for language, text in read_code_blocks(page):
        if language == "python":
            code = compile(text, page.name, "exec")
            if DETR not in text:
                exec(code, namespace)
        if language == "toml":
            Path("small.toml").write_text(text)
        for line in re.findall(r"(?:^|/|-m )aggnn ([^>#\n]*)", text, re.MULTILINE) if language == "sh" else []:
            name, *arguments = shlex.split(line)
            typer.main.get_command(app).commands[name].make_context(name, list(arguments))
            if "runs/demo" in line or IMAGE in line or line.startswith("export starter"):
                result = aggnn_command(name, *arguments)
                assert result.status == 0, result.err


@pytest.fixture
def working_directory(stored_run, shapes_directory, tmp_path, monkeypatch):
    """The working directory, as `aggnn demo` leaves it."""
    shutil.copytree(shapes_directory, shutil.copytree(stored_run, tmp_path / "runs" / "demo") / "shapes")
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in GUIDES if read_code_blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, aggnn_command, stored_run, working_directory, request):
    """A tiny run replaces the starter, so that nothing is downloaded."""
    Image.open(stored_run / "photograph.png").convert("RGB").resize((200, 150)).save(IMAGE)
    if any("starter" in text for _, text in read_code_blocks(page)):
        (working_directory / "starter").symlink_to(request.getfixturevalue("owl_run"))
    run_examples(page, aggnn_command)


def test_readme_runs_with_real_starter(starter, aggnn_command, working_directory):
    shutil.copy(ROOT / IMAGE, IMAGE)
    run_examples(ROOT / "README.md", aggnn_command)


def test_detr_example_runs_with_real_starter(starter, monkeypatch, capsys):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(DETR, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:  # the hub's client and its HTTP library have separate exception hierarchies
        pytest.skip(f"cannot download {DETR}: {error}")
    monkeypatch.chdir(ROOT)
    (example,) = [text for _, text in read_code_blocks(ROOT / "docs/graphs.md") if DETR in text]
    exec(example, {})
    assert "Objects (" in capsys.readouterr().out


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_scripts_and_source_paths_exist(page):
    text = page.read_text()
    for module in re.findall(r"\b(bench(?:\.[a-z]\w*)+)(?![\w.])", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
    for path in re.findall(r"(?<=[` ])(?:\w+/)+\w+\.py\b|(?<=[` ])(?:aggnn|csrc|kernels|tests)/[\w/.]*", text):
        assert (ROOT / path).exists() or (ROOT / "aggnn" / path).exists() or path.startswith("path/to/"), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
