"""`python -m lakestream` runs the engine's commands, and imports nothing of the operator."""

import sys

if __name__ == "__main__":
    try:
        from lakestream.cli.main import application, run

        run(application("Run a role of Lakestream, or repair its stores."), "python -m lakestream")
    except KeyboardInterrupt:  # While the imports run, nothing else catches it.
        sys.exit(130)
