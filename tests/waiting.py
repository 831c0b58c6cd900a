"""Waits for what other processes do."""

import time

import psutil


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


def workers_of(folder):
    """Return the live worker processes that record to this data folder."""
    workers = [
        each
        for each in psutil.process_iter(["cmdline"])
        if "backtrail.worker" in (each.info["cmdline"] or ())
    ]
    return [each for each in workers if _data_folder(each) == str(folder)]


def _data_folder(process):
    try:
        return process.environ().get("BACKTRAIL_DIR")
    except psutil.Error:
        return None
