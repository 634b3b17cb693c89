"""The entry point of the `lakestream` script."""

import sys


def start() -> None:
    try:
        from lakestream_operator.cli.main import main

        main()
    except KeyboardInterrupt:  # While the imports run, nothing else catches it.
        sys.exit(130)


if __name__ == "__main__":
    start()
