"""Open zip files, with limits on their uncompressed size."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from pathlib import Path

from errorbar.parsing.location import MAX_FILE_MB, SourceLocation, format_path

MAX_EXPANDED_MB = 16 * 1024

# zipfile has no single error for corruption: a flipped bit may signal encryption or a negative offset.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, ZstdError, EOFError, RuntimeError, UnicodeDecodeError)


class ZipArchive:
    """An open zip file whose members are read only up to their declared sizes."""

    def __init__(self, location: SourceLocation, file: zipfile.ZipFile) -> None:
        self._location = location
        self._file = file
        self.member_sizes = {member.filename: member.file_size for member in file.infolist()}
        """Uncompressed sizes by member name. The last of several members with one name takes precedence."""

    def check_size_limits(self, total_mb: int = MAX_EXPANDED_MB) -> None:
        """Raise `InputError` if the archive exceeds `total_mb`, or a member exceeds `MAX_FILE_MB`."""
        for size, limit_mb, subject in (
            (sum(self.member_sizes.values()), total_mb, "the archive"),
            (max(self.member_sizes.values(), default=0), MAX_FILE_MB, "a member of the archive"),
        ):
            if size > limit_mb * 2**20:
                raise self._location.make_error(
                    f"{subject} expands to more than the limit of {limit_mb:,} MB."
                )

    def read_member(self, name: str) -> bytes:
        with self._file.open(name) as member:
            # Reading only the declared size prevents full decompression of a member that understates it.
            return member.read(self.member_sizes[name])

    def has_valid_checksums(self) -> bool:
        """Return whether every member matches its declared size and checksum, reading in blocks."""
        return self._file.testzip() is None


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[ZipArchive]:
    location = SourceLocation(format_path(path))
    try:
        with zipfile.ZipFile(path) as file:
            yield ZipArchive(location, file)
    except _CORRUPTION_ERRORS as error:
        raise location.make_error(f"the archive is truncated or corrupt ({error}).") from None


def list_archive_members(path: Path) -> set[str]:
    with open_archive(path) as archive:
        return set(archive.member_sizes)
