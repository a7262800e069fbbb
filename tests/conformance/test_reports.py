import io
from html.parser import HTMLParser

from rich.console import Console

from accel_plugins.conformance.report import html, markdown, observed, terminal
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.conformance.setting import Needs

MARKUP = '<script>alert("x")</script> [/red] | *b* \x1b[2J'


def result(variant, verdict, message="", **needs):
    members = {"message": message, "cause": message, "detail": message, "rerun": f"rerun {variant}"}
    needs = Needs("all_reduce", needs.pop("dtype", "float32"), "sum", **needs)
    return CaseResult(
        id=f"all_reduce[{needs.dtype}-{variant}]",
        topic="values",
        op="all_reduce",
        verdict=verdict,
        needs=needs,
        **members,
    )


def run_of(*cases):
    return Run(backend="mine", device="cpu", world_size=2, cases=list(cases))


RUN = run_of(
    result("a", "error", MARKUP),
    result("b", "error", MARKUP),
    result("c", "pass", dtype="bool"),
    result("d", "unsupported", "no", dtype="uint8"),
)


def test_the_terminal_groups_failures_and_prints_a_backend_s_words_as_text():
    console = Console(file=io.StringIO(), width=60)
    terminal.show(console, RUN)
    text = console.file.getvalue()
    assert "error: all_reduce[float32-a] and 1 more like it" in text
    assert "rerun a" in text
    assert MARKUP.replace("\x1b", "?") in text
    assert next(line for line in text.splitlines() if line.startswith("all_reduce")).split()[1:] == list(
        "✓○✗"
    )


def test_the_page_needs_nothing_else_and_a_backend_s_words_stay_text():
    class Page(HTMLParser):
        tags, attributes, text = set(), set(), []

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.attributes.update(name for name, _ in attributes)

        def handle_data(self, data):
            self.text.append(data)

    (page := Page()).feed(html.to_html([RUN]))
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert MARKUP in page.text


def test_markdown_has_the_matrix_and_escapes_a_backend_s_words():
    text = markdown.to_markdown([RUN])
    assert "| all_reduce | ✓ | ○ |" in text
    assert r'\<script\>alert("x")\</script\> \[/red\] \| \*b\*' in text


def test_limits_on_size_are_observed():
    sizes = {512: "pass", 1536: "pass", 148: "unsupported", 4096: "unsupported"}
    namespace = {}
    exec(observed.to_python(run_of(*(result(n, v, nbytes=n) for n, v in sizes.items()))), namespace)
    support = namespace["capabilities"].find("all_reduce", "float32", "sum")
    assert (support.multiple_of, support.max_bytes) == (512, 1536)


def test_the_matrix_tells_native_from_derived_and_a_green_run_reads_as_green(suite):
    run = suite("shm", "(all_reduce and n512 and (float32 or int32)) or split_group")
    routes = {case.id.split("-n")[0]: case.route for case in run.cases}
    assert (routes["all_reduce[float32-sum"], routes["all_reduce[int32-avg"]) == ("native", "derived")
    text = markdown.to_markdown([run])
    assert (
        "Exercised: all " in text and "%" not in text and "◈ all pass; some reduce ops are not native" in text
    )


def test_a_refusal_keeps_its_numbers(suite):
    run = suite("gloo", "all_gather[float32-n5x3-uneven] or all_reduce[float32-sum-n37]")
    assert "invalid tensor size at index 1 (expected (5, 3), got (7, 3))" in markdown.to_markdown([run])
