"""Confines a process on macOS, by starting it through `sandbox-exec`."""

import subprocess

from backtrail.replay.sandbox.refusals import SandboxUnavailable

_PROFILE = """
(version 1)
(deny default)
(allow file-read* file-map-executable sysctl-read process-exec process-fork)
(allow process-info* signal (target same-sandbox))
(allow file-write* (subpath (param "SCRATCH")))
(allow file-write-data (literal "/dev/null") (subpath "/dev/fd"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
"""


def launcher(scratch: str) -> list[str]:
    """Return the words that go before a command. Raises if they do not work, as inside another sandbox."""
    words = ["/usr/bin/sandbox-exec", "-p", _PROFILE, "-D", f"SCRATCH={scratch}"]
    try:
        subprocess.run([*words, "/usr/bin/true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SandboxUnavailable("sandbox-exec is missing or does not work") from error
    return words
