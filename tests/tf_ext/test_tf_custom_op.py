"""Building the custom op, running it on the stand-in driver, and the recording that tests/launcher replays."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

from lsaccel import tf_ext
from lsaccel.errors import UserError
from lsaccel.tf_ext import library, sizes
from tests.launcher import recording
from tests.support import stand_in_driver
from tests.tf_ext import record_launches
from tests.tf_ext.models import assert_close

STALE = "the recording is stale; run: python -m tests.tf_ext.record_launches"


def test_the_op_on_tensorflows_cuda_build(tmp_path):
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow is not built for CUDA")
    environment = stand_in_driver.build(tmp_path, Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.so*"))
    environment["TF_XLA_FLAGS"] = "--tf_xla_always_defer_compilation"  # clusters form, but need no cuDNN
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", Path(__file__).with_name("stand_in_cases.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


def test_the_recording_is_of_todays_launches_and_references():
    stored, fresh = recording.load(), record_launches.record()
    assert [launch.description() for launch in stored] == [launch.description() for launch, _ in fresh], STALE
    for launch, (_, rerun) in zip(stored, fresh, strict=True):
        assert_close(rerun(launch.inputs), launch.outputs, 1e-3)


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    """Writes its own arguments as the library, and logs each run."""
    script = tmp_path / "my compiler"
    script.write_text(
        f"#!{sys.executable}\nimport sys\n"
        "print(sys.argv, file=open(sys.argv[sys.argv.index('-o') + 1], 'w'))\n"
        "print('ran', file=open(sys.argv[0] + '.log', 'a'))\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("LSACCEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", f"'{script}'")
    return lambda: Path(f"{script}.log").read_text().count("ran")


def test_a_build_is_cached_by_tensorflow_version_and_mended_if_damaged(fake_compiler, monkeypatch):
    path = library.build()
    assert library.build() == path and fake_compiler() == 1
    path.write_bytes(path.read_bytes()[:10])
    assert library.build() == path and fake_compiler() == 2 and path.stat().st_size > 10
    with monkeypatch.context() as without:
        without.setenv("CXX", "absent")
        assert library.build() == path
    monkeypatch.setattr(tf, "__version__", "2.21.99")
    assert library.build() != path


def test_workers_that_start_together_build_once(fake_compiler):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: library.build(), range(4)))) == 1
    assert fake_compiler() == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CXX": ""}, r"needs a C\+\+ compiler, but there is none on PATH. Install g\+\+"),
        ({"CXX": "absent++"}, r"CXX names absent\+\+"),
        ({"CXX": "false"}, "false could not build the op"),
        ({"LSACCEL_CACHE_DIR": __file__}, "Set LSACCEL_CACHE_DIR"),
    ],
)
def test_a_failed_build_names_the_cause_and_the_fix(fake_compiler, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message):
        library.build()


def test_an_unsupported_tensorflow_is_refused_on_import(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.15.1")
    with pytest.raises(UserError, match="2.21 and 2.22, but 2.15.1 is installed.*pip install"):
        importlib.reload(tf_ext)


def test_size_programs_reach_past_32_bits():
    with tf.Graph().as_default():
        batch, length, width = sizes.shape_of(tf.compat.v1.placeholder(tf.float32, [None, None, 32768]))
        program = sizes.compile_sizes([batch * length * width, sizes.minimum(5 - length // 2, batch), 2**40 + 3])
    assert all(abs(word) < 2**31 for word in program.code)
    assert sizes.evaluate(program.code, [1000, 70, 32768]) == [70_000 * 32768, -30, 2**40 + 3]
