"""Reading users' files and writing ours."""

import codecs
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import UsageError
from .signals import uninterrupted

FORMAT = 1
MAX_BYTES = 2**28
Record = TypeVar("Record")


def read_text(path: str | Path) -> str:
    """Reads a user's text file. It accepts what Windows editors and shells save: a BOM, UTF-16 and CRLF."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit: is it the right file?")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None


def read_toml(path: str | Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply: is it the right file?") from None
    except ValueError as error:
        where = str(error).replace("end of document", f"line {len(text.splitlines())}")
        raise UsageError(f"{path} is not valid TOML: {where}") from None


def read_json(path: str | Path, what: str) -> dict[str, Any]:
    """Reads one of shardcheck's JSON files. It rejects a file that is truncated, foreign or of a newer format."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: truncated or not JSON; write the {what} again") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} is not a {what}: it is nested too deeply, or has too long a number") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f'{path} is not a shardcheck {what}: it has no "format" number')
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, but this shardcheck reads up to {FORMAT}: upgrade shardcheck")
    return document


def _choices(kind: type, message: str) -> str:
    """Lists the allowed values of a `Literal`, which msgspec's error message leaves out."""
    place = re.fullmatch(r"Invalid enum value .* - at `\$(.*)`", message, re.DOTALL)
    if not place:
        return ""
    info: Any = msgspec.inspect.type_info(kind)
    for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", place[1]):
        if name:
            info = next(field.type for field in info.fields if field.encode_name == name)
        else:
            info = info.item_types[int(index)] if isinstance(info, msgspec.inspect.TupleType) else info.item_type
    return f"; use one of {', '.join(filter(None, info.values))}"


def as_record(data: Any, kind: type[Record], complaint: str) -> Record:
    """Converts data to a record. If that fails, the error is `complaint` followed by the place of the problem."""
    try:
        return msgspec.convert(data, kind)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise UsageError(f"{complaint}: {str(error)[:300]}{_choices(kind, str(error))}") from None


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def require_writable(*paths: str | Path | None, sparing: Iterable[str] = ()) -> None:
    """Checks that the outputs can be written, before any work is done. None may be one of the inputs, `sparing`."""
    inputs = {Path(path).resolve() for path in sparing}
    given = [Path(path) for path in paths if path is not None]
    for path in given:
        if _is_stream(path):
            continue
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder; name a file")
        if path.resolve() in inputs:
            raise UsageError(f"{path} is an input, and would be overwritten; name another output file")
        if sum(other.resolve() == path.resolve() for other in given) > 1:
            raise UsageError(f"{path} is named for two outputs; give each its own file")
        try:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; choose an existing, writable folder") from None


def make_folder(path: str | Path) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"cannot write in {path}: {error.strerror}; choose a writable folder") from None
    return Path(path)


def write_text(path: str | Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: str | Path, data: bytes) -> None:
    """Writes a file atomically, so that a reader sees either the old file or the new one."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if _is_stream(Path(path)):
            Path(path).write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def json_text(record: Any) -> str:
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(record)}, indent=1) + "\n"


def write_each(outputs: Mapping[str | None, Callable[[], str]]) -> UsageError | None:
    """Writes every output that has a path, whatever happens to the others. Returns what went wrong, to raise later."""
    problems = []
    with uninterrupted():
        for path, make_text in outputs.items():
            try:
                if path:
                    write_text(path, make_text())
            except UsageError as error:
                problems.append(str(error))
    return UsageError("; ".join(problems)) if problems else None
