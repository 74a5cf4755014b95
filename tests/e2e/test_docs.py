import re
import shutil
import subprocess
import sys
from pathlib import Path

from command import CKAVG, ROOT
from manual import examples, sections

PAGES = ["README.md", *(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def test_the_command_reference_is_the_help():
    shutil.copy(ROOT / "docs/cli.md", "cli.md")
    subprocess.run(
        [sys.executable, ROOT / "scripts/write_cli_docs.py", CKAVG, "cli.md"], check=True
    )
    assert Path("cli.md").read_text() == (ROOT / "docs/cli.md").read_text()


def test_the_chart_shows_the_tables():
    draw = [sys.executable, ROOT / "scripts/draw_performance.py", ROOT / "docs/performance.md"]
    assert subprocess.check_output(draw, text=True) == (ROOT / "docs/performance.svg").read_text()


def test_each_guarantee_names_a_test_that_exists():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"(test_\w+)`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 20 and [name for name in named if f"def {name}(" not in source] == []


def test_each_limit_is_stated_and_tested():
    limits = re.findall(r'constexpr Limit [^"]*"(.*)"', (ROOT / "src/base/limits.h").read_text())
    manual = (ROOT / "docs/guarantees.md").read_text()
    tests = "".join(
        (ROOT / "tests" / name).read_text()
        for name in ("e2e/test_limits.py", "model/tensor_test.cpp", "remote/test_faults.py")
    )
    assert (
        len(limits) > 10
        and [text for text in limits if text not in manual or text not in tests] == []
    )


def test_each_folder_includes_only_those_above_it_in_the_architecture():
    rows = re.findall(r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    levels = {name: level for level, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    assert set(levels) == {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    for path in [*(ROOT / "src").rglob("*.h"), *(ROOT / "src").rglob("*.cpp")]:
        own = path.relative_to(ROOT / "src").parts[0]
        for used in set(re.findall(r'#include "(\w+)/', path.read_text())) - {own, "ckavg"}:
            assert levels[used] < levels[own], f"{path} uses {used}/"


def test_the_general_code_names_no_framework_and_no_format():
    trainers = [path.stem for path in (ROOT / "src/frameworks/trainers").iterdir()]
    formats = [path.name for path in (ROOT / "src/formats").iterdir() if path.is_dir()]
    # These two are ordinary words as well, so only their proper names are looked for.
    names = {*trainers, *formats, "thumt", "transformers", "keras", "peft"} - {
        "trainer",
        "translate",
    }
    forbidden = re.compile(rf"(?i:(?<![a-z])({'|'.join(names)})(?![a-z]))|Trainer|trainer_state")
    for folder in ("engine", "select", "plan", "publish"):
        for path in (ROOT / "src" / folder).iterdir():
            # The kernels come from LibTorch's headers, which is no knowledge of a format.
            code = re.sub(r"#include <.*>|LibTorch|PyTorch's", "", path.read_text())
            assert not forbidden.findall(code), path


def test_only_the_local_store_and_os_touch_the_disk():
    # A path is only text. Everything else in that namespace, and the file streams, go to the disk.
    operation = re.compile(
        r"(?:\bfs|filesystem)::(?!path\b|filesystem_error)\w+|<(?:fstream|fcntl\.h|sys/stat\.h|dirent\.h)>"
    )
    for path in [*(ROOT / "src").rglob("*.h"), *(ROOT / "src").rglob("*.cpp")]:
        if not str(path.relative_to(ROOT / "src")).startswith(("os/", "store/local/")):
            assert not operation.findall(path.read_text()), path


def test_nothing_relies_on_long_double():
    """Its range and its digits differ between machines, and so would the outputs."""
    for path in [*(ROOT / "src").rglob("*.h"), *(ROOT / "src").rglob("*.cpp")]:
        code = re.sub(r"//.*", "", path.read_text())
        assert not re.findall(r"long double|\d[.e][\d-]*L\b", code), path


def test_each_diagnostic_is_listed_with_its_remedy():
    known = re.findall(r'{Code::\w+, "([\w-]+)"', (ROOT / "src/base/diagnostics.cpp").read_text())
    page = (ROOT / "docs/diagnostics.md").read_text()
    listed = re.findall(r"^\| `([\w-]+)` \| [^|]+ \| [^|]+ \|$", page, re.M)
    assert len(known) > 30 and sorted(listed) == sorted(known)


def test_the_demonstration_shows_a_gain_as_the_readme_does():
    demo = [sys.executable, ROOT / "scripts/demo.py", CKAVG]
    text = subprocess.check_output(demo, text=True, stderr=subprocess.STDOUT)
    last, average = map(float, re.findall(r"Held-out loss.* ([\d.]+)", text))
    assert average < last

    def without_figures(lines):
        """Their last digits depend on the processor."""
        return re.sub(r" *\d+\.\d+ *", "", lines)

    assert without_figures(text).endswith(without_figures(examples("README.md", "text")[0]))


def test_some_test_follows_each_section_that_has_an_example():
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    followed = set(re.findall(r'follow\(\s*"([^"]+)",\s*"([^"]+)"', source))
    # The commands for building and testing are what CI itself is made of.
    pages = set(PAGES) - {"docs/building.md"}
    expected = {(page, heading) for page in pages for heading in sections(page)}
    assert followed == expected - {("README.md", "ckavg")}


def test_each_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()
        ):
            text = ((ROOT / page).parent / file if file else ROOT / page).read_text()
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = {
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
            }
            assert not anchor or anchor in anchors, (page, file, anchor)
