"""Two builds of one project. The first is held just before it packs its wheel, which is when a
second one would clear the folder that it packs from. So the second waits, except in the Triton
template, whose builds share no folder."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from sandbox import OFFLINE, Environment, contents, new

pytestmark = pytest.mark.slow

# Each Python process of a build runs this. It tells the test, through a pipe, how far it has come.
WATCHER = """
import fcntl, itertools, os, signal, sys

def tell(news):
    with open(os.environ["NEWS"], "w") as pipe:
        print(news, os.getpid(), file=pipe)

def watch(event, arguments):
    if event == "open" and "HOLD" in os.environ and {"bdist_wheel", "build_wheel"} & set(sys.argv):
        if str(arguments[0]).endswith(".whl"):
            del os.environ["HOLD"]
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            tell("held")
            signal.sigwait([signal.SIGUSR1])
    if event == "fcntl.flock" and arguments[1] & fcntl.LOCK_EX and next(attempts) == 10:
        tell("waiting")  # filelock tries again and again

attempts = itertools.count()
sys.addaudithook(watch)
"""
COMMANDS = {
    "pip wheel": ["pip", "wheel", *OFFLINE, "--wheel-dir", "first", "."],
    "pip -e": ["pip", "install", "-v", *OFFLINE, "-e", "."],
    "uv": ["uv", "pip", "install", *OFFLINE, "--no-cache", "."],
    "build": ["build", "--wheel", "--no-isolation", "--skip-dependency-check", "-o", "second"],
}


@pytest.fixture
def env(tmp_path):
    env = Environment(tmp_path / "env")
    (env.packages / "watcher.py").write_text(WATCHER)
    (env.packages / "watcher.pth").write_text("import watcher")
    return env


def without_kernels(template, folder):
    project = new("my-ops", folder, template)
    for source in project.glob("csrc/**/*.cpp"):
        if source.name != "version.cpp":
            source.unlink()
    return project


@pytest.mark.parametrize(
    ("template", "command", "killed"),
    [
        ("cpp", "pip -e", True),
        pytest.param("cpp", "pip -e", False, marks=pytest.mark.exhaustive),
        pytest.param("cpp", "build", False, marks=pytest.mark.exhaustive),
        ("aten", "uv", False),
        ("triton", "build", False),
        ("triton", "pip -e", True),
    ],
)
def test_each_build_is_whole(env, template, command, killed, tmp_path):
    project, pipe = without_kernels(template, tmp_path / "my-ops"), tmp_path / "news"
    os.mkfifo(pipe)

    def build(command, **options):
        try:
            return env.module(*COMMANDS[command], cwd=project, NEWS=pipe, **options)
        finally:
            pipe.write_text("ended 0\n")

    with open(os.open(pipe, os.O_RDWR)) as news, ThreadPoolExecutor() as pool:
        first = pool.submit(build, "pip wheel", HOLD=1, fails=killed)
        state, process = news.readline().split()
        assert state == "held", first.result()
        try:
            second = pool.submit(build, command)
            state, _ = news.readline().split()
        finally:
            os.kill(int(process), signal.SIGKILL if killed else signal.SIGUSR1)
        first.result()
        second.result()

    assert len(list(project.glob("first/*.whl"))) == (not killed)
    for wheel in project.glob("*/*.whl"):
        modules = {str(path.relative_to(project / "src")) for path in project.glob("src/**/*.py")}
        assert modules and modules <= set(contents(wheel))
        assert any(name.endswith(".so") for name in contents(wheel)) == (template != "triton")
    assert state == ("ended" if template == "triton" else "waiting")


def test_a_deleted_module_is_not_in_the_next_wheel(env, tmp_path):
    project = new("my-ops", tmp_path / "my-ops", "triton")
    (project / "src/my_ops/old.py").touch()
    assert "my_ops/old.py" in contents(env.wheel(project, tmp_path / "before"))
    (project / "src/my_ops/old.py").unlink()
    assert "my_ops/old.py" not in contents(env.wheel(project, tmp_path / "after"))
