"""Runs every drill at full length, which takes about half an hour."""

import subprocess
import sys

for drill in ("fleet", "overload", "full_disk", "server_kills", "kills", "soak"):
    subprocess.run([sys.executable, "-m", f"drills.{drill}"], check=True)
