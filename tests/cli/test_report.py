import gzip
import json
import os
import pickle
import pty
import resource
import shutil
import subprocess

import pytest
from conftest import ELBOWROOM, ROOT

MiB = 2**20
TRACE = ROOT / "bench/traces/unet3d.csv.gz"


def trace(shell, name="trace.csv", work=100, leak=0, surge=0):
    """50 MiB of weights, and twenty steps that each need `work` MiB. The twelfth needs `surge` more."""
    rows = ["event,id,bytes,stream", f"alloc,0,{50 * MiB},0"]
    for step in range(1, 21):
        rows += [f"alloc,1,{(work + surge * (step == 12)) * MiB},0", "free,1,,"]
        rows += [f"alloc,{10 + step},{leak * MiB},0", "step,,,"]
    return shell.write("\n".join(rows), name)


def report(shell, *arguments):
    return json.loads(shell.elbowroom("report", *arguments, "--format", "json").stdout)


def findings(figures):
    return {finding["topic"]: finding["text"] for finding in figures["findings"]}


def test_the_peaks_are_those_of_a_replay(shell):
    figures, replay = report(shell, TRACE), json.loads(shell.elbowroom("replay", TRACE, "--format", "json").stdout)
    assert figures["version"] == 1 and figures["peak_live_bytes"] == 5_262_181_264
    assert figures["peak_reserved_bytes"] == replay["peak_reserved_bytes"]
    peak = figures["inputs"][0]["devices"][0]["peak"]
    assert sum(share["live_bytes"] for share in peak["by_kind"]) == peak["live_bytes"] == 5_262_181_264


def test_the_text_says_what_is_unknown(shell):
    result = shell.elbowroom("report", TRACE)
    assert "Live memory peaks at 4.90 GiB" in result.stdout and "no timestamps" in result.stdout
    assert "in a replay" in result.stdout and result.stderr == ""


def test_growth_and_a_surge_are_found_only_where_they_are(shell):
    assert list(findings(report(shell, trace(shell)))) == ["peak"]
    found = findings(report(shell, trace(shell, leak=2, surge=400)))
    assert "grows by 2.0 MiB per step" in found["growth"]
    assert "in step 12: 402.0 MiB above the 170.0 MiB" in found["surge"]


def test_several_files_give_the_highest_peak_and_the_earlier_run_does_not_count(shell):
    files = [trace(shell, f"{work}.csv", work) for work in (100, 200, 450)]
    figures = report(shell, *files[:2], "--compare", files[2])
    assert figures["peak_live_bytes"] == 250 * MiB and len(figures["inputs"]) == 2
    assert "fell by 250.0 MiB (50%)" in findings(figures)["comparison"]


def test_the_name_of_a_recording_stands_for_its_ranks(shell):
    for name, work in {"a.rank10": 30, "a.rank2": 20, "ab.rank0": 90, "a.rank1.old": 90, "b.rank0": 10}.items():
        trace(shell, f"{name}.csv", work)
    figures = report(shell, "a.csv", "--compare", "b.csv")
    assert [each["file"] for each in figures["inputs"]] == ["a.rank2.csv", "a.rank10.csv"]
    assert "from 60.0 MiB to 80.0 MiB" in findings(figures)["comparison"]
    assert "such as a.rank2.csv" in shell.elbowroom("replay", "a.csv", code=2).stderr
    events = json.loads(shell.elbowroom("report", "a.csv", "--compare=b.csv", "--format=perfetto").stdout)
    assert [event["args"]["name"] for event in events["traceEvents"] if event["name"] == "process_name"] == [
        "a.rank2.csv",
        "a.rank10.csv",
        "before: b.rank0.csv",
    ]


def test_a_pipe_gives_a_snapshot_whole_and_a_trace_is_refused_for_the_true_cause(shell):
    snapshot = gzip.decompress((ROOT / "tests/snapshots/unet3d.pickle.gz").read_bytes()).decode("latin-1")
    assert "peaks at 4.90 GiB" in shell.elbowroom("report", "/dev/stdin", input=snapshot, encoding="latin-1").stdout
    rows = gzip.decompress(TRACE.read_bytes()).decode()
    assert "it is a pipe" in shell.elbowroom("report", "/dev/stdin", input=rows, code=2).stderr


def test_the_format_follows_the_name_of_the_output(shell):
    for name, start in {"a.HTML": "<!doctype", "a.json": "{\n", "a.perfetto.json": '{"display', "a": "trace"}.items():
        assert shell.elbowroom("report", trace(shell), "-o", name).stdout == ""
        assert (shell.directory / name).read_text().startswith(start)


def test_perfetto_gets_every_change_and_step(shell):
    output = shell.elbowroom("report", trace(shell), trace(shell, "b.csv", 7), "--format", "perfetto").stdout
    events = json.loads(output)["traceEvents"]
    for pid, peak in [(1, 150 * MiB), (2, 57 * MiB)]:
        live = [event["args"]["bytes"] for event in events if event["ph"] == "C" and event["pid"] == pid]
        assert (len(live), max(live)) == (61, peak)
    steps = [(event["name"], event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    assert steps[:2] == [("step 1", 0, 5), ("step 2", 5, 4)] and len(steps) == 40


def test_the_page_does_not_grow_with_the_number_of_streams(shell):
    def page_bytes(streams):
        segments, history = [], []
        for stream in range(streams):
            address = 2**40 + stream * 2**22
            block = {"address": address, "size": 2**20, "requested_size": 2**20, "state": "active_allocated"}
            segments.append({"device": 0, "address": address, "total_size": 2**21, "stream": stream, "blocks": [block]})
            for action, size in [("segment_alloc", 2**21), ("alloc", 2**20)]:
                history.append({"action": action, "addr": address, "size": size, "stream": stream})
        (shell.directory / "a.pickle").write_bytes(pickle.dumps({"segments": segments, "device_traces": [history]}))
        assert report(shell, "a.pickle")["peak_live_bytes"] == streams * 2**20
        return len(shell.elbowroom("report", "a.pickle", "--format", "html").stdout)

    assert page_bytes(20_000) < 2 * page_bytes(5000)


def test_absurd_sizes_and_an_empty_trace_are_reported(shell):
    rows = "".join(f"alloc,{number},{2**58},0\n" for number in range(3))
    figures = report(shell, shell.write("event,id,bytes,stream\n" + rows, "huge.csv"))
    assert (figures["peak_live_bytes"], figures["peak_reserved_bytes"]) == (3 * 2**58, None)
    empty = shell.write("event,id,bytes,stream\n", "empty.csv")
    assert report(shell, empty)["peak_live_bytes"] == 0
    assert "no allocations" in shell.elbowroom("report", empty).stdout


@pytest.mark.parametrize("form", ["html", "perfetto"])
def test_a_bad_file_is_named_and_the_output_is_left_alone(shell, form):
    bad, old = shell.write("event,id,bytes,stream\nfree,3,,\n", "bad.csv"), shell.write("old", "out")
    for name, words in [(bad, "line 2"), ("absent.csv", "No such file")]:
        errors = shell.elbowroom("report", trace(shell), name, "--format", form, "-o", old, code=2).stderr
        assert f"{name}: " in errors and words in errors
    assert (shell.directory / old).read_text() == "old"


def test_an_input_is_never_overwritten(shell):
    name = trace(shell)
    contents = (shell.directory / name).read_text()
    (shell.directory / "link.html").symlink_to(name)
    assert "is an input" in shell.elbowroom("report", TRACE, "--compare", name, "-o", "link.html", code=2).stderr
    assert (shell.directory / name).read_text() == contents
    assert "no/a.html: cannot write" in shell.elbowroom("report", name, "-o", "no/a.html", code=2).stderr


def test_an_output_whose_name_was_forgotten_costs_no_trace(shell):
    shell.elbowroom("run", "--device", "cpu", "--record", "run.elbow", shell.write("import torch; torch.ones(9)"))
    recording = (shell.directory / "run.elbow").read_bytes()
    files = {
        "run.elbow": recording,
        "cut.elbow": recording[:10],
        "snapshot.pickle": pickle.dumps({"segments": [], "device_traces": []}),
        "packed.csv.gz": TRACE.read_bytes(),
        "sheet.csv": b"\xef\xbb\xbfMy run\r\nEvent;ID;Bytes\r\nalloc;0;512\r\n",
    }
    for name, contents in files.items():
        (shell.directory / name).write_bytes(contents)
        assert f"{name}: it is a trace" in shell.elbowroom("report", "-o", name, TRACE, code=2).stderr
        assert (shell.directory / name).read_bytes() == contents


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("model.pt", b"PK\3\4"),
        ("results.csv", b"step,loss\n1,0.5\n"),
        ("config.json", b'{"version": 1}'),
        ("index.html", b"<!doctype html><title>My page</title>"),
        ("profile.perfetto.json", b'{"traceEvents": []}'),
    ],
)
def test_a_report_replaces_no_other_kind_of_file(shell, name, contents):
    (shell.directory / name).write_bytes(contents)
    assert (
        f"{name}: it exists, and is not a report" in shell.elbowroom("report", trace(shell), "-o", name, code=2).stderr
    )
    assert (shell.directory / name).read_bytes() == contents


def test_a_report_that_cannot_be_written_leaves_the_earlier_one(shell):
    name = trace(shell)
    shell.elbowroom("report", name, "-o", "out.html")
    earlier = (shell.directory / "out.html").read_text()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # noqa: E731
    assert shell.elbowroom("report", name, "-o", "out.html", preexec_fn=limit, code=None).returncode != 0
    assert (shell.directory / "out.html").read_text() == earlier


@pytest.mark.parametrize("name", ["out.txt", "out.json", "out.html", "out.perfetto.json"])
def test_a_report_replaces_an_earlier_one(shell, name):
    shell.elbowroom("report", trace(shell, "first.csv"), "-o", name)
    first = (shell.directory / name).read_text()
    shell.elbowroom("report", trace(shell, "second.csv", work=300), "-o", name)
    assert (shell.directory / name).read_text() != first


def test_a_terminal_is_shown_progress(shell):
    screen, terminal = pty.openpty()
    shell.environment["TERM"] = "xterm"
    command = [*ELBOWROOM, "report", ROOT / "bench/traces/generate.csv.gz"]
    with shell.start(*command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        assert b"reading" in os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1200, "height": 1400})
        browser.close()


def test_the_page_answers_clicks_in_a_browser(shell, page):
    from playwright.sync_api import expect

    markup = "<img src=x onerror=alert(1)><!--<script>.csv"
    files = [trace(shell, leak=2, surge=400), trace(shell, markup, work=30)]
    shell.elbowroom("report", *files, "--compare", TRACE, "-o", "report.html")
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((shell.directory / "report.html").as_uri())
    levels, shown = page.locator("#moment-levels"), page.locator("#range")
    expect(page.locator("#findings")).to_contain_text("grows by 2.0 MiB per step")
    expect(page.locator("#comparison")).to_contain_text("4.90 GiB")
    expect(levels).to_contain_text("572.0 MiB live")

    chart = page.locator(".u-over")
    box = chart.bounding_box()
    chart.click(position={"x": box["width"] * 6 / 81, "y": 100})
    expect(page.locator("#moment-title")).to_contain_text("at event 6, in step 2")
    expect(page.locator("#by-kind")).to_contain_text("short-lived tensors100.0 MiB")
    page.click("#later")
    expect(levels).to_contain_text("52.0 MiB live in 2 blocks")
    page.click("#to-peak")
    expect(levels).to_contain_text("572.0 MiB live")

    box = chart.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 40 / 81, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 60 / 81, box["y"] + 100, steps=3)
    page.mouse.up()
    expect(shown).to_have_text("events 40 to 60")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    expect(shown).to_have_text("events 40 to 60")
    page.click("#zoom-all")
    expect(shown).to_have_text("events 0 to 81")

    page.locator("#devices button", has_text=markup).click()
    expect(page.locator("#timeline-title")).to_contain_text(markup)
    expect(levels).to_contain_text("80.0 MiB live")
    page.locator(".finding", has_text="rare surge").get_by_role("button").click()
    expect(levels).to_contain_text("572.0 MiB live")
    assert page.locator("img").count() == 0 and errors == [] and len(requests) == 1


def test_the_timeline_is_filled_up_to_its_level(shell, page):
    rows = ["event,id,bytes,stream", *(f"alloc,{block},{100 * MiB},0" for block in range(4))]
    rows += [f"free,{block},," for block in range(3)]
    shell.elbowroom("report", shell.write("\n".join(rows), "trace.csv"), "-o", "report.html")
    page.goto((shell.directory / "report.html").as_uri())
    chart = page.locator(".u-over")
    # The share of a column that has live memory's tint. Grid lines hide a few of its pixels.
    tinted = """(over, share) => {
        const canvas = over.parentElement.querySelector("canvas");
        const { offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height } = over;
        const column = canvas.getContext("2d").getImageData(left + share * width, top, 1, height).data;
        return column.filter((alpha, index) => index % 4 === 3 && alpha > 56 && alpha < 100).length / height;
    }"""
    heights = [chart.evaluate(tinted, (event + 0.7) / 7) for event in range(1, 7)]
    assert [round(4 * height / max(heights)) for height in heights] == [1, 2, 3, 4, 3, 2]
    assert max(heights) > 0.75
