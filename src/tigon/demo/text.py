"""The text to train on."""

from pathlib import Path

from tigon.demo import DemoError

MAX_CHARACTERS = 2_000_000  # more than a demo trains on, and quick to tokenize


def python_reference() -> str:
    """About half a megabyte of English and code that comes with Python: the topics of `help()`."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read_text(path: Path) -> str:
    """The start of a UTF-8 file, with any byte-order mark dropped and line ends made uniform."""
    advice = "If it is text in another encoding, such as UTF-16 or Windows-1252, save it as UTF-8."
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DemoError(
            f"{path} is not UTF-8 text: it has the byte {error.object[error.start]:#x}. {advice}"
        ) from error
    if "\0" in text:
        raise DemoError(f"{path} is not UTF-8 text: it has NUL bytes. {advice}")
    if not text.strip():
        raise DemoError(f"{path} is empty.")
    return text
