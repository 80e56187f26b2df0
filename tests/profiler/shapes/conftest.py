import pytest
from click.testing import CliRunner

from ckprof.profiler import read_shapes
from ckprof.profiler.cli.main import main
from support import Run


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a file, and gives its path."""

    def save(content, name="list"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(saved):
    """The problems of a file with this content."""
    return lambda content: read_shapes(saved(content))


@pytest.fixture(scope="session")
def shapes():
    """`ckprof shapes`, in this process: it starts no worker. A traceback fails the test."""

    def run(*arguments, stdin=None):
        words = ["shapes", *map(str, arguments)]
        done = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)
        return Run(done.exit_code, done.stdout, done.stderr)

    return run
