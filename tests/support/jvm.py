"""Java programs for the ecosystem tests, resolved by Maven into the user's cache on first need."""

import fcntl
import functools
import hashlib
import subprocess

from tests.support.programs import cache_folder, system_program

KAFKA = "4.4.0"

_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>tests</groupId><artifactId>classpath</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)


@functools.cache
def classpath(*artifacts):
    """The jars of each `group:artifact:version` and of all that it depends on."""
    pom = _POM.format("".join(_DEPENDENCY.format(*each.split(":")) for each in artifacts))
    folder = cache_folder() / f"maven-{hashlib.sha256(pom.encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    resolved = folder / "classpath"
    # Two Mavens cannot safely share one repository.
    with open(cache_folder() / "maven.lock", "w") as lock:
        if not resolved.exists():
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not resolved.exists():
            (folder / "pom.xml").write_text(pom)
            command = [
                system_program("mvn"),
                "--batch-mode",
                "--quiet",
                f"-Dmaven.repo.local={cache_folder() / 'maven'}",
                "-Dmdep.outputFile=partial",
                "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath",
            ]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, f"Maven cannot resolve {artifacts}:\n{done.stdout[-3000:]}"
            (folder / "partial").rename(resolved)
    return resolved.read_text().strip()


def java(artifacts, *arguments, heap="512m"):
    """The command that runs a class or a source file. These JVMs are short-lived."""
    quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", f"-Xmx{heap}"]
    return [
        system_program("java"),
        *quick_start,
        "-cp",
        classpath(*artifacts),
        *map(str, arguments),
    ]
