"""numpy, pandas, PIL and matplotlib, which need the local backend."""

import datetime as dt
import io
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from conftest import TOOLS
from PIL import Image

from pinfold import InterpreterError, Opaque, Sandbox

PACKAGES = [f"{name}=={version(name)}" for name in ("matplotlib", "pandas")]
OLDER = ["numpy==1.26.4", "pandas==2.2.3"] if sys.version_info < (3, 13) else ["pandas==2.3.3"]

TIMES = pd.date_range("2024-03-30", periods=3, freq="D", tz="Europe/Oslo", name="day")
FRAME = pd.DataFrame(
    {
        "small": np.array([1, 2, 3], "int8"),
        "float": [0.5, np.nan, np.inf],
        "nullable": pd.array([1, None, 3], "UInt16"),
        "flag": pd.array([True, None, False], "boolean"),
        "string": pd.array(["a", None, "é"], "string"),
        "mixed": [1, None, (dt.date(2020, 1, 1), pd.NA, pd.Timestamp("2020-01-01", tz="UTC"))],
        "category": pd.Categorical(
            ["b", None, "a"], pd.Index(["b", "a", "c"], object), ordered=True
        ),
        "zoned": pd.array([TIMES[0], pd.NaT, TIMES[2]]),
        "naive": np.array(["2020-01-01", "NaT", "1900-01-01"], "M8[s]"),
        "span": pd.to_timedelta([1, None, 3], unit="D"),
        "period": pd.period_range("2024-01", periods=3, freq="M"),
        "bins": pd.cut([1, 5, 9], 2),
        "sparse": pd.arrays.SparseArray([0, 0, 1]),
    },
    TIMES,
)
FRAME.columns = FRAME.columns.astype(object)
ARRAYS = [
    np.arange(24, dtype=">i2").reshape(2, 3, 4).T[::2],
    np.array([(1, "é")], [("n", "u1"), ("s", "U3")]),
    np.array([[None, [1]], ["a", 2]], object),
    np.zeros((0, 3), "c16"),
    np.array(["NaT"], "m8[ms]"),
    np.ma.masked_less([1, 2], 2),
    *(np.float32(0.1), np.bool_(True), np.str_(""), np.datetime64("2020-01-01")),
]


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(packages=PACKAGES, tools=TOOLS) as started:
        yield started


def there_and_back(sandbox, value):
    sandbox.send_variables({"value": value})
    assert "Handle" not in sandbox.run("type(value).__name__").output
    return sandbox.run("final_answer(echo(value))").output


def test_auto_picks_the_backend_that_can_run_the_packages(sandbox):
    assert sandbox.backend == "local"
    assert "has native code" in sandbox.backend_reason


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype))
def test_arrays_cross_exactly(sandbox, array):
    back = there_and_back(sandbox, array)
    assert (type(back), back.dtype, back.shape, repr(back)) == (
        type(array),
        array.dtype,
        array.shape,
        repr(array),
    )
    assert np.isscalar(back) or back.flags.writeable


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index(["category", "small"]),
        FRAME.iloc[:0],
        pd.DataFrame([["a", None, "c"]], columns=["x", "x", 3]),
        pd.DataFrame({"text": ["a", None]}, pd.RangeIndex(2, 6, 2, name="n")),
        pd.DataFrame(
            np.eye(2), columns=pd.MultiIndex.from_product([["a"], range(2)], names=["u", None])
        ),
        pd.DataFrame(index=range(3)),
    ],
)
def test_frames_cross_exactly(sandbox, frame):
    pd.testing.assert_frame_equal(
        there_and_back(sandbox, frame), frame, check_exact=True, check_index_type=True
    )


def test_series_and_scalars_cross_exactly(sandbox):
    pd.testing.assert_series_equal(there_and_back(sandbox, FRAME["zoned"]), FRAME["zoned"])
    scalars = [
        pd.Timestamp(1, tz="Asia/Tokyo"),
        pd.Timedelta(1),
        pd.NaT,
        pd.Period("2024Q1"),
        pd.Interval(0, 1),
    ]
    assert repr(there_and_back(sandbox, scalars)) == repr(scalars)


@pytest.mark.parametrize("backend", ["docker"], indirect=True)
def test_frames_and_figures_work_in_a_container(backend):
    with Sandbox(backend=backend, packages=["pandas", "matplotlib"], tools=TOOLS) as sandbox:
        pd.testing.assert_frame_equal(there_and_back(sandbox, FRAME), FRAME, check_exact=True)
        step = sandbox.run("import matplotlib.pyplot as plt; value['small'].plot(); plt.show()")
        assert [each.mime for each in step.displays] == ["image/png"]


def test_frames_cross_between_versions():
    with Sandbox(packages=OLDER, tools=TOOLS) as sandbox:
        assert sandbox.run("import pandas; pandas.__version__").output != pd.__version__
        pd.testing.assert_frame_equal(there_and_back(sandbox, FRAME), FRAME, check_exact=True)
        sandbox.send_variables({"names": pd.Series(["a", None])})
        assert sandbox.run("names.str.upper().fillna('-').tolist()").output == ["A", "-"]


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F"])
def test_images_cross_exactly(sandbox, mode):
    image = Image.radial_gradient("L").resize((13, 7)).convert(mode)
    assert there_and_back(sandbox, image) == image


def test_a_huge_trailing_frame_is_described_and_not_copied(sandbox):
    output = sandbox.run(
        "import numpy, pandas; big = pandas.DataFrame(numpy.ones((10**6, 5))); big"
    ).output
    assert isinstance(output, Opaque) and "[1000000 rows x 5 columns]" in output.text
    assert sandbox.get_variable("big").shape == (10**6, 5)


@pytest.mark.parametrize(
    "parts",
    [
        "'array', '|O', [1], bytearray(8)",
        "'array', '|V0', [10**12], b''",
        "'image', 'L', 10**5, 10**5, b'', None, None",
        "'pandas', 'categorical', [range(10**11), [1], False]",
        "'pandas', 'timestamp', [0, 'dateutil/../../etc/hostname']",
    ],
)
def test_forged_values_are_refused(sandbox, parts):
    forge = f"""
from pinfold_kernel import objects
class Forged: pass
objects._SPLITTERS[Forged] = lambda _: ({parts})
echo(Forged())"""
    with pytest.raises(InterpreterError, match="the host cannot take this value"):
        sandbox.run(forge)


def test_without_the_library_a_value_is_a_handle_or_a_plain_number():
    with Sandbox(backend="wasm") as sandbox:
        with pytest.warns(UserWarning, match="add 'pandas'"):
            sandbox.send_variables(
                {"frame": FRAME, "count": np.int64(3), "times": [TIMES[0], pd.NaT]}
            )
        assert sandbox.run("[str(each) for each in times]").output == [
            "2024-03-30 00:00:00+01:00",
            "None",
        ]
        assert sandbox.run("final_answer(frame)").output is FRAME
        assert sandbox.run("count + 1").output == 4


def test_figures_are_displayed_once_each():
    def shown(code):
        return [Image.open(io.BytesIO(each.data)).format for each in sandbox.run(code).displays]

    with Sandbox(packages=PACKAGES) as sandbox:
        assert (
            shown("import matplotlib.pyplot as plt\nfor n in 1, 2: plt.plot([0, n]); plt.show()")
            == ["PNG"] * 2
        )
        assert shown("plt.bar(['a'], [1])") == ["PNG"]
        assert shown("1 + 1") == []
        assert shown("plt.title('changed'); plt.savefig('chart.png')") == ["PNG"]
        assert Image.open(io.BytesIO(sandbox.read_file("chart.png"))).getcolors(1) is None
        (table,) = sandbox.run(
            "import pandas; plt.close(); display(pandas.DataFrame({'a': [1]}))"
        ).displays
        assert (table.mime, table.text) == ("text/html", "   a\n0  1")
        with pytest.raises(InterpreterError, match="pass the figure"):
            sandbox.run("final_answer(plt.gca())")


def test_a_figure_can_be_saved_after_it_was_shown_and_a_bad_one_hides_no_other(sandbox):
    step = sandbox.run(
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show(); final_answer(plt.gcf())"
    )
    assert step.output.tobytes() == Image.open(io.BytesIO(step.displays[0].data)).tobytes()
    step = sandbox.run("plt.title('$a_b_c$'); plt.figure(); plt.plot([1])")
    assert "could not be drawn" in step.logs and len(step.displays) == 1
    assert sandbox.run("1").logs == ""


def test_the_command_saves_images_and_says_where(tmp_path):
    (tmp_path / "figure-1.png").write_text("mine")
    code = "import matplotlib.pyplot as plt, PIL.Image; plt.plot([1]); plt.show(); PIL.Image.new('RGB', (3, 2))"
    command = [
        sys.executable,
        "-m",
        "pinfold",
        "run",
        "-c",
        code,
        *(f"--package={each}" for each in PACKAGES),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"image saved to {tmp_path}/figure-2.png" in done.stderr
    assert Image.open(tmp_path / "figure-3.png").size == (3, 2)
    assert (tmp_path / "figure-1.png").read_text() == "mine"


def test_many_threads_fit_under_the_default_memory_limit(sandbox):
    code = """
import threading, numpy
barrier, sums = threading.Barrier(32), []
def work():
    barrier.wait()
    sums.append((numpy.ones((200, 200)) @ numpy.ones((200, 200))).sum())
threads = [threading.Thread(target=work) for _ in range(32)]
for thread in threads: thread.start()
for thread in threads: thread.join()
len(sums)"""
    assert sandbox.run(code).output == 32


def test_packages_are_preloaded_and_generators_are_not_shared():
    def first_draw():
        with Sandbox(packages=PACKAGES) as sandbox:
            return sandbox.run(
                "import sys; sys.modules['pandas']; sys.modules['numpy'].random.rand()"
            ).output

    assert first_draw() != first_draw()


def test_a_host_without_the_library_gets_the_text_of_a_value(monkeypatch):
    monkeypatch.setattr("pinfold._boundary.Boundary.host_lacks", lambda _: ["pandas"])
    with Sandbox(backend="local", packages=["pandas"]) as sandbox:
        step = sandbox.run("import pandas; numbers = pandas.Series([4]); numbers")
        assert step.output.text == "0    4\ndtype: int64"
        assert sandbox.run("numbers.to_numpy()").output.tolist() == [4]
