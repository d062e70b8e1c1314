import gc
import os
import tempfile
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

DATA = Path(__file__).parents[2] / "shared" / "data"


def set_option(name, value):
    """For this process, and for those that it starts."""
    os.environ[name.upper()] = str(value)
    jax.config.update(name, value)


def pytest_configure(config):
    """The tests spend their time tracing and compiling tiny programs, so XLA is set to be quick.

    The quick tests are not optimised either. The demo runs with the flags that users have.
    Within one run, nothing is compiled twice.
    """
    is_old = jax.__version_info__ < (0, 11)
    flag = "use_fusion_emitters=false" if is_old else "opt_preset=FAST_COMPILE"
    os.environ.setdefault("XLA_FLAGS", f"--xla_cpu_{flag} --xla_cpu_parallel_codegen_split_count=1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        set_option("jax_compilation_cache_dir", cache.name)
    set_option("jax_persistent_cache_min_compile_time_secs", 0.0)
    set_option("jax_disable_most_optimizations", config.option.markexpr == "not slow")


def pytest_collection_finish():
    """JAX's caches hold millions of objects, which Python need not search again and again."""
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


@pytest.fixture(autouse=True)
def full_precision():
    """GPUs would otherwise multiply float32 in TF32."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    """The kernel takes some memory for each core, and the limits in these tests are for two."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def data():
    """The folder of public data sets, which users do not have."""
    if not DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return DATA


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With REQUIRE_ALL_TESTS set, as in CI, a test that lacks a peer or data fails."""
    report = yield
    if report.skipped and os.environ.get("REQUIRE_ALL_TESTS"):
        report.outcome = "failed"
    return report
