"""`tcompiler emulate`, the example programs, and their cycles against the vendor's simulator."""

import importlib.util
import json
import logging
import shutil
import sys
from pathlib import Path

import pytest
from emulator_support import DONE, STREAM_OUT, fabric, sources

from tcompiler.cli import main
from tcompiler.emulator import SdkRuntime, build

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples" / "csl"
SCRIPT = """
import json, sys
from cerebras.sdk import sdk_utils
from cerebras.sdk.runtime.sdkruntimepybind import SdkRuntime
runtime = SdkRuntime("out", cmaddr=None, suppress_simfab_trace=True)
runtime.load(); runtime.run()
"""


@pytest.fixture
def example(tmp_path):
    return lambda name: str(shutil.copytree(EXAMPLES / name, tmp_path / f"{name} é"))


@pytest.fixture
def scripted(tmp_path):
    def write(ending, code="fn go_wrong() void { }", width=1):
        files = sources(code, width=width)
        for name, text in {**files, "run.py": SCRIPT + ending, "sibling.py": "N = 3"}.items():
            (tmp_path / name).write_text(text)
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemv", "--arch=wse3 --params W:3,H:2 --params=rows:5"),
        ("gemv", "--params=W:1,H:1 -o=elsewhere --memcpy --width-west-buf=0 -- --name elsewhere"),
        ("chain", "--arch wse3 ./layout.csl --fabric-dims=11,3 --fabric-offsets 4,1"),
        ("smoothing", ""),
        ("smoothing", "--params=P:1 --arch=wse3"),
        ("centring", "--params=W:5,H:3,N:7"),
        ("centring", "--arch=wse3"),
        ("two_phase", "--params=P:10,S:3"),
        ("two_phase", "--params=P:5,S:8 --arch=wse3"),
    ],
)
def test_the_examples_agree_with_numpy(name, flags, example, capsys):
    assert main(["emulate", example(name), *flags.split()]) == 0
    out, err = capsys.readouterr()
    assert out.endswith("agrees with NumPy's.\n")
    assert "PEs of an emulated WSE-" + "23"["wse3" in flags] in err


def test_the_files_of_a_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, flags = example("chain"), "--report r.json --timeline t.json --heat-map m.png -q"
    assert main(["emulate", *flags.split(), folder]) == 0
    given = json.loads(Path(folder, "out/out.json").read_text())
    assert given == {"params": {"P": "4", "B": "16"}, "colors": {}}
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")
    report = json.loads(Path("r.json").read_text())
    sample = json.loads((ROOT / "tests/samples/emulator-report-1.json").read_text())
    assert report.keys() >= sample.keys()
    assert report["links"] == sample["links"]
    assert report["links"]["west"] == [[0, 16, 16, 16]]
    assert report["steps"] == [[16] * 4]
    assert min(report["memory"][0]) >= 64
    assert report["commands"][-1]["end"] == report["cycles"]["total"]
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    process = {
        event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"
    }
    task, operation = (e for e in events if e["ph"] == "X" and e["pid"] == process["PE (0, 0)"])
    assert (task["name"], operation["name"]) == ("reduce", "@fadds")
    assert (
        task["ts"]
        < operation["ts"]
        < operation["ts"] + operation["dur"]
        <= task["ts"] + task["dur"]
    )
    assert main(["emulate", folder, "--report", "again.json"]) == 0
    assert Path("again.json").read_text() == Path("r.json").read_text()


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("import sibling; sys.exit(sibling.N + len(sys.argv))", 6, "1 x 1 PEs"),
        ("pass", 0, "never called stop()"),
        ("sys.exit('no good')", 1, "no good"),
        ("assert False, 'wrong sum'", 1, 'run.py", line 7'),
        ("runtime.launch('go_wrong', nonblock=False)", 2, "the host was at run.py:7"),
        ("SdkRuntime('out', cmaddr='system')", 2, "names a real system"),
        ("SdkRuntime('other')", 2, "compiled into 'out'"),
        ("from cerebras.sdk.runtime.sdkruntimepybind import SdkLayout", 2, "name 'SdkLayout'"),
        ("import cerebras.sdk.client", 2, "sdk_utils: calculate_cycles"),
        ("runtime.dump_core('core')", 2, "dump_core is not emulated"),
        ("sdk_utils.other", 2, "'other'; of the SDK"),
        ("import numpy; numpy.ones(2).other", 1, "AttributeError"),
    ],
)
def test_the_script_sets_the_status(ending, status, said, scripted, capsys):
    folder, before = scripted(ending), (Path.cwd(), sys.argv[:], sys.path[:])
    assert main(["emulate", folder, "--report", f"{folder}/r.json", "--", "-q", "--"]) == status
    err = capsys.readouterr().err
    assert said in err
    assert "wse/emulator" not in err
    assert ("Traceback" in err) == (status == 1 and "exit" not in ending)
    assert Path(folder, "r.json").exists()
    assert (Path.cwd(), sys.argv, sys.path) == before
    assert importlib.util.find_spec("cerebras") is importlib.util.find_spec("sibling") is None


def test_a_script_reads_traces_and_variables_by_fabric_coordinates(scripted, capsys):
    code = f"""const trace = @import_module("<debug>", .{{ .key = "log", .buffer_size = 20 }});
        var n: i16 = -5;
        fn go() void {{ trace.trace_string("x is"); trace.trace_i16(px); n -= px; {DONE} }}"""
    ending = """runtime.launch("go", nonblock=False); runtime.stop()
from cerebras.sdk.debug.debug_util import debug_util
print(debug_util("out", cmaddr=None).read_trace(7, 2, "log"))
print(debug_util("out").get_symbol(7, 2, "n", "i2"))
debug_util("out").read_trace(0, 0, "log")"""
    assert main(["emulate", scripted(ending, code, 2), "--fabric-offsets=6,2"]) == 2
    out, err = capsys.readouterr()
    assert out == "['x is', 1]\n[-6]\n"
    assert "starts at (6, 2)" in err


def test_call_takes_the_bits_of_its_arguments(scripted, capsys):
    code = f"""var got: [4]f32;
        fn go(a: f32, b: f16, c: i16, d: u32) void {{
          got = [4]f32{{ a, @as(f32, b), @as(f32, c), @as(f32, d) }}; {DONE} }}"""
    ending = """import numpy as np
runtime.call("go", np.uint32([0x3FC00000, 0xC000, 0xFFFD, 1 << 31]), nonblock=False)
runtime.memcpy_d2h(got := np.zeros(4, "f4"), runtime.get_id("got"), 0, 0, 1, 1, 4)
print(got.tolist())
runtime.call("go", [1.5, 0, 0, 0], nonblock=False)"""
    assert main(["emulate", scripted(ending, code)]) == 2
    out, err = capsys.readouterr()
    assert out == "[1.5, -2.0, -3.0, 2147483648.0]\n"
    assert "must be an integer, not float" in err


def test_a_script_configures_its_own_logging(scripted, capsys, caplog):
    ending = """import logging
logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="mine: %(message)s")
logging.info("begun"); runtime.launch("go"); runtime.stop()"""
    code = f"fn go() void {{ @fmovs({fabric('out', 1, STREAM_OUT)}, 1.0); {DONE} }}"
    before = logging.root.level, logging.root.handlers[:]
    assert main(["emulate", scripted(ending, code)]) == 0
    assert capsys.readouterr().out == "mine: begun\n"
    assert "wavelets in flight" in caplog.text
    assert (logging.root.level, logging.root.handlers) == before


def test_colours_and_import_paths_are_flags(tmp_path, capsys):
    files = {
        "src/top.csl": """param c: color; var code: comptime_struct;
            const shape = @import_module("<parts/shape>");
            layout { @set_rectangle(shape.width, 1); @set_tile_code(0, 0, "<idle.csl>", .{});
              @comptime_assert(@get_int(c) == 5); }""",
        "my libs/parts/shape.csl": 'const width = @import_module("one.csl").n;',
        "my libs/parts/one.csl": "const n = 1;",
        "idle.csl": "",
        "run.py": "with open('out/out.json') as file: print(file.read())",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    words = ["emulate", str(tmp_path), "src/top.csl", "--colors=c:5", "--import-path=."]
    assert main([*words, "--import-path", "my libs"]) == 0
    assert json.loads(capsys.readouterr().out) == {"params": {}, "colors": {"c": "5"}}
    assert main(words) == 2
    assert "<parts/shape>" in capsys.readouterr().err
    assert main([*words, "--params=c:4"]) == 2
    assert "both --params and --colors" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*words, "--name", "out"])
    assert "run.py's come after --" in capsys.readouterr().err


def test_the_timeline_of_a_deadlock_shows_what_is_unfinished(scripted, tmp_path):
    code = f"fn go() void {{ var s: f32 = 0.0; @fmovs(&s, {fabric('in', 1, 0)}); }}"
    folder, file = scripted("runtime.launch('go')", code), tmp_path / "t.json"
    assert main(["emulate", folder, "--timeline", str(file)]) == 2
    spans = [e["name"] for e in json.loads(file.read_text())["traceEvents"] if e["ph"] == "X"]
    assert spans == ["launch of go", "go (unfinished)", "@fmovs (unfinished)"]


def test_refusals_come_before_the_script(scripted, tmp_path, capsys):
    folder = scripted("print('ran')")
    for words, cause in [
        ([f"{folder}/none"], "no such folder"),
        ([folder, "top.csl"], "top.csl"),
        ([folder, "--set", "speed=9"], "no setting 'speed'"),
        ([folder, "--set", "flags=9"], "no setting 'flags'"),
        ([folder, "--max-cycles=0"], "max_cycles"),
        ([folder, "--report", f"{folder}/none/r.json"], "none"),
        ([folder, "--heat-map", "m.txt"], ".png"),
    ]:
        assert main(["emulate", *words]) == 2
        out, err = capsys.readouterr()
        assert cause in err
        assert not out
    (tmp_path / "run.py").unlink()
    assert main(["emulate", folder]) == 2
    assert "no host script" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_as_an_editor_saves_them(encoding, example):
    folder = example("chain")
    text = "# sizes\r\n--params=P:3 \\\r\n  --params 'B:2'\r\n"
    Path(folder, "cslc.flags").write_bytes(text.encode(encoding))
    assert build(folder, ["--params=B:5"]).params == {"P": "3", "B": "5"}


def test_the_manual_accounts_for_every_setting():
    manual = (ROOT / "docs/emulator.md").read_text(encoding="utf-8").partition("## Settings")[2]
    settings = vars(build(EXAMPLES / "chain").settings)
    assert [name for name in settings if f"`{name}`" not in manual] == ["arch"]


def launch_cycles(name, flags):
    runtime = SdkRuntime(build(EXAMPLES / name, flags))
    runtime.load()
    runtime.run()
    runtime.launch("reduce")
    return runtime.report().cycles["total"]


@pytest.mark.parametrize(("P", "B"), [(2, 1), (4, 16), (37, 300), (512, 4096)])
def test_the_chain_takes_the_simulators_cycles(P, B):
    assert launch_cycles("chain", f"--params=P:{P},B:{B}") == B + 6 * (P - 1) + 61


def test_a_hop_takes_two_cycles_on_wse3():
    assert launch_cycles("chain", "--params=P:9,B:200 --arch=wse3") == 200 + 7 * 8 + 61


@pytest.mark.parametrize(("S", "B", "published"), [(32, 1, 819), (28, 64, 928), (2, 4096, 10055)])
def test_two_phases_are_within_a_tenth_of_the_simulator(S, B, published):
    cycles = launch_cycles("two_phase", f"--params=P:512,S:{S},B:{B}")
    assert cycles == pytest.approx(published, rel=0.1)
