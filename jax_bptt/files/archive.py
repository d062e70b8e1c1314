"""The one file format: an `.npz` with a JSON header. docs/files.md describes it."""

import contextlib
import functools
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

PathLike = str | os.PathLike[str]

VERSIONS = {"model": 1, "checkpoint": 1, "plant": 2}
"""The format of each kind of file, as it is written."""
_FORMAT, _HEADER = "jax_bptt", "header"


def require_writable(path: PathLike) -> None:
    """A rename would replace a read-only file or a pipe, which writing to it would not."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder, a pipe or a device.")
    if not all(os.access(p, os.W_OK) for p in (target, target.parent) if p.exists()):
        raise PermissionError(f"Cannot write {path}: it or its folder is read-only.")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on the disk."""
    require_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    mode = target.stat().st_mode & 0o777 if target.exists() else None
    opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
    try:
        with open(partial, "xb", opener=opener) as file:
            # The umask may have narrowed the old mode. Some file systems refuse to set it again.
            if mode is not None:
                with contextlib.suppress(OSError):
                    partial.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(path: PathLike, kind: str, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write the arrays and the header, or else leave any old file whole."""
    stored = {name: np.asarray(x) for name, x in arrays.items()}
    # NumPy's format has no name for bfloat16 and its like, so their bits are stored.
    dtypes = {name: x.dtype.name for name, x in stored.items() if x.dtype.kind == "V"}
    stored.update({name: stored[name].view(f"u{stored[name].itemsize}") for name in dtypes})
    version = VERSIONS[kind]
    whole = {"format": _FORMAT, "version": version, "kind": kind, "dtypes": dtypes, **header}
    stored[_HEADER] = np.array(json.dumps(whole))
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **stored)


def read(path: PathLike, *kinds: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file of one of these kinds. No code in it runs."""
    with _opened(path, kinds) as (header, archive):
        # NumPy believes each array's own header, and may stop short of its checksum.
        if broken := archive.zip.testzip():
            raise ValueError(f"{broken} fails its checksum")
        arrays = {name: archive[name] for name in archive.files if name != _HEADER}
        arrays.update({n: arrays[n].view(jnp.dtype(t)) for n, t in header["dtypes"].items()})
        return header, arrays


def read_header(path: PathLike, *kinds: str) -> dict[str, Any]:
    with _opened(path, kinds) as (header, _):
        return header


@contextlib.contextmanager
def _opened(path: PathLike, kinds: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], Any]]:
    with open(path, "rb") as file, explaining_damage(path):
        if file.read(2) != b"PK":
            raise FileError(f"{path} is not a jax_bptt file: it is not an .npz archive.")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive[_HEADER].item()) if _HEADER in archive else None
            if not isinstance(header, dict) or header.get("format") != _FORMAT:
                raise FileError(f"{path} is not a jax_bptt file: it has no header that says so.")
            if header["version"] > (newest := VERSIONS.get(header["kind"], 1)):
                raise FileError(
                    f"{path} has format version {header['version']}, but this jax_bptt reads "
                    f"up to version {newest}. Upgrade jax_bptt."
                )
            if header["kind"] not in kinds:
                raise FileError(f"{path} holds a {header['kind']}, not a {kinds[0]}.")
            yield header, archive


class FileError(ValueError):
    """A file that cannot be used, with the reason."""


@contextlib.contextmanager
def explaining_damage(path: PathLike) -> Iterator[None]:
    """Turn whatever a damaged file makes a reader raise into one clear error."""
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        raise FileError(f"{path} is cut off or damaged ({error!r}).") from error


def named_leaves(prefix: str, tree: Any) -> dict[str, Any]:
    """The leaves of a pytree under names such as `params/0/W`."""
    leaves = jax.tree.leaves_with_path(tree)
    names = (jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves)
    named = {f"{prefix}/{name}": leaf for name, (_, leaf) in zip(names, leaves)}
    if len(named) < len(leaves):
        raise ValueError(f"Two leaves of {prefix} would have the same name in the file.")
    return named


def restore(prefix: str, template: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The pytree that `named_leaves` took apart, checked against the template's shapes."""
    expected = {name: jnp.shape(x) for name, x in named_leaves(prefix, template).items()}
    found = {name: x.shape for name, x in arrays.items() if name.startswith(prefix + "/")}
    if found != expected:
        name = min(n for n in expected.keys() | found.keys() if expected.get(n) != found.get(n))
        should, has = expected.get(name, "absent"), found.get(name, "absent")
        raise FileError(f"The file does not fit: {name} should be {should}, but is {has}.")
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in expected])
