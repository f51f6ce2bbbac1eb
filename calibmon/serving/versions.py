"""The format version that every stored file carries."""

FORMAT_VERSION = 2


class NewerFormat(ValueError):
    """A later calibmon wrote the file, and this one might misread it."""


def check_version(file: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{file} has format version {version}, which a newer calibmon wrote. Upgrade calibmon."
        )
