"""The `timeoutmap` command."""

import sys

from ._core.extras import MissingExtra, needs_extra


def main() -> None:
    try:
        with needs_extra("cli"):
            from ._cli import run
    except MissingExtra as error:
        sys.exit(f"timeoutmap: {error}")
    sys.exit(run())


if __name__ == "__main__":
    main()
