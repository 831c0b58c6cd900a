"""Runs every drill at full length, which takes about 40 minutes."""

import subprocess
import sys

for drill in ("fleet", "overload", "full_disk", "server_kills", "kills", "soak"):
    subprocess.run([sys.executable, "-m", f"drills.{drill}"], check=True)
