"""Refuses a database on a network file system, where SQLite's write-ahead log can lose or corrupt data."""

from pathlib import Path

import psutil

from backtrail.errors import StoreUnavailable

_NETWORK_TYPES = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "ceph", "glusterfs", "lustre"}
    | {"gpfs", "beegfs", "sshfs", "gcsfuse", "s3fs", "mountpoint-s3", "rclone", "blobfuse2", "juicefs"}
)


def refuse_network_folder(folder: Path) -> None:
    folder = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    # Of several mounts on one folder, such as an automounter and what it mounted, the last is in use.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    on_windows_share = folder.drive.startswith("\\\\") or (mount and "remote" in mount.opts.split(","))
    if on_windows_share or (mount and mount.fstype.removeprefix("fuse.") in _NETWORK_TYPES):
        raise StoreUnavailable(
            f"{folder} is on a network file system, where SQLite can lose data. Move the folder to a local "
            "disk and set BACKTRAIL_DIR to it. To share runs between hosts, use a server (BACKTRAIL_URL)."
        )
