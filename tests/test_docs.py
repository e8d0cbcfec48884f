import re
import runpy
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_pages_of_fields_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/fields.py"))["pages"]().items():
        assert text == (ROOT / "docs" / name).read_text(), name


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_readme_maps_the_packages_in_the_order_of_the_import_contract():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    layer_of = {name: index for index, layer in enumerate(contract["layers"]) for name in layer.split(" | ")}
    mapped = re.findall(r"^  (\w+)(?:/|\.py) ", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {path.parent.name for path in ROOT.glob("src/abreast/*/__init__.py")} <= set(mapped)
    assert mapped == sorted(mapped, key=layer_of.get)
