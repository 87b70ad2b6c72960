"""Files appear whole, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` if the block ends without an error."""
    # On the same file system, so that a move is one step.
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and the output needs a folder there. Choose another place.")
    with TemporaryDirectory(prefix=".spide-", dir=nearest, ignore_cleanup_errors=True) as stage:
        yield Path(stage)
        folder.mkdir(parents=True, exist_ok=True)
        for file in Path(stage).iterdir():
            file.replace(folder / file.name)
