"""The releases of transformers that this package is written for. The `hf` extra states the same range."""

from importlib import metadata

OLDEST, FIRST_UNKNOWN = (5, 17), (6, 0)
INSTALL = "pip install 'lsaccel[hf]'"


def check_versions() -> None:
    try:
        version = metadata.version("transformers")
        metadata.version("accelerate")
    except metadata.PackageNotFoundError as error:
        raise ImportError(f"lsaccel.hf_ext needs {error.name}. Install it with: {INSTALL}") from None
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) < FIRST_UNKNOWN:
        raise ImportError(
            f"lsaccel.hf_ext needs transformers 5.17 or a later 5.x, but {version} is installed. Run: {INSTALL}"
        )
